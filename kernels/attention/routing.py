"""Whether a drop-in's attention runs on our kernels or on PyTorch's.

PyTorch has tuned kernels for long, unmasked 16-bit attention, so it gets those calls until
`fusedformer tune` has measured otherwise. The table has the last word in both directions.
"""

import inspect
import operator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.attention import torch_sdpa
from fusedformer.kernels.attention.api import attention
from fusedformer.kernels.attention.dispatch import solve
from fusedformer.kernels.attention.heuristics import LONG, SHORT, length_class
from fusedformer.kernels.attention.normalize import padded_problem
from fusedformer.kernels.attention.plain_inputs import with_plain_inputs
from fusedformer.kernels.attention.problem import Problem
from fusedformer.kernels.runtime.backend import architecture, offline, uses_kernels
from fusedformer.kernels.runtime.context import setting
from fusedformer.kernels.runtime.plans.cache import planned
from fusedformer.kernels.runtime.routes import report_route
from fusedformer.kernels.runtime.torch_compat import constant_when_compiled, in_sdpa_kernel_block
from fusedformer.kernels.tiles import PYTORCH, Tiles, Tunable

Backend = Literal["auto", "triton"]

TRITON = Tiles(1, 1, 1, 1)  # The entry for our kernels, whose own entries hold their tiles.
_DEFAULT_OPTIONS = inspect.unwrap(attention).__kwdefaults__


class RouteVariant(NamedTuple):
    """What decides whose kernel is faster. Its `str` is a key of stored tables."""

    precision: str  # "half", "tf32" or "fp32"
    head_dim: int
    queries: int  # Length classes.
    keys: int
    options: str  # "full", "causal", "mask" or "bias", and then perhaps "dropout".

    def __str__(self) -> str:
        return f"{self.precision} d{self.head_dim} q{self.queries} k{self.keys} {self.options}"


def _default_route(architecture: int, variant: RouteVariant) -> Tiles:
    # With little shared memory, flash has no backward pass for the widest heads.
    widest = 256 if architecture in (80, 90, 100) else 128
    tuned_in_pytorch = (
        variant.precision == "half"
        and variant.head_dim <= widest
        and min(variant.queries, variant.keys) > SHORT
        and variant.options.startswith(("full", "causal"))
    )
    return PYTORCH if tuned_in_pytorch else TRITON


ROUTE = Tunable("attention_route", _default_route, lambda *_: [TRITON, PYTORCH])


def check_backend(backend: str) -> None:
    if backend not in ("auto", "triton"):
        raise ValueError(f"backend must be 'auto' or 'triton', got {backend!r}.")


@planned
def routed_attention(
    q: Tensor, k: Tensor, v: Tensor, *, backend: Backend = "auto", **options: Any
) -> Tensor:
    """`attention(q, k, v, **options)`, on PyTorch's kernel where that is the faster one."""
    check_backend(backend)
    problem = padded_problem(q, k, v, **{**_DEFAULT_OPTIONS, **options})
    reason = why_pytorch(problem, backend) if uses_kernels(q) else None
    if reason is None:
        return solve(problem)[0]
    report_route("pytorch", reason)
    return torch_sdpa.attend(with_plain_inputs(problem))


def why_pytorch(p: Problem, backend: Backend) -> str | None:
    """Why PyTorch's kernel is to run `p`; None if ours is."""
    if backend == "triton" or offline.cpu:
        return None
    if setting(in_sdpa_kernel_block) and torch_sdpa.accepts(with_plain_inputs(p)):
        return "an sdpa_kernel block chooses the attention backend"
    if not torch_sdpa.accepts(p) or not _suits_fused_backends(p):
        return None
    options = "causal" if torch_sdpa.is_causal(p) else "full"
    if torch_sdpa.needs_mask(p):
        options = "mask" if p.bias is None else "bias"
    if p.dropout_p:
        options += " dropout"
    queries, keys = (_length_class(length) for length in p.longest)
    return _look_up(p.q.device, p.q.dtype, operator.index(p.q.shape[3]), queries, keys, options)


def _suits_fused_backends(p: Problem) -> bool:
    """False where PyTorch would need a mask built for it, or might take its quadratic path."""
    q_len, k_len = p.longest
    return (
        not torch_sdpa.builds_square_mask(p)
        and p.kv_lengths is None
        and p.q.shape[3] == p.v.shape[3]
        and p.q.stride(3) == p.k.stride(3) == p.v.stride(3) == 1
        and (q_len == k_len or not p.banded)
        and (p.q.shape[1] == p.k.shape[1] or not torch_sdpa.needs_mask(p))
    )


def _length_class(length: int) -> int:
    """A length that is symbolic under `torch.compile` counts as long, and so needs one graph."""
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import has_static_value

        if not has_static_value(length):
            return LONG
    return length_class(length)


@constant_when_compiled
def _look_up(
    device: torch.device, dtype: torch.dtype, head_dim: int, queries: int, keys: int, options: str
) -> str | None:
    precision = "half"
    if dtype == torch.float32:
        precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "fp32"
    variant = RouteVariant(precision, head_dim, queries, keys, options)
    if ROUTE.tiles(architecture(device), variant).family != "pytorch":
        return None
    return f"PyTorch's kernel is taken to be the faster one for attention of the kind `{variant}`"
