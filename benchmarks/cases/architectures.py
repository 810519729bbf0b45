"""Models of the Transformers library, with a case's sizes and random weights."""

import importlib
from typing import Any

from fusedformer.benchmarks.core.records import Case

CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "bert": "BertForMaskedLM",
    "t5": "T5ForConditionalGeneration",
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mistral": "MistralForCausalLM",
    "vit": "ViTForImageClassification",
}
PATCHED_BY_LIGER = ("llama", "qwen3", "mistral")
OPTIONAL = ("kv_heads", "feed_forward", "window")
PATCH = 4
"""The side of a ViT's patch, in pixels."""


def build_model(case: Case, **config: Any) -> Any:
    model = getattr(importlib.import_module("transformers"), CLASSES[case.word("model")])
    return model(model.config_class(**_config(case), **config))


def with_eager_attention(model: Any) -> Any:
    # Setting it on the outer model alone does not reach T5's stacks.
    for module in model.modules():
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation("eager")
    return model


def _config(case: Case) -> dict[str, Any]:
    layers, width, heads, words, length = case.sizes(
        "layers", "width", "heads", "vocabulary", "length"
    )
    wide = case.size("feed_forward", 4 * width)
    text = {"vocab_size": words, "bos_token_id": 1, "eos_token_id": 1}
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers}
    encoder = sizes | {"intermediate_size": wide}
    decoder = sizes | {
        "intermediate_size": case.size("feed_forward", 8 * width // 3),
        "num_key_value_heads": case.size("kv_heads", heads // 3 if heads % 3 == 0 else heads),
        "head_dim": width // heads,
        "max_position_embeddings": length,
    }
    gpt2 = {"n_embd": width, "n_head": heads, "n_layer": layers, "n_inner": wide}
    t5 = {"d_model": width, "num_heads": heads, "num_layers": layers, "d_ff": wide}
    configs: dict[str, dict[str, Any]] = {
        "gpt2": text | gpt2 | {"n_positions": length},
        "bert": text | encoder | {"max_position_embeddings": length},
        "t5": text | t5 | {"d_kv": width // heads, "decoder_start_token_id": 0},
        "llama": text | decoder,
        "qwen3": text | decoder,
        "mistral": text | decoder | {"sliding_window": case.size("window") or None},
        "vit": encoder | {"num_labels": words, "patch_size": PATCH, "image_size": 8 * PATCH},
    }
    return configs[case.word("model")]
