"""One-layer Transformers models of each tested family, and inputs for them."""

import pytest
import torch

from tests.transformer.swap.helpers import randomise

transformers = pytest.importorskip("transformers")

COMMON = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
TEXT = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
GROUPED = {**COMMON, **TEXT, "num_key_value_heads": 1, "head_dim": 8}
BOTH_KINDS = {**GROUPED, "num_hidden_layers": 2, "sliding_window": 3}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SEQ2SEQ = {**TEXT, "d_model": 16, "decoder_start_token_id": 1}
FAMILIES = {
    "gpt2": ("GPT2LMHeadModel", {
        **TEXT, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.3,
        "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0,
    }),
    "bert": ("BertForMaskedLM", {**COMMON, **TEXT, **NO_DROPOUT}),
    "t5": ("T5ForConditionalGeneration", {
        **SEQ2SEQ, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0,
    }),
    "vit": ("ViTForImageClassification", {
        **COMMON, **NO_DROPOUT, "image_size": 8, "patch_size": 4,
    }),
    "whisper": ("WhisperForConditionalGeneration", {
        **SEQ2SEQ, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2,
        "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32,
        "num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 16, "init_std": 0.3,
        "eos_token_id": 2, "begin_suppress_tokens": None,
    }),
    "llama": ("LlamaForCausalLM", GROUPED),
    "mistral": ("MistralForCausalLM", {**GROUPED, "sliding_window": 3}),
    "gemma2": ("Gemma2ForCausalLM", {
        **BOTH_KINDS, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 5,
    }),
    "qwen3": ("Qwen3ForCausalLM", GROUPED),
    "gpt_neox": ("GPTNeoXForCausalLM", {**COMMON, **TEXT, "rotary_pct": 0.5}),
    "gpt_oss": ("GptOssForCausalLM", {
        **BOTH_KINDS, "num_local_experts": 2, "num_experts_per_tok": 2,
        "experts_implementation": "eager",
    }),
}  # fmt: skip
WITH_ROPE = ("llama", "mistral", "gemma2", "qwen3", "gpt_neox", "gpt_oss")


def build(family, implementation="eager", **overrides):
    name, options = FAMILIES[family]
    cls = getattr(transformers, name)
    config = cls.config_class(**{**options, **overrides}, attn_implementation=implementation)
    return randomise(cls(config))


def batch(family, device, padded=True):
    """Two samples of six tokens. Decoders get left padding, and encoders right padding."""
    if family == "vit":
        return {"pixel_values": torch.randn(2, 3, 8, 8, device=device)}
    ids = torch.randint(3, 40, (2, 6), device=device)
    if family == "whisper":
        return {"input_features": torch.randn(2, 4, 12, device=device), "decoder_input_ids": ids}
    inputs = {"input_ids": ids}
    if padded:
        mask = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]], device=device)
        inputs["attention_mask"] = mask.flip(1) if family in ("bert", "t5") else mask
    if family == "t5":
        inputs["decoder_input_ids"] = ids[:, :4].flip(1)
    return inputs
