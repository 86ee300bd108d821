"""`fuse_loss` against the stock loss: architectures, options, outputs, copies and refusals."""

import copy
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

from tests import architectures
from tests.language_models import (
    WORDS,
    Watch,
    assert_close,
    assert_same_training,
    batch,
    fused,
    gradients,
    pair,
    step,
    tiny,
    torch,
    transformers,
)
from tests.optional import library

F = torch.nn.functional
# One for each way in which models come to their loss. `python -m tests.architectures` has them all.
ARCHITECTURES = """
    LlamaForCausalLM GPT2LMHeadModel PhiForCausalLM Gemma2ForCausalLM CohereForCausalLM
    GraniteForCausalLM MixtralForCausalLM MambaForCausalLM RwkvForCausalLM BartForCausalLM
    BertForMaskedLM ModernBertForMaskedLM DistilBertForMaskedLM EsmForMaskedLM XLMWithLMHeadModel
    T5ForConditionalGeneration BartForConditionalGeneration WhisperForConditionalGeneration
    SwitchTransformersForConditionalGeneration T5GemmaForConditionalGeneration
    FSMTForConditionalGeneration Blip2ForConditionalGeneration
""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_loss_and_the_gradients_are_the_stock_ones(name):
    assert architectures.compare(getattr(transformers, name)) == ("fused", "")


def test_the_divisor_and_labels_that_are_shifted_already(device):
    stock = tiny(tie_word_embeddings=True).to(device)
    model = fused.fuse_loss(copy.deepcopy(stock))
    for count in (50, torch.tensor(50, device=device), torch.tensor([[50]], device=device)):
        assert_same_training(model, stock, num_items_in_batch=count)
    assert_same_training(model, stock, shift_labels=batch(device)["labels"].flip(1))


@pytest.mark.parametrize("name", ["gemma2", "bert", "bart"])
def test_label_smoothing_and_z_loss(name):
    model, stock = (x.eval() for x in pair(name, label_smoothing=0.1, z_loss=0.01))
    logits, labels = stock(**batch()).logits, batch()["labels"]
    kept, labels = (logits[:, :-1], labels[:, 1:]) if name == "gemma2" else (logits, labels)
    kept, labels = kept[labels >= 0], labels[labels >= 0]
    loss = F.cross_entropy(kept, labels, label_smoothing=0.1)
    loss = loss + 0.01 * kept.logsumexp(1).square().mean()
    assert_close(step(model), (loss, gradients(loss, stock)))
    with torch.no_grad():
        outputs = model(**batch())
    assert_close(outputs.loss, loss)
    assert type(outputs.logits) is torch.Tensor and torch.equal(outputs.logits, logits)
    assert_same_training(fused.fuse_loss(model), stock)


@pytest.mark.parametrize(
    "option", [{"label_smoothing": 1.5}, {"z_loss": -1}, {"max_memory": "4 GiB"}], ids=str
)
def test_a_bad_option_leaves_the_model_alone(option):
    model = tiny()
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        fused.fuse_loss(model, **option)
    assert type(model) is transformers.LlamaForCausalLM


def test_the_memory_limit_reaches_the_head():
    with pytest.raises(ValueError, match="max_memory"):
        step(fused.fuse_loss(tiny(), max_memory=1))


@pytest.mark.parametrize("name", ["llama", "bart"])
@pytest.mark.parametrize("is_autocast", [False, True], ids=["bfloat16", "autocast"])
def test_sixteen_bits(name, is_autocast):
    models = [x if is_autocast else x.bfloat16() for x in pair(name)]
    with torch.autocast("cpu", enabled=is_autocast):
        (loss, own), (expected, theirs) = map(step, models)
    torch.testing.assert_close(loss, expected, rtol=1e-2, atol=0)
    assert_near(own, theirs)


def assert_near(own, theirs):
    """Within the rounding of a backward pass in 16 bits."""
    own, theirs = (torch.cat([x.flatten().float() for x in xs]) for xs in (own, theirs))
    assert (own - theirs).norm() < 0.03 * theirs.norm()


def test_each_call_that_wants_only_the_loss_is_fused():
    model, stock = pair()
    assert_same_training(model.eval(), stock.eval())
    named = inspect.signature(model.forward).bind(**batch())
    named.apply_defaults()
    expected = stock(**batch()).loss
    with Watch() as watch:
        assert_close(model(*named.args).loss, expected)
        assert_close(model.forward(**batch()).loss, expected)
        assert_close(model(**batch(), return_dict=False)[0], expected)
        with torch.no_grad():
            assert_close(model.train()(**batch()).loss, expected)
    assert not watch.made


@pytest.mark.parametrize("name", ["gemma2", "bart"])
def test_logits_that_are_read_are_made_then(name):
    model, stock = (x.eval() for x in pair(name))

    def with_a_penalty(model):
        outputs = model(**batch())
        logits = outputs.logits
        with torch.no_grad():
            seen = logits.shape, logits.argmax(-1), logits[:, 1], torch.cat([logits, 2 * logits])
        return seen, gradients(outputs.loss + F.log_softmax(logits, -1).mean(), model)

    assert_close(with_a_penalty(model), with_a_penalty(stock))


def test_logits_are_never_made_of_later_weights():
    model, _ = pair()
    for spoil in (lambda x: x.loss.backward(), lambda _: model.lm_head.weight.detach().mul_(2)):
        spoil(outputs := model(**batch()))
        with pytest.raises(RuntimeError, match="fuse_loss left out the logits of Llama"):
            outputs.logits.argmax(-1)


def test_fusing_does_not_run_the_model():
    """A pass of RWKV in eval mode rescales its weights in place."""
    model = tiny("rwkv", rescale_every=1)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    model.rwkv.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    fused.fuse_loss(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize("name", ["gemma2", "bart"])
def test_all_else_is_as_it_was(name, tmp_path):
    model, stock = (x.eval() for x in pair(name))
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert repr(model) == repr(stock)

    def uses(model):
        tokens = batch()["input_ids"]
        with torch.no_grad():
            scored = model(**batch(), output_hidden_states=True, use_cache=False)
        assert type(scored.logits) is torch.Tensor
        return dict(scored), model(tokens).logits, model.generate(tokens, max_new_tokens=3)

    torch.testing.assert_close(uses(model), uses(stock), rtol=0, atol=0)
    model.save_pretrained(tmp_path)
    loaded = type(stock).from_pretrained(tmp_path)
    assert loaded.config.architectures == [type(stock).__name__]
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict())


def test_unfusing_leaves_no_trace():
    model, stock = pair(label_smoothing=0.5)
    step(fused.fuse_loss(model, z_loss=1.0))
    assert fused.unfuse_loss(fused.unfuse_loss(model)) is model and type(model) is type(stock)
    assert b"cupyloss" not in pickle.dumps(model)
    torch.testing.assert_close(step(model), step(stock), rtol=0, atol=0)
    assert_same_training(fused.fuse_loss(model), stock)


def test_a_copy_runs_its_own_weights_and_options():
    model, stock = pair()
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    fused.fuse_loss(model, z_loss=1.0).lm_head.weight.data.zero_()
    for own in copies:
        assert_same_training(own, stock)


def test_a_pickle_of_version_0_2_0(monkeypatch):
    """It held an object in the place of `forward`, which pointed back to the model."""
    model, stock = tiny(), tiny()
    with monkeypatch.context() as patch:
        patch.setattr(fused, "_Forward", type("_Forward", (), {"__module__": fused.__name__}))
        model.forward = fused._Forward()
        vars(model.forward).update(model=model, earlier=None, max_memory=2**32)
        stored = pickle.dumps(model)
    model = pickle.loads(stored)
    assert_same_training(model, stock)
    assert b"cupyloss" not in pickle.dumps(fused.unfuse_loss(model))


def test_a_model_is_freed_at_once():
    model, _ = pair()
    step(model)
    gc.disable()
    try:
        watched = weakref.ref(model), weakref.ref(model.lm_head.weight)
        model(**batch())
        del model
        assert [x() for x in watched] == [None, None]
    finally:
        gc.enable()


def test_threads_share_a_model():
    model, stock = pair()
    meeting = threading.Barrier(3, timeout=30)
    for layer in (model.model.norm, model.lm_head):
        layer.register_forward_pre_hook(lambda *_: [meeting.wait(), None][1])
    with ThreadPoolExecutor(3) as pool:
        steps = [pool.submit(step, model, **batch(rows=rows)) for rows in (2, 3)]
        logits = pool.submit(model, batch()["input_ids"]).result().logits
    assert torch.equal(logits, stock(batch()["input_ids"]).logits)
    assert_close([x.result() for x in steps], [step(stock, **batch(rows=x)) for x in (2, 3)])


def replica_of(module, weights):
    """As `nn.DataParallel` makes them, which needs GPUs."""
    replica = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        setattr(replica, name, replica_of(child, weights))
    for name, own in module._parameters.items():
        setattr(replica, name, weights.get(own))
    return replica


def test_a_replica_runs_its_own_weights():
    model, other = fused.fuse_loss(tiny(initializer_range=0.1)), tiny()
    weights = {x: y.clone() for x, y in zip(model.parameters(), other.parameters(), strict=True)}
    with ThreadPoolExecutor(1) as pool:
        outputs = pool.submit(replica_of(model, weights), **batch()).result()
    assert_close((outputs.loss, gradients(outputs.loss, other)), step(other))
    logits = torch.nn.parallel.gather([outputs.logits] * 2, "cpu")
    for use in (lambda x: x.shape, lambda x: x[:, 1], torch.argmax):
        with pytest.raises(RuntimeError, match=r"fuse_loss makes no logits under nn\.DataP"):
            use(logits)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gemma2", "bert", "bart"])
def test_autocast_and_data_parallel_on_the_gpu(name, cuda):
    model, stock = (x.eval() for x in pair(name, cuda))
    with torch.autocast("cuda", torch.bfloat16):
        (loss, own), (expected, theirs) = step(model), step(stock)
    torch.testing.assert_close(loss, expected, rtol=1e-2, atol=0)
    assert_near(own, theirs)

    inputs = batch(cuda) | ({} if name == "bert" else {"use_cache": False})
    outputs = torch.nn.DataParallel(model, device_ids=[0, 0])(**inputs)
    assert not torch.is_tensor(outputs.logits)
    halves = [{k: x[i : i + 2] for k, x in batch(cuda).items()} for i in (0, 2)]
    expected = torch.stack([stock(**half).loss for half in halves])
    torch.testing.assert_close(outputs.loss, expected, rtol=1e-3, atol=0)
    assert_near(gradients(outputs.loss.sum(), model), gradients(expected.sum(), stock))


@pytest.mark.parametrize("fuses_first", [False, True])
def test_it_outlasts_accelerates_hooks(fuses_first):
    hooks = library("accelerate.hooks")
    model, stock = tiny(), tiny()
    actions = [fused.fuse_loss, partial(library("accelerate").cpu_offload, execution_device="cpu")]
    for action in actions if fuses_first else reversed(actions):
        action(model.requires_grad_(False))
    embedded = stock.model.embed_tokens(batch()["input_ids"])
    inputs = {"inputs_embeds": embedded, "labels": batch()["labels"]}
    with Watch() as watch:
        loss = model(**inputs).loss
    assert not watch.made
    assert_close(*(torch.autograd.grad(x, embedded) for x in (loss, stock(**inputs).loss)))
    hooks.remove_hook_from_module(model, recurse=True)
    assert_same_training(model.requires_grad_(), stock)


def test_torch_compile():
    stock, graphs = tiny("gemma2", num_hidden_layers=1), []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    model, tokens = copy.deepcopy(stock), batch()["input_ids"]
    compiled = fused.fuse_loss(torch.compile(model, backend=backend))
    assert_close(step(compiled), step(stock))
    assert any("attention" in code for code in graphs)
    assert not any("lm_head" in code for code in graphs)
    count = len(graphs)
    assert not torch.is_tensor(compiled(**batch()).logits) and len(graphs) == count
    torch.compiler.reset()
    whole = torch.compile(model, backend=backend, fullgraph=True)
    assert_close(whole(tokens).logits, stock(tokens).logits)
    with torch.no_grad():
        assert_close(whole.eval()(**batch())[:2], stock(**batch())[:2])


def test_a_profiler_may_follow_the_modules():
    model, stock = pair()
    with library("torch.utils.flop_counter").FlopCounterMode(display=False):
        (loss := model(**batch()).loss).backward()
    assert_close((loss, [x.grad for x in model.parameters()]), step(stock))


def test_an_output_layer_that_is_replaced_later():
    models = pair()
    for model in models:
        torch.manual_seed(0)
        model.set_output_embeddings(torch.nn.Linear(32, WORDS))
    assert_same_training(*models)
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(120, mean_resizing=False)
    assert_same_training(*models)


def test_a_frozen_output_layer_stays_frozen_and_layers_may_be_checkpointed(monkeypatch):
    models, seen, head = pair(), [], library("cupyloss.torch").linear_cross_entropy
    monkeypatch.setattr(
        "cupyloss.torch.linear_cross_entropy", lambda *x, **y: seen.append(x[1]) or head(*x, **y)
    )
    for model in models:
        model.lm_head.requires_grad_(False)
        model.model.layers[1].forward = partial(
            torch.utils.checkpoint.checkpoint, model.model.layers[1].forward, use_reentrant=False
        )
    assert_same_training(*models, use_cache=False)
    assert [weight.requires_grad for weight in seen] == [False]


@pytest.mark.parametrize("fuses_first", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [5, 7]}], ids=str
)
def test_peft(options, fuses_first):
    peft = library("peft")
    tied = partial(tiny, tie_word_embeddings="modules_to_save" not in options)

    def adapt(model):
        torch.manual_seed(0)
        lora = {"task_type": "CAUSAL_LM", "init_lora_weights": False, "target_modules": ["q_proj"]}
        return peft.get_peft_model(model, peft.LoraConfig(**lora, **options))

    model = adapt(fused.fuse_loss(tied())) if fuses_first else fused.fuse_loss(adapt(tied()))
    assert_same_training(model, adapt(tied()))
    assert_same_training(model.merge_and_unload().requires_grad_(), merged(adapt(tied())))


def merged(model):
    return model.merge_and_unload().requires_grad_()


def in_place(logits):
    logits *= 0.5
    logits += torch.arange(WORDS) / 50
    return logits


FOLLOWED = {
    "a bias after a scale": lambda x: torch.linspace(-1, 1, WORDS) + 0.5 * x,
    "a cap": lambda x: 3 * F.tanh(x.float() / 2),
    "in place": in_place,
    "fewer words": lambda x: x[..., :90],
    "tokens in another order": lambda x: x[torch.tensor([1, 0, 3, 2])][:, None, :, :][:, 0],
    "a mask": lambda x: x[torch.ones(4, 11, dtype=torch.bool)].unsqueeze(0).view(4, 11, -1),
}


def own_loss(logits, labels, **_):
    logits, labels = logits.flatten(0, -2), labels.flatten()
    weight = torch.linspace(1, 2, logits.size(-1))
    return F.cross_entropy(logits, labels.clamp(max=80), weight, reduction="none").square().mean()


@pytest.mark.parametrize("change", FOLLOWED)
def test_hooks_and_losses_of_the_users_own_are_followed(change):
    models = pair()
    for model in models:
        model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].sin())
        model.lm_head.register_forward_hook(lambda *x: FOLLOWED[change](x[-1]))
        model.loss_function = own_loss
    assert_same_training(*models)


def test_a_hook_may_keep_the_input_of_the_output_layer():
    def with_a_second_head(model):
        kept = []
        model.lm_head.register_forward_hook(lambda _, inputs, logits: kept.append(inputs[0]))
        loss = model(**batch()).loss + F.linear(kept[0], torch.ones(2, 32)).square().mean()
        assert type(loss) is torch.Tensor
        return loss, gradients(loss, model)

    assert_close(*map(with_a_second_head, pair()))


def test_a_later_patch_of_the_stock_class_applies(monkeypatch):
    model, stock = pair()
    forward = type(stock).forward
    monkeypatch.setattr(
        type(stock), "forward", lambda x, **y: forward(x, **y, num_items_in_batch=3)
    )
    assert_same_training(model, stock)


def test_a_batch_with_no_label_that_counts():
    ignored = torch.full((4, 11), -100)
    own, expected = (step(model, labels=ignored) for model in pair("bert"))
    torch.testing.assert_close(own, expected, equal_nan=True)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 1.0)
    backward = staticmethod(lambda _, x: -x)


REFUSED = {
    "sigmoid": torch.sigmoid,
    "other than a bias": lambda x: x + x,
    "not a positive number": lambda x: -1 * x,
    "second tanh": lambda x: x.tanh().tanh(),
    "detach": lambda x: x.detach(),
    "register_hook": lambda x: x.register_hook(lambda gradient: 2 * gradient),
    "outside autograd": Reversed.apply,
    "picks words": lambda x: x[..., torch.arange(WORDS).flip(0)],
    "reshape of the vocabulary": lambda x: x.reshape(4, WORDS, 11),
    "in place": lambda x: [x[:, 0].mul_(2), x][1],
    "cat": lambda x: torch.cat([x, x], -1),
    "does not take the cross-entropy": lambda x: torch.zeros(x.shape),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_followed_is_refused_in_the_first_forward_pass(reason):
    model, stock = pair()
    hook = model.lm_head.register_forward_hook(lambda *x: REFUSED[reason](x[-1]))
    with pytest.raises(ValueError, match=f"LlamaForCausalLM.*{reason}.*unfuse_loss"):
        model(**batch())
    hook.remove()
    assert_same_training(model, stock)


@pytest.mark.parametrize("hook", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_a_backward_hook_is_refused(hook):
    model, _ = pair("bert")
    getattr(model.cls, hook)(lambda *_: None)
    with pytest.raises(ValueError, match=r"BertForMaskedLM.*backward hook"):
        model(**batch())


def test_an_adapter_on_the_output_layer_is_refused():
    peft = library("peft")
    model = peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["lm_head"]))
    with pytest.raises(ValueError, match=r"LlamaForCausalLM.*an adapter"):
        fused.fuse_loss(model)(**batch())


def test_what_is_no_language_model_is_refused_at_once():
    classifier = transformers.LlamaForSequenceClassification(tiny().config)
    for model, reason in (
        (tiny().model, "LlamaModel: it takes no labels"),
        (classifier, "LlamaForSequenceClassification: it has no output layer"),
        (torch.nn.ModuleList([tiny(), tiny()]), "ModuleList: .* holds 2"),
    ):
        with pytest.raises(ValueError, match=reason):
            fused.fuse_loss(model)
        assert b"cupyloss" not in pickle.dumps(model)
    with pytest.raises(TypeError, match="SimpleNamespace"):
        fused.fuse_loss(SimpleNamespace())


def test_the_loss_function_for_those_who_need_the_logits():
    model, stock = tiny(), tiny()
    model.loss_function = fused.causal_lm_loss
    assert_close(step(model, num_items_in_batch=9), step(stock, num_items_in_batch=9))
    assert torch.equal(model(**batch()).logits, stock(**batch()).logits)
    assert_same_training(fused.fuse_loss(model), stock, num_items_in_batch=9)
