"""`fuse_loss` against the stock model, on two CPU processes that gloo joins through a file."""

import copy
import os
from datetime import timedelta
from functools import partial

from tests.language_models import (
    WORDS,
    Watch,
    assert_close,
    batch,
    fused,
    scores_from_logits,
    tiny,
    torch,
    transformers,
    weighted,
)
from tests.optional import library

distributed = torch.distributed


def own_rows(rank):
    return {name: x[2 * rank : 2 * rank + 2] for name, x in batch().items()}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def train(model, inputs, *, reads_logits=False):
    """Two steps, so that the second meets whatever the first has left behind."""
    results, optimizer = [], torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(0)
    for _ in range(2):
        optimizer.zero_grad()
        outputs = model(**inputs)
        loss = outputs.logits.float().square().mean() if reads_logits else outputs.loss
        loss.backward()
        gradients = [whole(x.grad).flatten() for x in model.parameters() if x.grad is not None]
        results += [loss.detach(), torch.cat(gradients)]
        optimizer.step()
    with torch.no_grad():
        return [*results, model.eval()(**inputs).loss]


def assert_same(run, make, wrap, tolerance=1e-4):
    """Fused before or after it is wrapped, a model gives the stock results and makes no logits."""
    expected = run(wrap(make()))
    for model in (wrap(fused.fuse_loss(make())), fused.fuse_loss(wrap(make()))):
        with Watch() as watch:
            results = run(model)
        assert watch.made <= 1, "only the evaluation makes logits"
        for own, theirs in zip(results, expected, strict=True):
            assert own.dtype == theirs.dtype
            assert (own - theirs).norm() <= tolerance * theirs.norm()


def assert_same_scores(make, wrap, inputs, tolerance=1e-4):
    """`token_log_probs` of a model that is not fused, for two steps."""

    def run(score):
        model, results = wrap(make()), []
        for _ in range(2):
            torch.manual_seed(0)
            model.zero_grad()
            weighted(scores := score(model, **inputs)).backward()
            own = [whole(x.grad).flatten() for x in model.parameters() if x.grad is not None]
            results += [*scores, torch.cat(own)]
        return results

    with Watch() as watch:
        results = run(fused.token_log_probs)
    assert not watch.made
    expected = run(partial(scores_from_logits, shift=make().can_generate()))
    for own, theirs in zip(results, expected, strict=True):
        assert (own - theirs).norm() <= tolerance * theirs.norm()


def ddp(rank, folder):
    run = partial(train, inputs=own_rows(rank))
    for name, finds in (("llama", False), ("bert", True)):
        wrap = partial(torch.nn.parallel.DistributedDataParallel, find_unused_parameters=finds)
        assert_same(run, partial(tiny, name), wrap)
        assert_same_scores(partial(tiny, name), wrap, own_rows(rank))


def fsdp2(rank, folder):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh, run = distributed.init_device_mesh("cpu", (2,)), partial(train, inputs=own_rows(rank))

    def sharded(parts, dtype, model):
        policy = MixedPrecisionPolicy(dtype, torch.float32)
        for part in (*parts(model), model):
            fully_shard(part, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        return model

    for make, parts in (
        (partial(tiny, tie_word_embeddings=True), lambda x: x.model.layers),
        (tiny, lambda x: [*x.model.layers, x.lm_head]),
        (tiny, lambda x: [[x.model.norm, x.lm_head]]),
        (partial(tiny, "esm", tie_word_embeddings=False), lambda x: [x.lm_head]),
    ):
        assert_same(run, make, partial(sharded, parts, None))
        assert_same(run, make, partial(sharded, parts, torch.bfloat16), tolerance=0.05)
        assert_same_scores(make, partial(sharded, parts, None), own_rows(rank))


def tensor_parallel(rank, folder):
    if rank == 0:
        tiny().save_pretrained(folder)
    distributed.barrier()

    def load():
        config = transformers.DistributedConfig(tp_size=2)
        model = transformers.LlamaForCausalLM.from_pretrained(folder, distributed_config=config)
        assert model.lm_head.weight.to_local().shape[0] < WORDS
        return model.train()

    with Watch() as watch:
        results = train(fused.fuse_loss(load()), batch())
    assert watch.made <= 1
    assert_close(results, train(tiny(), batch()))
    with torch.no_grad():
        own, expected = (
            fused.fuse_loss(x, label_smoothing=0.1).eval()(**batch()) for x in (load(), tiny())
        )
    assert_close((own.loss, own.logits), (expected.loss, expected.logits))
    assert_close(fused.token_log_probs(load(), **batch()), scores_from_logits(tiny(), **batch()))
    read = partial(train, inputs=batch(), reads_logits=True)
    assert_close(read(fused.fuse_loss(load())), read(tiny()))


ZERO_3 = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
        "reduce_bucket_size": 10**5,
    },
}


def engine_of(model):
    import deepspeed

    # Its all-reduce through shared memory would take a minute to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=copy.deepcopy(ZERO_3))[0]


def zero3(rank, folder):
    import deepspeed

    def run(engine, loss_of=lambda model, **inputs: model(**inputs).loss):
        results = []
        torch.manual_seed(0)
        for _ in range(3):
            engine.backward(loss := loss_of(engine, **own_rows(rank)))
            gradients = map(deepspeed.utils.safe_get_full_grad, engine.parameters())
            results += [loss.detach(), torch.cat([x.flatten() for x in gradients])]
            engine.step()
        return results

    def born_sharded():
        """As `from_pretrained` makes it. This also replaces `F.linear`, for good."""
        torch.manual_seed(0)
        with deepspeed.zero.Init(config_dict_or_path=ZERO_3, dtype=torch.float32):
            return transformers.LlamaForCausalLM(settings)

    settings = tiny(pad_token_id=None, num_hidden_layers=1).config
    for make in (partial(tiny, "esm", num_hidden_layers=1), born_sharded):
        assert_same(run, make, engine_of)
    assert_close(
        *(
            run(engine_of(born_sharded()), lambda x, f=score, **inputs: weighted(f(x, **inputs)))
            for score in (fused.token_log_probs, scores_from_logits)
        )
    )


def serve(rank, folder, checks):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=120), 2, rank
    )
    for check in checks:
        check(rank, folder)
    distributed.barrier()
    distributed.destroy_process_group()


def spawn(monkeypatch, folder, *checks):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(serve, (folder, checks), 2)


def test_ddp_fsdp2_and_tensor_parallelism(tmp_path, monkeypatch):
    library("accelerate")
    spawn(monkeypatch, tmp_path, ddp, fsdp2, tensor_parallel)


def test_deepspeed_zero_3(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    library("deepspeed")
    spawn(monkeypatch, tmp_path, zero3)
