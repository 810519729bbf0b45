"""Other people's norms, RoPE, activations and losses."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedformer.benchmarks.core.spec import LIGER, NAIVE, Candidate, RefusedError
from fusedformer.benchmarks.peers.compiler import compiled_peer
from fusedformer.benchmarks.peers.optional import liger
from fusedformer.kernels.accuracy import Formula
from fusedformer.kernels.reference.norm import norm
from fusedformer.kernels.reference.rope import rope
from fusedformer.kernels.rope.tables import RopeTables

ATEN = "ATen"
EPS = 1e-5
# With no GEMM to search over, this costs seconds, and it finds better reductions.
_TUNED = "max-autotune-no-cudagraphs"


def eager_and_compiled(formula: Formula, device: torch.device) -> list[Candidate]:
    return [Candidate(ATEN, lambda: formula), compiled_peer(formula, device, mode=_TUNED)]


def aten_norm(kind: str) -> Formula:
    if kind == "layer":
        return lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias, EPS)
    if kind == "rms":
        return lambda x, weight: functional.rms_norm(x, weight.shape, weight, EPS)
    return functools.partial(norm, eps=EPS, kind=kind)


def _naive_norm(kind: str) -> Formula:
    """As model code spells it out, with the statistics in fp32."""

    def call(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        wide = x.float()
        if kind == "layer":
            wide = wide - wide.mean(-1, keepdim=True)
        out = weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype)
        return out if bias is None else out + bias

    return aten_norm(kind) if kind == "unbiased_std" else call


def _liger_norm(kind: str, device: torch.device) -> Formula:
    if kind == "unbiased_std":
        raise RefusedError("Has no such norm.")
    function = liger(f"liger_{kind}_norm", device)
    if kind == "rms":
        return lambda x, weight: function(x, weight, EPS, in_place=False)
    return lambda x, weight, bias: function(x, weight, bias, EPS)


def norms(kind: str, device: torch.device) -> list[Candidate]:
    return [
        *eager_and_compiled(aten_norm(kind), device),
        Candidate(LIGER, lambda: _liger_norm(kind, device)),
        Candidate(NAIVE, lambda: _naive_norm(kind)),
    ]


def add_norms(kind: str, dropout_p: float, device: torch.device) -> list[Candidate]:
    def around(normalize: Formula) -> Formula:
        def add_norm(
            x: Tensor, residual: Tensor, x_bias: Tensor | None = None, **parameters: Tensor
        ) -> Any:
            h = residual + functional.dropout(x if x_bias is None else x + x_bias, dropout_p)
            out: Any = normalize(h, **parameters)
            return out.to(x.dtype), h

        return add_norm

    def with_liger() -> Formula:
        if kind != "rms":
            return around(_liger_norm(kind, device))
        function = liger("liger_fused_add_rms_norm", device)
        return lambda x, residual, weight: function(
            functional.dropout(x, dropout_p), residual, weight, EPS, in_place=False
        )

    return [
        *eager_and_compiled(around(aten_norm(kind)), device),
        Candidate(LIGER, with_liger, note="With ATen's dropout."),
        Candidate(NAIVE, lambda: around(_naive_norm(kind))),
    ]


def naive_rope(tables: RopeTables, q_offset: int = 0) -> Formula:
    cos, sin, interleaved = tables
    q_cos, q_sin = cos[q_offset:], sin[q_offset:]

    def rotate(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        q = rope(q, q_cos, q_sin, interleaved=interleaved)
        return q, rope(k, cos, sin, interleaved=interleaved)

    return rotate


def norm_then_rope(tables: RopeTables) -> Formula:
    normalize, rotate = aten_norm("rms"), naive_rope(tables)
    return lambda q, k, q_weight, k_weight: rotate(normalize(q, q_weight), normalize(k, k_weight))


def ropes(tables: RopeTables) -> list[Candidate]:
    device = tables.cos.device

    def with_liger() -> Formula:
        function = liger("liger_rope", device)
        if tables.interleaved:
            raise RefusedError("Has no interleaved pairing.")
        cos, sin = (table.repeat(1, 2)[None] for table in (tables.cos, tables.sin))
        return lambda q, k: function(q, k, cos, sin)

    return [
        Candidate(LIGER, with_liger, overwrites=True, note="Overwrites its inputs."),
        compiled_peer(naive_rope(tables), device, mode=_TUNED),
        Candidate(NAIVE, lambda: naive_rope(tables)),
    ]


def liger_swiglu(device: torch.device) -> Candidate:
    def make() -> Formula:
        function = liger("liger_swiglu", device)
        return lambda gate, up: function(gate, up)

    return Candidate(LIGER, make, overwrites=True, note="Overwrites its inputs.")


def liger_cross_entropy(device: torch.device) -> Candidate:
    def make() -> Formula:
        function = liger("liger_fused_linear_cross_entropy", device)
        return lambda hidden, weight, target: function(hidden, weight, target)

    return Candidate(LIGER, make, graphed=False)  # It reads values back to the host.
