"""Fused Triton kernels for attention, RoPE and norms, and `swap` to put them into a model."""

import importlib
from pathlib import Path
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "kernels.backend": ["interpret"],
    "kernels.attention.api": ["attention", "attention_with_lse", "varlen_attention"],
    "kernels.attention.sdpa": ["scaled_dot_product_attention"],
    "kernels.rope.api": ["rope", "rope_qk"],
    "kernels.rope.tables": ["RopeTables"],
    "kernels.norm.api": ["layer_norm", "rms_norm", "add_norm"],
    "kernels.loss.api": ["linear_cross_entropy", "linear_smoothed_kl"],
    "transformer.modules.norm": ["LayerNorm", "RMSNorm"],
    "transformer.modules.rotary": ["RotaryEmbedding"],
    "transformer.modules.multihead": ["MultiheadAttention"],
    "transformer.swap.api": ["swap", "unswap", "SwapReport"],
}

if not Path(__file__).with_name("kernels").is_dir():
    __path__.append(str(Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"fusedformer.{module}"), name)
            return globals()[name]
    raise AttributeError(name)
