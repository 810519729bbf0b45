"""Norms and RoPE, which memory bounds (N1, N2, R1), and tiny calls, which the host bounds (H1)."""

import dataclasses
import functools
import random
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.cases import attention_workloads, counts
from fusedformer.benchmarks.cases.ops import (
    Implementation,
    Inputs,
    as_function,
    check_whole,
    describe_dropout,
    draw_sets,
    function_and_compiled,
    needs_terms,
    op_workload,
    seeded,
)
from fusedformer.benchmarks.core.device import Device
from fusedformer.benchmarks.core.records import Case, Target
from fusedformer.benchmarks.core.spec import OURS, Check, Family, Options, Workload, dtype_of
from fusedformer.benchmarks.peers import rows as peers
from fusedformer.benchmarks.peers.rows import EPS
from fusedformer.kernels.accuracy import Formula, Terms, compare
from fusedformer.kernels.accuracy.row_terms import norm_terms, rope_terms
from fusedformer.kernels.norm.api import add_norm, layer_norm, rms_norm
from fusedformer.kernels.rope.api import rope_qk
from fusedformer.transformer.modules.norm import LayerNorm, RMSNorm
from fusedformer.transformer.modules.rotary import RotaryEmbedding
from fusedformer.transformer.swap.api import swap

Tensors = tuple[Tensor, Tensor]

DROPOUT = 0.1
_KINDS = {"kind": ("layer", "rms")}


def _draw_norm(case: Case, device: Device, *names: str) -> Inputs:
    """The `[rows, width]` tensors called `names`, and the norm's parameters."""
    rows, width = case.sizes("rows", "width")
    normal = functools.partial(torch.randn, device=device.torch_device, dtype=dtype_of(case))
    inputs = {name: normal(rows, width) for name in names} | {"weight": 1 + normal(width) / 4}
    if case.word("kind") == "layer":
        inputs["bias"] = normal(width)
    return {name: x.requires_grad_() for name, x in inputs.items()}


def _parameter_bytes(inputs: Inputs) -> int:
    return sum(x.nbytes for x in inputs.values() if x.ndim == 1)


def _norm_terms(inputs: Inputs, **options: Any) -> Terms | None:
    if not needs_terms(inputs["x"].dtype, min(inputs["x"].shape)):
        return None
    kind = "layer" if "bias" in inputs else "rms"
    return functools.partial(norm_terms, kind=kind, eps=EPS, **options)


def _fused_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None:
        return rms_norm(x, weight.shape, weight, EPS)
    return layer_norm(x, weight.shape, weight, bias, EPS)


def _norm(case: Case, device: Device, *, large: bool = True) -> Workload:
    kind, (width,) = case.word("kind"), case.sizes("width")
    sets = draw_sets(device, lambda: _draw_norm(case, device, "x"), rotate=large)
    parameters = [name for name in sets[0] if name != "x"]
    ours, theirs = (LayerNorm, nn.LayerNorm) if kind == "layer" else (RMSNorm, nn.RMSNorm)

    def swapped() -> Formula:
        module = theirs(width, EPS, device=device.torch_device)
        swap(module)
        return as_function(module, *parameters)

    implementations = [
        *function_and_compiled(_fused_norm, device),
        Implementation(f"{OURS} module", lambda: as_function(ours(width, EPS), *parameters)),
        Implementation(f"{OURS} swapped", swapped),
        *peers.norms(kind, device.torch_device),
    ]
    work = counts.norm(sets[0]["x"].nbytes, _parameter_bytes(sets[0]))
    check = check_whole(peers.aten_norm, _norm_terms(sets[0]))
    return op_workload(device, sets, work, check, implementations, against_copy=large)


def _check_add_norm(function: Formula, inputs: Inputs) -> Check:
    """By value: with x all ones and no residual, the second output is the dropout's factors."""
    function, x = seeded(function), inputs["x"]
    probes = {"x": torch.ones_like(x), "residual": torch.zeros_like(x)}
    probes = {name: probe.requires_grad_(x.requires_grad) for name, probe in probes.items()}
    kept = function(**inputs | probes)[1] != 0

    def formula(x: Tensor, residual: Tensor, **parameters: Tensor) -> tuple[Tensor, Tensor]:
        h = residual + x * kept / (1 - DROPOUT)
        return peers.aten_norm(h, **parameters), h

    terms = _norm_terms(inputs, dropout_p=DROPOUT, keep=kept)
    check = Check.worst(compare(function, formula, inputs, terms=terms))
    return describe_dropout(int((~kept).sum()), kept.numel(), DROPOUT, check)


def _add_norm(case: Case, device: Device) -> Workload:
    kind = case.word("kind")
    sets = draw_sets(device, lambda: _draw_norm(case, device, "x", "residual"))

    def fused(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensors:
        return add_norm(x, residual, weight, bias, EPS, dropout_p=DROPOUT, kind=kind)

    implementations = [
        *function_and_compiled(fused, device),
        *peers.add_norms(kind, DROPOUT, device.torch_device),
    ]
    work = counts.add_norm(sets[0]["x"].nbytes, _parameter_bytes(sets[0]))
    return op_workload(device, sets, work, _check_add_norm, implementations, against_copy=True)


def _rope(case: Case, device: Device, *, large: bool = True) -> Workload:
    length, head_dim = case.sizes("length", "head_dim")
    module = RotaryEmbedding(head_dim, interleaved=case.word("pairing") == "interleaved")
    tables = module.to(device.torch_device).tables(length)
    sets = draw_sets(
        device, lambda: attention_workloads.draw_heads(case, device, "q", "k"), rotate=large
    )

    def fused(q: Tensor, k: Tensor) -> Tensors:
        return rope_qk(q, k, tables.cos, tables.sin, interleaved=tables.interleaved)

    implementations = [
        *function_and_compiled(fused, device),
        Implementation(f"{OURS} module", lambda: module),
        *peers.ropes(tables),
    ]
    work = counts.rope(sum(x.nbytes for x in sets[0].values()))
    check = check_whole(peers.naive_rope(tables), rope_terms)
    return op_workload(device, sets, work, check, implementations, against_copy=large)


def _tiny_call(case: Case, device: Device) -> Workload:
    op, (rows, width) = case.word("op"), case.sizes("rows", "width")
    if op.endswith("_norm"):
        options = case.options | {"kind": op.removesuffix("_norm")}
        return _norm(Case(case.family, options), device, large=False)
    heads = {"batch": 1, "heads": max(1, width // 64), "length": rows, "head_dim": 64}
    case = Case(case.family, case.options | heads | {"pairing": "half", "mask": "causal"})
    if op == "rope":
        return _rope(case, device, large=False)
    return attention_workloads.plain(case, device, rotate=False)


def _host_time(case: Case, device: Device) -> Workload:
    workload = _tiny_call(case, device)
    # A compiled call's host time is mostly the compiler's guards, whatever it calls.
    candidates = [c for c in workload.candidates if not (c.compiles and c.role == "ours")]
    return dataclasses.replace(workload, candidates=candidates)


def _filling(width: int, megabytes: int = 64, **others: int | str) -> Options:
    """A norm's shape whose 16-bit input is at least that large."""
    return {"rows": -(-megabytes * 2**19 // width), "width": width, **others}


def _odd_norm(draw: random.Random) -> Options:
    return _filling(8 * draw.randrange(25, 750, 2), draw.randint(65, 99), kind="layer")


FAMILIES = [
    Family(
        "N1",
        "norm",
        "LayerNorm and RMSNorm, widths 64 to 16k, 64 MB and up",
        [
            Target(0.95, "copy", "forward"),
            Target(0.85, "copy", "backward"),
            Target(1.0, None, "forward"),
            Target(1.0),
        ],
        _norm,
        defaults=_filling(1024, kind="layer", dtype="bf16"),
        quick=[{}, _filling(4096, kind="rms")],
        standard=[_filling(4096, kind="rms")],
        full=[
            *(
                _filling(2**power, kind=kind)
                for power in range(6, 15, 2)
                for kind in _KINDS["kind"]
            ),
            _filling(4096, 256),
            _filling(1024, dtype="fp32"),
            _filling(1024, dtype="fp16"),
            _filling(1001),
            _filling(512, 1),
        ],
        tiny=[{"rows": 9, "width": 80}, {"rows": 9, "width": 80, "kind": "rms", "dtype": "fp32"}],
        odd=_odd_norm,
        words=_KINDS,
        covers=lambda case: case.sizes("rows")[0] * case.sizes("width")[0] >= 2**25,
    ),
    Family(
        "N2",
        "add-norm",
        "dropout + residual + norm",
        [Target(2.0, "ATen"), Target(1.0)],
        _add_norm,
        defaults=_filling(512, kind="layer", dtype="bf16"),
        quick=[{}],
        standard=[{}],
        full=[
            _filling(4096),
            _filling(4096, kind="rms"),
            _filling(64),
            _filling(512, dtype="fp32"),
        ],
        tiny=[{"rows": 9, "width": 80, "dtype": "fp16"}],
        odd=_odd_norm,
        words=_KINDS,
    ),
    Family(
        "R1",
        "rope",
        "RoPE of q and k, both pairings",
        [Target(0.9, "copy", "forward"), Target(0.9, "copy")],
        _rope,
        defaults={"batch": 8, "heads": 16, "length": 2048, "head_dim": 128}
        | {"pairing": "half", "dtype": "bf16"},
        quick=[{}],
        standard=[{}],
        full=[
            {"pairing": "interleaved"},
            {"head_dim": 64},
            {"head_dim": 64, "pairing": "interleaved"},
            {"batch": 256, "length": 64},
            {"dtype": "fp32"},
        ],
        tiny=[
            {"batch": 2, "heads": 2, "length": 9, "head_dim": 16, "pairing": pairing}
            for pairing in ("half", "interleaved")
        ],
        odd=lambda draw: {
            "heads": draw.choice([12, 20, 28]),
            "length": draw.randrange(1501, 3000, 2),
            "head_dim": draw.choice([64, 80, 96]),
            "pairing": "interleaved",
        },
        words={"pairing": ("half", "interleaved")},
    ),
    Family(
        "H1",
        "host-time",
        "eager wall time of a tiny call",
        [Target(3.0, "Liger", metric="wall"), Target(1 / 1.5, "ATen", metric="wall")],
        _host_time,
        defaults={"op": "layer_norm", "rows": 32, "width": 256, "dtype": "bf16"},
        standard=[{}],
        full=[{"op": op} for op in ("rms_norm", "rope", "attention")],
        tiny=[{"rows": 4, "width": 64, "op": op} for op in ("layer_norm", "rope", "attention")],
        words={"op": ("layer_norm", "rms_norm", "rope", "attention")},
        covers=lambda case: case.word("op").endswith("_norm"),
    ),
]
