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


CONFIGURATIONS: dict[str, Callable[[], object]] = {
    "hopper bf16 64": partial(_train, torch.bfloat16, 64),
    "hopper bf16 128": partial(_train, torch.bfloat16, 128),
    "hopper fp16 64 causal": partial(_train, torch.float16, 64, causal=True),
    "hopper bf16 128 causal grouped": partial(_train, torch.bfloat16, 128, 4, causal=True),
    "hopper bf16 64 mask dropout": partial(_train, torch.bfloat16, 64, masked=True, dropout_p=0.1),
    "hopper bf16 128 mask dropout": partial(
        _train, torch.bfloat16, 128, masked=True, dropout_p=0.1
    ),
}
