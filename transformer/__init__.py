"""The two reference Transformers, their fused forms, drop-in modules and `swap`."""

from fusedformer.transformer.fused.encoder_decoder_modules import FusedMultiHeadedAttention
from fusedformer.transformer.generation.sampling import Sampling
from fusedformer.transformer.generation.text import TextGenerator
from fusedformer.transformer.generation.translation import Translator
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
    "FusedMultiHeadedAttention",
    "GPTConfig",
    "MultiHeadedAttention",
    "Sampling",
    "TextGenerator",
    "Translator",
    "make_model",
    "subsequent_mask",
]
