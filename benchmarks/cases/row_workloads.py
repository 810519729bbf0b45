"""The inputs of the norm, RoPE, activation and loss cases, and our ways to run them."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.cases import counts
from fusedformer.benchmarks.cases.attention_workloads import draw_heads
from fusedformer.benchmarks.cases.ops import (
    COPY_CEILINGS,
    Checker,
    Inputs,
    OpWorkload,
    as_function,
    check_whole,
    check_with_dropout,
    function_and_compiled,
    needs_terms,
    trained,
)
from fusedformer.benchmarks.cases.whole_model import swapped
from fusedformer.benchmarks.core.records import Case
from fusedformer.benchmarks.core.spec import NAIVE, Accuracy, Candidate, dtype_of, ours
from fusedformer.benchmarks.peers import rows as peers
from fusedformer.benchmarks.peers.compiler import compiled_peer
from fusedformer.benchmarks.peers.rows import ATEN, EPS
from fusedformer.kernels.accuracy import Formula, Terms, row_terms
from fusedformer.kernels.activation.bias_relu import bias_relu_dropout
from fusedformer.kernels.activation.gated import swiglu
from fusedformer.kernels.loss.api import linear_cross_entropy, linear_smoothed_kl
from fusedformer.kernels.norm.api import add_norm, layer_norm, rms_norm
from fusedformer.kernels.reference import activation as reference_activation
from fusedformer.kernels.reference import loss as reference_loss
from fusedformer.kernels.reference import norm as reference_norm
from fusedformer.kernels.rope.api import rope_qk
from fusedformer.kernels.rope.normed import rms_norm_rope_qk
from fusedformer.transformer.modules.norm import LayerNorm, RMSNorm
from fusedformer.transformer.modules.rotary import RotaryEmbedding

DROPOUT = 0.1

_ATEN_MODULE = "ATen module"
_NORM_MODULES = {"layer": (LayerNorm, nn.LayerNorm), "rms": (RMSNorm, nn.RMSNorm)}
_FUSED_NORMS: dict[str, Formula] = {
    "layer": lambda x, weight, bias: layer_norm(x, weight.shape, weight, bias, EPS),
    "rms": lambda x, weight: rms_norm(x, weight.shape, weight, EPS),
    "unbiased_std": lambda x, weight, bias: layer_norm(
        x, weight.shape, weight, bias, EPS, unbiased_std=True
    ),
}
NORM_KINDS = tuple(_FUSED_NORMS)


def norm(case: Case, device: torch.device) -> OpWorkload:
    kind, x = case.word("kind"), _draw_rows(case, device)
    parameters = _norm_parameters(kind, x)
    candidates = function_and_compiled(_FUSED_NORMS[kind], device, replaces=ATEN)
    if kind in _NORM_MODULES:
        fused, stock = (
            functools.partial(module, x.shape[1], EPS, device=device)
            for module in _NORM_MODULES[kind]
        )
        candidates += [
            ours("module", lambda: as_function(fused()), replaces=_ATEN_MODULE),
            ours(
                "swapped",
                lambda: as_function(swapped(stock(), strict=False)),
                replaces=_ATEN_MODULE,
            ),
            Candidate(_ATEN_MODULE, lambda: as_function(stock())),
        ]
    terms = _terms(x, row_terms.norm_terms, kind=kind, eps=EPS)
    return OpWorkload(
        counts.norm(x.nbytes, _bytes(parameters)),
        [*candidates, *peers.norms(kind, device), *COPY_CEILINGS],
        inputs=trained({"x": x, **parameters}),
        checker=check_whole(peers.aten_norm(kind), terms),
        adapter=lambda function: lambda x, **parameters: function(x, **parameters, eps=EPS),
    )


def dropout_add_norm(case: Case, device: torch.device) -> OpWorkload:
    kind, x = case.word("kind"), _draw_rows(case, device)
    # Under autocast a sublayer's 16-bit output and its bias join an fp32 residual.
    autocast = case.word("residual") == "fp32"
    residual = torch.randn_like(x, dtype=torch.float32 if autocast else x.dtype)
    parameters = _norm_parameters(kind, residual)
    if autocast:
        parameters["x_bias"] = torch.randn_like(residual[0])
    options: dict[str, Any] = {"eps": EPS, "dropout_p": DROPOUT, "kind": kind}

    def adapter(function: Formula, **more: Any) -> Formula:
        def call(x: Tensor, residual: Tensor, **parameters: Tensor) -> Any:
            return function(x, residual, **parameters, **options, **more, out_dtype=x.dtype)

        return call

    def given_keep(keep: Tensor) -> Checker:
        terms = _terms(x, row_terms.norm_terms, keep=keep, **options)
        return check_whole(adapter(reference_norm.add_norm, keep=keep), terms)

    candidates = [
        *function_and_compiled(adapter(add_norm), device, replaces=ATEN),
        *peers.add_norms(kind, DROPOUT, device),
    ]
    return OpWorkload(
        counts.add_norm(x.nbytes, residual.nbytes, _bytes(parameters)),
        [*candidates, *COPY_CEILINGS],
        inputs=trained({"x": x, "residual": residual, **parameters}),
        checker=check_with_dropout(DROPOUT, given_keep),
        adapter=adapter,
    )


def rope(case: Case, device: torch.device) -> OpWorkload:
    heads, length = case.sizes("heads", "length")
    module = _rotary(case)
    tables = module.to(device).tables(length)
    inputs = {
        "q": draw_heads(case, device, heads, length),
        "k": draw_heads(case, device, case.size("kv_heads", heads), length),
    }
    options = {"interleaved": True} if tables.interleaved else {}

    def adapter(function: Formula) -> Formula:
        return lambda q, k: function(q, k, tables.cos, tables.sin, **options)

    candidates = [
        *function_and_compiled(adapter(rope_qk), device, replaces=NAIVE),
        ours("module", lambda: module, replaces=NAIVE),
        *peers.ropes(tables),
    ]
    return OpWorkload(
        counts.rope(_bytes(inputs)),
        [*candidates, *COPY_CEILINGS],
        inputs=inputs,
        checker=check_whole(peers.naive_rope(tables), row_terms.rope_terms),
        adapter=adapter,
    )


def norm_rope(case: Case, device: torch.device) -> OpWorkload:
    heads = rope(case, device).inputs
    tables = _rotary(case).tables(case.size("length"), device)
    weights = {f"{name}_weight": 1 + torch.randn_like(x[0, 0, 0]) / 4 for name, x in heads.items()}
    formula = peers.norm_then_rope(tables)
    options = {"eps": EPS, "interleaved": tables.interleaved}

    def adapter(function: Formula) -> Formula:
        return lambda q, k, q_weight, k_weight: function(
            q, k, q_weight, k_weight, tables.cos, tables.sin, **options
        )

    candidates = [
        *function_and_compiled(adapter(rms_norm_rope_qk), device, replaces=ATEN),
        *peers.eager_and_compiled(formula, device),
    ]
    return OpWorkload(
        counts.norm(_bytes(heads), _bytes(weights)),
        [*candidates, *COPY_CEILINGS],
        inputs=heads | trained(weights),
        checker=check_whole(formula),
        adapter=adapter,
    )


def gate(case: Case, device: torch.device) -> OpWorkload:
    inputs = {name: _draw_rows(case, device) for name in ("gate", "up")}
    candidates = [
        *function_and_compiled(swiglu, device, replaces=ATEN),
        *peers.eager_and_compiled(reference_activation.swiglu, device),
        peers.liger_swiglu(device),
    ]
    return OpWorkload(
        counts.gate(inputs["gate"].nbytes),
        [*candidates, *COPY_CEILINGS],
        inputs=trained(inputs),
        checker=check_whole(reference_activation.swiglu),
        adapter=lambda function: lambda gate, up: function(gate, up),
    )


def bias_relu(case: Case, device: torch.device) -> OpWorkload:
    x = _draw_rows(case, device)
    bias = torch.randn_like(x[0], dtype=torch.float32)  # As under autocast.
    formula = reference_activation.bias_relu_dropout

    def adapter(function: Formula, **more: Any) -> Formula:
        return lambda x, bias: function(x, bias, dropout_p=DROPOUT, **more)

    def given_keep(keep: Tensor) -> Checker:
        terms = _terms(x, row_terms.activation_terms, dropout_p=DROPOUT, keep=keep)
        return check_whole(adapter(formula, keep=keep), terms)

    candidates = [
        *function_and_compiled(adapter(bias_relu_dropout), device, replaces=ATEN),
        *peers.eager_and_compiled(adapter(formula), device),
    ]
    return OpWorkload(
        counts.bias_relu(x.nbytes, bias.nbytes),
        [*candidates, *COPY_CEILINGS],
        inputs=trained({"x": x, "bias": bias}),
        checker=check_with_dropout(DROPOUT, given_keep),
        adapter=adapter,
    )


def loss(case: Case, device: torch.device) -> OpWorkload:
    hidden, vocabulary = _draw_rows(case, device), case.size("vocabulary")
    rows, width = hidden.shape
    inputs = {
        "hidden": hidden,
        "weight": hidden.new_empty(vocabulary, width).normal_() / width**0.5,
    }
    fused: Formula = linear_cross_entropy
    formula: Formula = reference_loss.linear_cross_entropy
    options: dict[str, Any] = {}
    liger = [peers.liger_cross_entropy(device)]
    if case.word("kind") == "smoothed_kl":
        fused, formula, liger = linear_smoothed_kl, reference_loss.linear_smoothed_kl, []
        options = {"padding_idx": 0, "smoothing": 0.1, "reduction": "mean"}
        inputs["bias"] = hidden.new_empty(vocabulary).normal_()

    def adapter(function: Formula) -> Formula:
        return lambda hidden, weight, target, **x: function(hidden, weight, target, **x, **options)

    def checker(function: Formula, inputs: Inputs) -> Accuracy:
        terms = _terms(hidden, row_terms.loss_terms, ignored=options.get("padding_idx", -100))
        return check_whole(_rounded(adapter(formula)), terms)(_rounded(function), inputs)

    candidates = [
        *function_and_compiled(adapter(fused), device, replaces=ATEN),
        Candidate(ATEN, lambda: adapter(formula)),
        compiled_peer(adapter(formula), device),
        *liger,
    ]
    work = counts.loss(rows * vocabulary * width, _bytes(inputs))
    inputs = trained(inputs) | {"target": torch.randint(vocabulary, (rows,), device=device)}
    return OpWorkload(work, candidates, inputs=inputs, checker=checker, adapter=adapter)


def _rounded(function: Any) -> Formula:
    """A loss is returned in fp32, but is only as exact as its logits."""
    return lambda hidden, **others: function(hidden=hidden, **others).to(hidden.dtype)


def _rotary(case: Case) -> RotaryEmbedding:
    return RotaryEmbedding(case.size("head_dim"), interleaved=case.word("pairing") == "interleaved")


def _draw_rows(case: Case, device: torch.device) -> Tensor:
    return torch.randn(case.sizes("rows", "width"), device=device, dtype=dtype_of(case))


def _norm_parameters(kind: str, rows: Tensor) -> Inputs:
    weight = {"weight": 1 + torch.randn_like(rows[0]) / 4}
    return weight if kind == "rms" else weight | {"bias": torch.randn_like(rows[0])}


def _bytes(tensors: Inputs) -> int:
    return sum(x.nbytes for x in tensors.values())


def _terms(rows: Tensor, terms: Any, **options: Any) -> Terms | None:
    return functools.partial(terms, **options) if needs_terms(rows.dtype, min(rows.shape)) else None
