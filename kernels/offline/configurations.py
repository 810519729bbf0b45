"""The main configurations of every kernel, which `inspect` and the tests compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.attention.api import attention, varlen_attention
from fusedformer.kernels.offline import row_configurations
from fusedformer.kernels.rope.tables import RopeTables

Configurations = dict[str, Callable[[], object]]


def _meta(*shape: int, dtype: torch.dtype = torch.bfloat16, trained: bool = False) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=trained)


def _train(length: int, dim: int, dtype: torch.dtype = torch.bfloat16, **options: Any) -> None:
    q, k, v = (_meta(4, 16, length, dim, dtype=dtype, trained=True) for _ in range(3))
    out = attention(q, k, v, **options)
    out.backward(torch.empty_like(out))


def _with_mask(dim: int) -> None:
    _train(2048, dim, mask=_meta(4, 1, 2048, 2048, dtype=torch.bool), dropout_p=0.1)


def _with_bias(dim: int) -> None:
    _train(1024, dim, bias=_meta(1, 16, 1024, 1024, trained=True))


def _with_rope(dim: int) -> None:
    cos, sin = (_meta(1024, dim // 2, dtype=torch.float32) for _ in range(2))
    _train(1024, dim, causal=True, rope=RopeTables(cos, sin))


def _decode(dim: int) -> None:
    cache = _meta(4, 8, 16384, dim)
    attention(_meta(4, 32, 1, dim), cache, cache, kv_lengths=_meta(4, dtype=torch.int32))


def _packed() -> None:
    q, k, v = (_meta(25000, 8, 64, trained=True) for _ in range(3))
    ends = _meta(1601, dtype=torch.int32)
    out = varlen_attention(q, k, v, ends, ends, 46, 46, causal=True, dropout_p=0.1)
    out.backward(torch.empty_like(out))


_BY_HEAD_DIM: dict[str, Callable[[int], None]] = {
    "causal bf16": partial(_train, 4096, causal=True),
    "full fp16": partial(_train, 4096, dtype=torch.float16),
    "causal fp32": partial(_train, 4096, dtype=torch.float32, causal=True),
    "mask dropout bf16": _with_mask,
    "bias bf16": _with_bias,
    "rope bf16": _with_rope,
    "decode bf16": _decode,
}
ATTENTION: Configurations = {
    **{
        f"attention {label} d{dim}": partial(run, dim)
        for label, run in _BY_HEAD_DIM.items()
        for dim in (64, 128)
    },
    "attention length 32 bf16 d16": partial(_train, 32, 16, causal=True),
    "attention length 128 bf16 d64": partial(_train, 128, 64, causal=True),
    "attention packed bf16 d64": _packed,
}


def main_configurations(architecture: int) -> Configurations:
    """By label, functions that run an op on meta tensors. Call them inside a dry run."""
    configurations = ATTENTION | row_configurations.CONFIGURATIONS
    if architecture == 90:
        from fusedformer.kernels.offline import hopper_configurations

        configurations |= hopper_configurations.CONFIGURATIONS
    return configurations
