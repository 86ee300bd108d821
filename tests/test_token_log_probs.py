"""`token_log_probs` against the log-softmax of the stock model's logits."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.language_models import (
    Watch,
    assert_close,
    batch,
    fused,
    gradients,
    scores_from_logits,
    tiny,
    torch,
    transformers,
    weighted,
)
from tests.optional import library
from tests.test_transformers import assert_near

MODELS = {
    "llama": {},
    "gemma2": {},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "phi": {},
    "bert": {},
    "bart": {},
    "xlm": {},
}


def assert_same_scores(model, stock, *, shift=1, **inputs):
    inputs = batch(next(stock.parameters()).device) | inputs
    with Watch() as watch:
        own = fused.token_log_probs(model, temperature=0.7, **inputs)
    assert not watch.made
    expected = scores_from_logits(stock, temperature=0.7, shift=shift, **inputs)
    assert_close(own, expected)
    assert_close(gradients(weighted(own), model), gradients(weighted(expected), stock))


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model_fused_or_not(name, device):
    stock = tiny(name, **MODELS[name]).eval().to(device)
    model, shift = copy.deepcopy(stock), name not in ("bert", "bart", "xlm")
    assert_same_scores(model, stock, shift=shift)
    assert_same_scores(fused.fuse_loss(model, label_smoothing=0.1), stock, shift=shift)
    assert type(model) is not type(stock)


def test_an_encoder_decoders_labels_have_a_length_of_their_own():
    stock = tiny("bart").eval()
    assert_same_scores(stock, stock, shift=0, labels=batch()["labels"][:, :5].contiguous())


def test_the_model_is_left_as_it_was_even_by_an_error():
    model = tiny()
    before = len(pickle.dumps(model))
    fused.token_log_probs(model, **batch())
    with pytest.raises(ValueError, match="max_memory"):
        fused.token_log_probs(model, max_memory=1, **batch())
    assert type(model) is transformers.LlamaForCausalLM
    assert len(pickle.dumps(model)) == before


def test_the_memory_limit_of_a_fused_model_applies():
    with pytest.raises(ValueError, match="max_memory"):
        fused.token_log_probs(fused.fuse_loss(tiny(), max_memory=1), **batch())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_logits_are_made_without_gradients_either(mode):
    model = tiny("gemma2").eval()
    with mode():
        with Watch() as watch:
            own = fused.token_log_probs(model, **batch(), return_dict=False)
        assert_close(own, scores_from_logits(model, **batch()))
    assert not watch.made


@pytest.mark.parametrize("length", [1, 11])
def test_no_label_that_counts(length):
    model, tokens = tiny(), batch()["input_ids"][:, :length]
    own = fused.token_log_probs(model, input_ids=tokens, labels=torch.full_like(tokens, -100))
    assert_close(own, (torch.zeros(4, length - 1),) * 2)
    assert not any(x.any() for x in gradients(own[0].sum(), model))


@pytest.mark.parametrize("is_autocast", [False, True], ids=["bfloat16", "autocast"])
def test_sixteen_bits_give_float32(is_autocast):
    model = tiny() if is_autocast else tiny().bfloat16()
    with torch.autocast("cpu", enabled=is_autocast):
        own, expected = (f(model, **batch()) for f in (fused.token_log_probs, scores_from_logits))
    torch.testing.assert_close(own, expected, rtol=0, atol=0.04)


@pytest.mark.parametrize("kind", ["LoraConfig", "PromptTuningConfig"])
def test_peft(kind):
    own = {"init_lora_weights": False} if kind == "LoraConfig" else {"num_virtual_tokens": 3}
    peft = library("peft")
    model = peft.get_peft_model(tiny(), getattr(peft, kind)(task_type="CAUSAL_LM", **own))
    assert_same_scores(model, model)


def test_a_model_that_accelerate_has_prepared_and_that_recomputes_its_layers():
    accelerate, model = library("accelerate"), tiny("gemma2")
    model.gradient_checkpointing_enable()
    expected = scores_from_logits(model, **batch())
    model.forward = accelerate.utils.convert_outputs_to_fp32(torch.autocast("cpu")(model.forward))
    with Watch() as watch:
        own = fused.token_log_probs(model, **batch())
    assert not watch.made
    assert_near(own, expected)
    assert_near(*(gradients(weighted(x), model) for x in (own, expected)))


@pytest.mark.gpu
def test_data_parallel(cuda):
    stock = tiny().to(cuda)
    assert_same_scores(torch.nn.DataParallel(copy.deepcopy(stock), device_ids=[0, 0]), stock)


def test_a_compiled_model_is_compiled_once():
    torch.compiler.reset()
    stock = tiny(num_hidden_layers=1)
    graphs = []
    model = torch.compile(copy.deepcopy(stock), backend=lambda x, _: graphs.append(x) or x.forward)
    expected = scores_from_logits(stock, **batch())
    model(**batch())
    assert_close(fused.token_log_probs(model, **batch()), expected)
    count = len(graphs)
    own = fused.token_log_probs(model, **batch())
    assert len(graphs) == count > 1
    assert_close(gradients(weighted(own), model), gradients(weighted(expected), stock))


def test_a_thread_that_finishes_first_leaves_the_other_its_head():
    model, has_begun, may_go_on = tiny(), threading.Event(), threading.Event()
    expected = scores_from_logits(model, **batch())

    def wait(*_):
        if threading.current_thread() is not threading.main_thread():
            has_begun.set()
            may_go_on.wait(60)

    model.model.register_forward_hook(wait)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(fused.token_log_probs, model, **batch())
        has_begun.wait(60)
        try:
            assert_close(fused.token_log_probs(model, **batch()), expected)
            assert type(model(**batch()).logits) is torch.Tensor
        finally:
            may_go_on.set()
        assert_close(slow.result(), expected)
    assert type(model) is transformers.LlamaForCausalLM


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"labels": batch()["labels"][:, 1:]}, "shape of input_ids"),
        ({"labels": batch()["labels"][0]}, r"\(batch, length\)"),
        ({"labels": None}, "must be a tensor"),
        ({"shift_labels": batch()["labels"]}, "shift_labels"),
        ({"temperature": 0}, "temperature"),
        ({"logits_to_keep": 3}, "lack some labels' positions"),
    ],
)
def test_bad_arguments(inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fused.token_log_probs(tiny(), **batch() | inputs)


def test_models_that_it_cannot_follow():
    with pytest.raises(ValueError, match=r"score the tokens of LlamaModel.*takes no labels"):
        fused.token_log_probs(tiny().model, **batch())
    model = tiny()
    model.lm_head.register_forward_hook(lambda layer, inputs, logits: logits.relu())
    with pytest.raises(ValueError, match=r"score the tokens of LlamaForCausalLM.*relu"):
        fused.token_log_probs(model, **batch())
