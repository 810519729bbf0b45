"""The main configurations of the Hopper attention kernels, on meta tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fusedformer.kernels import tiles
from fusedformer.kernels.attention.api import attention

_BATCH, _HEADS, _LENGTH = 4, 16, 4096


def _train(
    dtype: torch.dtype, dim: int, kv_heads: int = _HEADS, masked: bool = False, **options: Any
) -> None:
    q, k, v = (
        torch.empty(_BATCH, _LENGTH, heads, dim, dtype=dtype, device="meta", requires_grad=True)
        for heads in (_HEADS, kv_heads, kv_heads)
    )
    if masked:
        options["mask"] = torch.empty(_BATCH, 1, _LENGTH, _LENGTH, dtype=torch.bool, device="meta")
    with tiles.forced(family="hopper"):
        out = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)
        out.backward(torch.empty_like(out))


_BY_HEAD_DIM: dict[str, Callable[[int], None]] = {
    "full fp16": partial(_train, torch.float16),
    "causal bf16": partial(_train, torch.bfloat16, causal=True),
    "causal grouped bf16": partial(_train, torch.bfloat16, kv_heads=4, causal=True),
    "mask bf16": partial(_train, torch.bfloat16, masked=True),
    "mask dropout bf16": partial(_train, torch.bfloat16, masked=True, dropout_p=0.1),
}
CONFIGURATIONS: dict[str, Callable[[], object]] = {
    f"hopper {label} d{dim}": partial(run, dim)
    for label, run in _BY_HEAD_DIM.items()
    for dim in (64, 128)
}
