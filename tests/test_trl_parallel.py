"""`fuse_heads` against TRL's own heads under DeepSpeed's ZeRO-3, on two CPU processes."""

import copy
from functools import partial

from tests.language_models import assert_close, tiny, torch, transformers
from tests.optional import library
from tests.test_transformers_parallel import ZERO_3, engine_of, own_rows, spawn


def zero3(rank, folder):
    import deepspeed
    from transformers.integrations import HfDeepSpeedConfig
    from trl.models.utils import _ForwardRedirection
    from trl.trainer.distillation_trainer import _chunked_divergence_loss
    from trl.trainer.utils import add_fused_lm_head

    from tests.trl_trainers import counted, fused_heads

    models = [tiny("phi", num_hidden_layers=1, initializer_range=x) for x in (0.3, 0.2)]
    inputs = own_rows(rank)
    # TRL gathers only while this object lives.
    announcement = HfDeepSpeedConfig(ZERO_3)

    def with_trls_head(model):
        add_fused_lm_head(model := copy.deepcopy(model))
        return engine_of(model)

    def fine_tuning(student, teacher):
        return student(**inputs, fused_lm_head=True).loss

    def distillation(student, teacher):
        def hidden(engine):
            return engine.module.model(inputs["input_ids"]).last_hidden_state

        def loss():
            with torch.no_grad():
                taught = _ForwardRedirection()(teacher, teacher.module, partial(hidden, teacher))
            own, other = student.module.lm_head, teacher.module.lm_head
            arrays = hidden(student), taught, own.weight, other.weight, inputs["labels"] >= 0
            return _chunked_divergence_loss(*arrays, 0.5, None, own.bias, other.bias)[0]

        return _ForwardRedirection()(student, student.module, loss)

    def run(loss_of):
        (student, teacher), results = map(with_trls_head, models), []
        for _ in range(3):
            loss = loss_of(student, teacher)
            assert not any(x.module.lm_head.weight.numel() for x in (student, teacher))
            student.backward(loss)
            gradients = map(deepspeed.utils.safe_get_full_grad, student.parameters())
            results += [loss.detach(), torch.cat([x.flatten() for x in gradients])]
            student.step()
        return results

    assert transformers.integrations.is_deepspeed_zero3_enabled()
    for loss_of in (fine_tuning, distillation):
        with fused_heads(), counted() as calls:
            own = run(loss_of)
        assert calls and not calls["TRL"]
        assert_close(own, run(loss_of))
    del announcement


def test_deepspeed_zero_3(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    library("deepspeed")
    library("trl")
    spawn(monkeypatch, tmp_path, zero3)
