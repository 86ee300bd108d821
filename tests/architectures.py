"""Check `fuse_loss` and `token_log_probs` on every language model of the installed transformers.

Run it as ``python -m tests.architectures [pattern ...]``. Each model is built at a tiny size with
random weights. The command fails if a fused one differs, or raises anything but a refusal.
"""

import argparse
import copy
import inspect
import re
import sys
import warnings
from collections import Counter
from fnmatch import fnmatch

from tests.language_models import assert_close, scores_from_logits
from tests.optional import library

torch, transformers = library("torch"), library("transformers")
fused = library("cupyloss.transformers")
auto = library("transformers.models.auto.modeling_auto")

FAMILIES = {
    "causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "encoder-decoder": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "speech": auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "image and text": auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
WORDS, BATCH, LENGTH = 97, 2, 8
MOST_PARAMETERS = 30_000_000
# A number in a configuration gets the value of the first pattern that its name matches.
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input|_base)?|n_words|.*hash_group_vocab": WORDS,
    r"pad_token_id|pad_index": 0,
    r"(bos|decoder_start)_token_id": 1,
    r".*_token_(id|index)": 2,
    r"(.*_)?(key_value|kv)_heads|(n|num|.*attention)_heads?": 2,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|d_inner|dff|mlp_dim).*": 48,
    r".*lora_rank|.*state_size|.*d_state|mamba_chunk_size|chunk_size": 8,
    r"num_experts_per_tok(en)?|(moe_)?top_?k(_experts)?|moe_k": 2,
    r"(.*_)?(num|n)_(local_|routed_)?experts": 4,
    r"n_groups?|topk_group|first_k_dense_replace|n_shared_experts": 1,
    r".*dropout.*|.*layerdrop": 0,
    r"initializer_range|init_std": 0.1,
    r".*logit_softcapping|.*logits?_soft_cap": 2.0,
}
WIDTH = r"(.*_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim)"
WIDTH += r"|d_model|d_latents|n_embd|dim|emb_dim|lru_width|word_embed_proj_dim"
DEPTH = r"(num|n|encoder|decoder)_(hidden_|encoder_|decoder_)?(layers?|blocks)|depth|.*_per_block"
HEAD = r"head_(dim|size)|d_kv|d_head|kv_channels"
# Many sizes depend on each other, so a model is tried with more and more of them left as they are.
ATTEMPTS = [
    SIZES | {WIDTH: 32, DEPTH: 2, HEAD: 16, "rotary_dim": 8},
    SIZES | {WIDTH: 32, DEPTH: 2},
    SIZES | {WIDTH: 32},
    SIZES | {WIDTH: 128},
    SIZES | {WIDTH: 256, DEPTH: 2},
    SIZES | {WIDTH: 256},
]
UNSET = r"vocab_size|(pad|decoder_start)_token_id|head_dim|.*_value_heads|.*_experts(_per_tok)?"
BERT = {
    "model_type": "bert",
    "vocab_size": WORDS,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
DECODER = BERT | {"is_decoder": True, "add_cross_attention": True}
REFORMER = {"axial_pos_embds": False, "attn_layers": ["local"], "local_attn_chunk_length": 4}
QSA = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}
GLOBAL = {"hidden_size_global": 32}
ZAMBA = {"use_mamba_kernels": False, "attention_head_dim": None, "attention_hidden_size": None}
TOKENIZERS = {f"{x}_tokenizer_encoder_config": {"num_filters": 2} for x in ("acoustic", "semantic")}
# What no pattern gives, by the start of a class's name.
SETTINGS = {
    "ReformerModel": REFORMER | {"is_decoder": True},
    "Reformer": REFORMER,
    "Xmod": {"default_language": "en_XX"},
    "EncoderDecoder": {
        "encoder": BERT,
        "decoder": DECODER,
        "pad_token_id": 0,
        "decoder_start_token_id": 1,
    },
    "Bailing": {"n_group": 2, "num_local_experts": 8, "num_experts": 8},
    "Blt": {
        "encoder_hash_byte_group_vocab": 50,
        "patch_in_forward": False,
        "encoder_config": GLOBAL,
        "decoder_config": GLOBAL,
    },
    "CohereCompassForCausal": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 2, 4],
            }
        }
    },
    "Dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "GraniteMoeHybrid": {
        "mamba_n_heads": 2,
        "mamba_d_head": "auto",
        "layer_types": ["linear_attention", "full_attention"],
    },
    "Dots3NoteForCausal": {"head_dim": 192, "sliding_window": 4},
    "Gemma3nForCausal": {"intermediate_size": 48, "num_kv_shared_layers": 0},
    "MobileBert": dict.fromkeys(
        ("embedding_size", "true_hidden_size", "intra_bottleneck_size"), 16
    ),
    "Kolibri1_1": {"index_num_heads": 1},
    "Lfm2Moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "Mamba2": {"num_heads": 4},
    "MiMoV2": {"num_key_value_heads": 1},
    "Qwen4.*ForCausal": QSA,
    "Qwen4.*ForCond": {"text_config": QSA},
    "Zamba2": {
        "layers_block_type": ["mamba", "hybrid"],
        "hybrid_layer_ids": [1],
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
        "use_mamba_kernels": False,
    },
    "Zamba": ZAMBA,
    "Perceiver": {"max_position_embeddings": LENGTH},
    "Zaya": {"num_experts_per_tok": 1},
    "VibeVoiceAsr": TOKENIZERS,
    "VibeVoice": {x: {"num_filters": 2} for x in ("audio_config", "semantic_model_config")},
    "FunAsr": {"adaptor_config": {"intermediate_size": 8}},
    "Kyutai": {
        "codec_config": {"upsample_groups": 32, "num_filters": 2, "codebook_size": 16},
        "num_codebooks": 2,
    },
    "MoonshineStreaming": {"num_key_value_heads": 2},
    "Chameleon|Emu3ForCond": {"vocabulary_map": {"<image>": 2, "IMGIMGBZ": 1}},
    "Blip2|InstructBlip": {"image_token_index": 2, "num_query_tokens": 2},
}
IMAGE = {"pixel_values": (3, 224, 224)}
# A text that opens with two places for an image.
WITH_IMAGE = torch.tensor([[2, 2, *range(5, LENGTH + 3)]] * BATCH)
CODES = torch.arange(BATCH * LENGTH * 9).view(BATCH, LENGTH, 9) % WORDS
# Inputs besides the tokens. A tuple is the shape of a sample of random numbers.
INPUTS = {
    "WhisperForCond": {"input_features": (80, 3000)},
    "MoonshineFor|SpeechT5|SpeechEncoder|MoonshineStreaming": {"input_values": (4000,)},
    "Speech2Text": {"input_features": (40, 80)},
    "SeamlessM4T(v2)?ForSpeech": {"input_features": (40, 160)},
    "Canary|CohereAsr": {"input_features": (64, 128)},
    "VoxtralRealtime": {"input_features": (128, 8 * LENGTH)},
    "Kyutai": {"input_ids": CODES[..., :3] % 16},
    "Dia": {"decoder_input_ids": CODES, "labels": CODES.transpose(1, 2).flatten(0, 1)},
    "Musicgen": {
        "input_ids": CODES[..., :4].transpose(1, 2).flatten(0, 1),
        "labels": CODES[..., :4],
    },
    "Git|VisionEncoder": IMAGE,
    "BlipFor": {"pixel_values": (3, 384, 384)},
    "Blip2": IMAGE | {"input_ids": WITH_IMAGE},
    "InstructBlipFor": IMAGE | {"input_ids": WITH_IMAGE, "qformer_input_ids": WITH_IMAGE},
    "IdeficsFor": {
        "pixel_values": (1, 3, 224, 224),
        "image_attention_mask": torch.ones(BATCH, LENGTH, 1).long(),
    },
    "Kosmos2For": {"image_embeds": (2, 32), "image_embeds_position_mask": WITH_IMAGE == 2},
    "Pix2Struct": {"flattened_patches": (4, 34)},
    "Udop": {"bbox": (LENGTH, 4)},
}


def shrunk(settings, sizes):
    """Return the tiny counterparts of a configuration's sizes, and of those within it."""
    tiny = {}
    for name, value in settings.items():
        found = next((x for pattern, x in sizes.items() if re.fullmatch(pattern, name)), None)
        if name == "per_layer_config" and value and DEPTH in sizes:
            tiny[name] = {}
        elif isinstance(value, dict) and re.search("(?<!layer_)config|coder", name):
            tiny[name] = value | shrunk(value, sizes)
        elif name.endswith("layer_types") and value and DEPTH in sizes:
            tiny[name] = [value[0], next((x for x in value if x != value[0]), value[0])]
        elif found is None:
            continue
        elif type(value) in (int, float) and (value > 0 or name.endswith("_id")):
            tiny[name] = type(value)(found)
        elif value is None and re.fullmatch(UNSET, name):
            tiny[name] = found
    return tiny


def merged(settings, changes):
    return settings | {
        name: merged(settings[name], x)
        if isinstance(settings.get(name), dict) and isinstance(x, dict)
        else x
        for name, x in changes.items()
    }


def build(cls, sizes):
    torch.manual_seed(0)
    own = next((x for key, x in SETTINGS.items() if re.match(key, cls.__name__)), {})
    defaults = cls.config_class(**copy.deepcopy(own) if "EncoderDecoder" in cls.__name__ else {})
    config = cls.config_class(**copy.deepcopy(merged(shrunk(defaults.to_dict(), sizes), own)))
    with torch.device("meta"):
        if (count := cls(copy.deepcopy(config)).num_parameters()) > MOST_PARAMETERS:
            raise MemoryError(f"it still has {count} parameters")
    model = cls(config).float().train()
    for name, tensor in model.state_dict().items():
        if name.endswith("bias") and tensor.is_floating_point():
            tensor.normal_(std=0.2)
    return model


def inputs_of(model):
    tokens = torch.randint(3, WORDS, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
    known = inspect.signature(model.forward).parameters
    inputs = {"input_ids": tokens, "decoder_input_ids": tokens.roll(1, 1), "use_cache": False}
    inputs = {name: x for name, x in inputs.items() if name in known}
    own = next((x for key, x in INPUTS.items() if re.match(key, type(model).__name__)), {})
    own = {name: torch.rand(BATCH, *x) if isinstance(x, tuple) else x for name, x in own.items()}
    return inputs | {"labels": tokens.where(tokens % 4 > 0, -100)} | own


def results(model, inputs):
    transformers.set_seed(1)
    outputs = model(**inputs)
    wanted = [x for x in model.parameters() if x.requires_grad]
    return outputs.loss, *torch.autograd.grad(outputs.loss, wanted, materialize_grads=True)


def compare_scores(model, inputs):
    transformers.set_seed(1)
    own = fused.token_log_probs(model, **inputs)
    transformers.set_seed(1)
    shift = inputs["labels"].shape[1] - own[0].shape[1]
    assert_close(own, scores_from_logits(model, shift=shift, **inputs))


def compare(cls):
    """Return the verdict on one class, and its reason."""
    errors = []
    for sizes in ATTEMPTS:
        try:
            stock = build(cls, sizes)
            model, inputs = copy.deepcopy(stock), inputs_of(stock)
            expected = results(stock, inputs)
            if not all(x.isfinite().all() for x in expected):
                raise FloatingPointError("the stock model gives NaN")
            break
        except Exception as error:
            errors.append(" ".join(str(error).split())[-90:])
    else:
        return "not built", "; ".join(dict.fromkeys(errors))
    try:
        for own, theirs in zip(results(fused.fuse_loss(model), inputs), expected, strict=True):
            scale = max(x.abs().max() for x in expected[1:] if x.numel())
            torch.testing.assert_close(own, theirs, rtol=1e-4, atol=1e-5 * scale)
        compare_scores(stock, inputs)
    except Exception as error:
        _, is_refused, reason = str(error).partition(f"cannot fuse the loss of {cls.__name__}: ")
        return ("refused", reason.split(". ")[0]) if is_refused else ("FAILED", repr(error))
    return "fused", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of class names, as 'Bert*'")
    patterns = parser.parse_args().patterns
    transformers.logging.set_verbosity(50)
    warnings.simplefilter("ignore")
    counts, seen = {family: Counter() for family in FAMILIES}, set()
    for family, names in FAMILIES.items():
        for name in names.values():
            if name not in seen and any(fnmatch(name, pattern) for pattern in patterns):
                seen.add(name)
                verdict, reason = compare(getattr(transformers, name))
                counts[family][verdict] += 1
                print(f"{verdict:10}{family:16}{name} {' '.join(reason.split())[:420]}", flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for family, count in counts.items():
        print(f"{family}: {dict(count)}")
    return any(count["FAILED"] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main())
