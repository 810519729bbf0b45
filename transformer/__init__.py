"""The two reference Transformers, their fused forms, drop-in modules and `swap`."""

from fusedformer.transformer.models.encoder_decoder import (
    EncoderDecoder,
    MultiHeadedAttention,
    make_model,
    subsequent_mask,
)
from fusedformer.transformer.models.gpt import GPT, GPTConfig

__all__ = [
    "GPT",
    "EncoderDecoder",
    "GPTConfig",
    "MultiHeadedAttention",
    "make_model",
    "subsequent_mask",
]
