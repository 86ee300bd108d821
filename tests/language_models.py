"""Tiny Hugging Face models, and what the tests of `fuse_loss` compare of them."""

import copy

from tests.optional import library

torch, transformers = library("torch"), library("transformers")
fused = library("cupyloss.transformers")

WORDS = 97
SMALL = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
KINDS = {
    "llama": (transformers.AutoModelForCausalLM, {}),
    "gemma2": (transformers.AutoModelForCausalLM, {"final_logit_softcapping": 2.0}),
    "bert": (transformers.AutoModelForMaskedLM, {}),
    "esm": (transformers.AutoModelForMaskedLM, {"mask_token_id": 1}),
    "bart": (
        transformers.AutoModelForSeq2SeqLM,
        {"decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
    ),
}


def tiny(name="llama", **options):
    torch.manual_seed(0)
    auto, own = KINDS.get(name, KINDS["llama"])
    model = auto.from_config(transformers.AutoConfig.for_model(name, **SMALL | own | options))
    for key, tensor in model.state_dict().items():
        if key.endswith("bias"):
            tensor.normal_()
    return model.train()


def pair(name="llama", device="cpu", **options):
    """A fused model, and the stock one with the same weights."""
    stock = tiny(name).to(device)
    return fused.fuse_loss(copy.deepcopy(stock), **options), stock


def batch(device="cpu", rows=4):
    tokens = torch.randint(3, WORDS, (rows, 11), generator=torch.Generator().manual_seed(0))
    labels = tokens.where(tokens % 4 > 0, -100)
    return {"input_ids": tokens.to(device), "labels": labels.to(device)}


class Watch(torch.overrides.TorchFunctionMode):
    """Counts the calls of `F.linear` that make the logits of more than one token."""

    made = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.__name__ == "linear" and type(result).__module__.startswith("torch"):
            self.made += result.shape[-1] == WORDS and result.numel() > WORDS
        return result


def gradients(loss, model):
    wanted = [x for x in model.parameters() if x.requires_grad]
    return torch.autograd.grad(loss, wanted, materialize_grads=True)


def step(model, **inputs):
    torch.manual_seed(1)
    loss = model(**batch(next(model.parameters()).device) | inputs).loss
    return loss, gradients(loss, model)


def assert_close(own, expected):
    torch.testing.assert_close(own, expected, rtol=1e-4, atol=1e-5)


def assert_same_training(model, stock, **inputs):
    with Watch() as watch:
        results = step(model, **inputs)
    assert not watch.made
    assert_close(results, step(stock, **inputs))


def scores_from_logits(model, *, labels, temperature=1.0, shift=1, **inputs):
    """What `token_log_probs` should return."""
    logits = model(**inputs, labels=labels).logits[:, -labels.shape[1] :]
    logits, labels = (logits[:, :-1], labels[:, 1:]) if shift else (logits, labels)
    log_p, counts = (logits.float() / temperature).log_softmax(-1), labels != -100
    own = log_p.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return own * counts, -(log_p.exp() * log_p).sum(-1) * counts


def weighted(scores):
    """A loss in which each position has a weight of its own."""
    log_probs, entropy = scores
    weights = torch.linspace(-1, 2, log_probs.shape[1], device=log_probs.device)
    return ((log_probs + 0.3 * entropy) * weights).mean()
