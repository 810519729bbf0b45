"""Fused Triton kernels for attention, RoPE and norms, and `swap` to put them into a model."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# In a checkout the three source folders are reached through links, which a copy may have lost.
if not Path(__file__).with_name("kernels").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

from fusedformer.kernels.activation.bias_relu import bias_relu_dropout
from fusedformer.kernels.activation.gated import gated, swiglu
from fusedformer.kernels.attention.api import (
    attention,
    attention_with_lse,
    varlen_attention,
    varlen_attention_with_lse,
)
from fusedformer.kernels.attention.masks import PreparedMask, prepare_mask
from fusedformer.kernels.attention.sdpa import scaled_dot_product_attention
from fusedformer.kernels.loss.api import linear_cross_entropy, linear_smoothed_kl
from fusedformer.kernels.norm.api import add_norm, layer_norm, rms_norm
from fusedformer.kernels.offline import interpret
from fusedformer.kernels.rope.api import rope, rope_qk
from fusedformer.kernels.rope.normed import rms_norm_rope_qk
from fusedformer.kernels.rope.tables import RopeTables
from fusedformer.kernels.runtime.fallback import FallbackWarning
from fusedformer.transformer.modules.multihead import MultiheadAttention
from fusedformer.transformer.modules.norm import LayerNorm, RMSNorm
from fusedformer.transformer.modules.rotary import RotaryEmbedding
from fusedformer.transformer.swap.api import SwapReport, swap, unswap
from fusedformer.transformer.swap.rules.huggingface.registered import register

__all__ = [
    "FallbackWarning",
    "LayerNorm",
    "MultiheadAttention",
    "PreparedMask",
    "RMSNorm",
    "RopeTables",
    "RotaryEmbedding",
    "SwapReport",
    "add_norm",
    "attention",
    "attention_with_lse",
    "bench",
    "bias_relu_dropout",
    "check",
    "gated",
    "interpret",
    "layer_norm",
    "linear_cross_entropy",
    "linear_smoothed_kl",
    "prepare_mask",
    "profile",
    "register",
    "rms_norm",
    "rms_norm_rope_qk",
    "rope",
    "rope_qk",
    "scaled_dot_product_attention",
    "swap",
    "swiglu",
    "unswap",
    "varlen_attention",
    "varlen_attention_with_lse",
]

# The tools that measure are imported on first use: running a model needs none of them.
_TOOLS = {
    "bench": "fusedformer.benchmarks.api",
    "check": "fusedformer.benchmarks.check.api",
    "profile": "fusedformer.benchmarks.profile.api",
}

if TYPE_CHECKING:
    from fusedformer.benchmarks.api import bench
    from fusedformer.benchmarks.check.api import check
    from fusedformer.benchmarks.profile.api import profile
else:

    def __getattr__(name: str) -> object:
        if name not in _TOOLS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_TOOLS[name]), name)
