"""Other people's norms and RoPE."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedformer.benchmarks.cases.ops import Implementation, compiled_peer
from fusedformer.benchmarks.core.spec import NAIVE, RefusedError
from fusedformer.kernels.accuracy import Formula
from fusedformer.kernels.reference.rope import rope
from fusedformer.kernels.rope.tables import RopeTables

EPS = 1e-5
# With no GEMM to search over, this costs seconds, and it finds better reductions.
_TUNED = "max-autotune-no-cudagraphs"


def require_gpu(device: torch.device) -> None:
    if device.type == "cpu":
        raise RefusedError("Needs a GPU.")


def liger(name: str, device: torch.device) -> Callable[..., Any]:
    """A function of `liger_kernel.transformers.functional`."""
    function: Callable[..., Any] = getattr(
        importlib.import_module("liger_kernel.transformers.functional"), name
    )
    require_gpu(device)
    return function


def aten_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """LayerNorm if there is a bias, else RMSNorm."""
    if bias is None:
        return functional.rms_norm(x, weight.shape, weight, EPS)
    return functional.layer_norm(x, weight.shape, weight, bias, EPS)


def naive_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As model code spells it out, with the statistics in fp32."""
    wide = x.float()
    if bias is not None:
        wide = wide - wide.mean(-1, keepdim=True)
    out = weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype)
    return out if bias is None else out + bias


def _liger_norm(kind: str, device: torch.device) -> Formula:
    function = liger(f"liger_{kind}_norm", device)
    if kind == "rms":
        return lambda x, weight: function(x, weight, EPS, in_place=False)
    return lambda x, weight, bias: function(x, weight, bias, EPS)


def norms(kind: str, device: torch.device) -> list[Implementation]:
    return [
        Implementation("ATen", lambda: aten_norm),
        Implementation("Liger", lambda: _liger_norm(kind, device)),
        compiled_peer(aten_norm, device, mode=_TUNED),
        Implementation(NAIVE, lambda: naive_norm),
    ]


def add_norms(kind: str, dropout_p: float, device: torch.device) -> list[Implementation]:
    def around(norm: Formula) -> Formula:
        def add_norm(x: Tensor, residual: Tensor, **parameters: Tensor) -> Any:
            h = residual + functional.dropout(x, dropout_p)
            return norm(h, **parameters), h

        return add_norm

    def with_liger() -> Formula:
        if kind != "rms":
            return around(_liger_norm(kind, device))
        function = liger("liger_fused_add_rms_norm", device)
        return lambda x, residual, weight: function(
            functional.dropout(x, dropout_p), residual, weight, EPS, in_place=False
        )

    return [
        Implementation("ATen", lambda: around(aten_norm)),
        Implementation("Liger", with_liger, note="With ATen's dropout."),
        compiled_peer(around(aten_norm), device, mode=_TUNED),
        Implementation(NAIVE, lambda: around(naive_norm)),
    ]


def naive_rope(tables: RopeTables) -> Formula:
    cos, sin, interleaved = tables

    def rotate(q: Tensor, k: Tensor) -> list[Tensor]:
        return [rope(x, cos, sin, interleaved=interleaved) for x in (q, k)]

    return rotate


def ropes(tables: RopeTables) -> list[Implementation]:
    device = tables.cos.device

    def with_liger() -> Formula:
        function = liger("liger_rope", device)
        if tables.interleaved:
            raise RefusedError("Has no interleaved pairing.")
        cos, sin = (table.repeat(1, 2)[None] for table in (tables.cos, tables.sin))
        return lambda q, k: function(q, k, cos, sin)

    return [
        Implementation("Liger", with_liger, overwrites=True, note="Overwrites its inputs."),
        compiled_peer(naive_rope(tables), device, mode=_TUNED),
        Implementation(NAIVE, lambda: naive_rope(tables)),
    ]
