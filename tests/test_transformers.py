"""`fuse_loss` against the stock loss, on small configurations of many architectures."""

import copy
import inspect
import pickle

import pytest

from tests.optional import library

torch, transformers = library("torch"), library("transformers")
fused = library("cupyloss.transformers")

SMALL = {
    "vocab_size": 97,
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
EXPERTS = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_experts_per_tok": 2}
ARCHITECTURES = {
    **{
        name: {}
        for name in (
            "llama",
            "mistral",
            "qwen2",
            "qwen3",
            "gemma",
            "phi3",
            "olmo2",
            "gpt2",
            "gpt_neox",
            "opt",
            "stablelm",
            "starcoder2",
            "bloom",
            "gpt_bigcode",
            "glm4",
            "smollm3",
        )
    },
    "phi": {},
    "gptj": {"rotary_dim": 4},
    "gemma2": {"final_logit_softcapping": 2.0},
    "gemma3_text": {"final_logit_softcapping": 3.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
    "granitemoe": EXPERTS | {"num_local_experts": 4, "logits_scaling": 2.0},
}


def tiny(name, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        name, **SMALL | ARCHITECTURES.get(name, {}) | options
    )
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return model


def batch(device="cpu"):
    tokens = torch.randint(3, 97, (3, 11), generator=torch.Generator().manual_seed(0)).to(device)
    return {"input_ids": tokens, "labels": tokens.where(tokens % 4 > 0, -100)}


def step(model, **inputs):
    torch.manual_seed(1)
    outputs = model(**batch(model.device) | inputs)
    wanted = [x for x in model.parameters() if x.requires_grad]
    return outputs, (
        outputs.loss,
        torch.autograd.grad(outputs.loss, wanted, materialize_grads=True),
    )


def assert_same_training(model, stock, **inputs):
    (outputs, results), (_, expected) = step(model, **inputs), step(stock, **inputs)
    assert outputs.logits is None
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_loss_and_the_gradients_are_the_stock_ones(name):
    stock = tiny(name)
    assert_same_training(fused.fuse_loss(copy.deepcopy(stock)), stock)


def test_the_divisor_and_labels_that_are_shifted_already(device):
    stock = tiny("llama", tie_word_embeddings=True).to(device)
    model = fused.fuse_loss(copy.deepcopy(stock))
    for count in (50, torch.tensor(50, device=device)):
        assert_same_training(model, stock, num_items_in_batch=count)
    assert_same_training(model, stock, shift_labels=batch(device)["labels"].flip(1))
    loss, *rest = model(**batch(device), return_dict=False)
    torch.testing.assert_close(loss, stock(**batch(device)).loss)
    assert all(type(x).__module__ != fused.__name__ for x in rest)


def test_all_else_is_as_it_was(tmp_path):
    stock = tiny("gemma2")
    model = fused.fuse_loss(fused.fuse_loss(copy.deepcopy(stock)))
    assert model.training and inspect.signature(model.forward) == inspect.signature(stock.forward)
    for own in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_training(own, stock)
    torch.testing.assert_close(
        model(batch()["input_ids"]).logits, stock(batch()["input_ids"]).logits
    )
    for own in (model, stock):
        own.eval()
    torch.testing.assert_close(model(**batch())[:2], stock(**batch())[:2], rtol=0, atol=0)
    texts = (
        own.generate(batch()["input_ids"], max_new_tokens=4, do_sample=False)
        for own in (model, stock)
    )
    assert torch.equal(*texts)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        type(stock).from_pretrained(tmp_path).state_dict(), stock.state_dict()
    )


def test_a_vocabulary_that_is_resized_later():
    models = [fused.fuse_loss(tiny("llama")), tiny("llama")]
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(120, mean_resizing=False)
    assert_same_training(*models)


@pytest.mark.parametrize("saved", [None, ["lm_head"]], ids=["frozen", "trained"])
@pytest.mark.parametrize("fuses_first", [False, True])
def test_peft(saved, fuses_first):
    peft = library("peft")

    def adapt(model):
        torch.manual_seed(0)
        options = {"task_type": "CAUSAL_LM", "init_lora_weights": False, "modules_to_save": saved}
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **options))

    model = (
        adapt(fused.fuse_loss(tiny("llama")))
        if fuses_first
        else fused.fuse_loss(adapt(tiny("llama")))
    )
    assert_same_training(model, adapt(tiny("llama")))


def test_what_cannot_be_reproduced_is_refused_by_name():
    peft = library("peft")
    shifted, own_loss = tiny("llama"), tiny("llama")
    shifted.lm_head.register_forward_hook(lambda module, inputs, logits: logits + 1)
    own_loss.loss_function = lambda logits, **_: logits.sum()
    for model in (
        shifted,
        own_loss,
        peft.get_peft_model(tiny("llama"), peft.LoraConfig(target_modules=["lm_head"])),
        tiny("llama").model,
        transformers.BartForCausalLM(
            transformers.BartConfig(vocab_size=97, d_model=32, decoder_layers=1, decoder_ffn_dim=8)
        ),
    ):
        with pytest.raises(ValueError, match=r"cannot fuse the loss of (Llama|Bart)"):
            fused.fuse_loss(model)
        assert not any("forward" in vars(module) for module in model.modules())


def test_a_model_that_changes_later_is_refused_at_its_next_step():
    model = fused.fuse_loss(tiny("llama"))
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.sigmoid())
    with pytest.raises(ValueError, match=r"LlamaForCausalLM.*sigmoid"):
        step(model)


def test_the_loss_function_for_those_who_need_the_logits():
    model, stock = tiny("llama"), tiny("llama")
    model.loss_function = fused.causal_lm_loss
    (outputs, results), (theirs, expected) = (
        step(x, num_items_in_batch=torch.tensor([[9]])) for x in (model, stock)
    )
    torch.testing.assert_close((outputs.logits, results[1]), (theirs.logits, expected[1]))
    torch.testing.assert_close(results[0], expected[0].squeeze())


def test_trainer_fine_tunes_distilgpt2_as_it_does_the_stock_model(tmp_path):
    library("accelerate")
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer("The kernel reads each row once, and writes its gradient over it.")[
        "input_ids"
    ]
    data = [{"input_ids": tokens, "labels": [-100] * i + tokens[i:]} for i in range(4)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )

    def losses(prepare):
        model = prepare(transformers.AutoModelForCausalLM.from_pretrained(name))
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:3]]

    ours = losses(fused.fuse_loss)
    assert ours == pytest.approx(losses(lambda model: model), rel=1e-3)
    assert ours[-1] < ours[0] - 0.5
