"""Rules for small modules that are several passes over memory as written, and one when fused.

They are common in Transformers (GPT-2's GELU, BERT's output layers, T5's and Llama's
feed-forward), but any module that passes the probe is taken.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.activation.gated import swiglu
from fusedformer.kernels.runtime.backend import autocast_dtype, uses_kernels
from fusedformer.transformer.modules.projection import has_hooks
from fusedformer.transformer.swap.code import methods_of, names_in
from fusedformer.transformer.swap.mechanism import original_class
from fusedformer.transformer.swap.plan import Change, Plan
from fusedformer.transformer.swap.probe import compare, fingerprint, probe_copy, randn
from fusedformer.transformer.swap.sublayers import add_then_norm, can_fuse, linear_relu_dropout


class TanhGelu(nn.Module):
    """PyTorch's one kernel, for a GELU that is spelled out in eight."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and uses_kernels(args[0]):
            return F.gelu(args[0], approximate="tanh")
        return super().forward(*args, **kwargs)


class _OfParts(nn.Module):
    """A fused form of the children named in `_parts`, for calls by position."""

    _parts: tuple[str, ...]
    _inputs: int

    @staticmethod
    def written(*parts_and_inputs: Any) -> Tensor:
        """What the module has to compute, given its parts and then its inputs."""
        raise NotImplementedError

    @staticmethod
    def fused(*parts_and_inputs: Any) -> Tensor | None:
        """The same with the kernels, or None to run the original."""
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == self._inputs and not kwargs and can_fuse(*args):
            out = self.fused(*[self._modules[name] for name in self._parts], *args)
            if out is not None:
                return out
        return super().forward(*args, **kwargs)


class ProjectAddNorm(_OfParts):
    """`norm(dropout(linear(x)) + residual)`."""

    _inputs = 2

    @staticmethod
    def written(*parts_and_inputs: Any) -> Tensor:
        linear, dropout, norm, x, residual = parts_and_inputs
        out: Tensor = norm(dropout(linear(x)) + residual)
        return out

    @staticmethod
    def fused(*parts_and_inputs: Any) -> Tensor | None:
        linear, dropout, norm, x, residual = parts_and_inputs
        return add_then_norm(x, residual, dropout, norm, linear)[0]


class ReluFeedForward(_OfParts):
    """`second(dropout(relu(first(x))))`."""

    _inputs = 1

    @staticmethod
    def written(*parts_and_inputs: Any) -> Tensor:
        first, second, dropout, _, x = parts_and_inputs
        out: Tensor = second(dropout(F.relu(first(x))))
        return out

    @staticmethod
    def fused(*parts_and_inputs: Any) -> Tensor | None:
        first, second, dropout, relu, x = parts_and_inputs
        # T5 keeps its second layer in fp32 when the rest is fp16, and casts in between.
        one_dtype = autocast_dtype(x) is not None or second.weight.dtype == x.dtype
        if type(relu) is not nn.ReLU or has_hooks(relu) or not one_dtype:
            return None
        out: Tensor = second(linear_relu_dropout(x, first, dropout))
        return out


def _is_silu(module: nn.Module) -> bool:
    """PyTorch's, or the one in Transformers."""
    return type(module).__name__ in ("SiLU", "SiLUActivation")


class GatedFeedForward(_OfParts):
    """`down(silu(gate(x)) * up(x))`."""

    _inputs = 1

    @staticmethod
    def written(*parts_and_inputs: Any) -> Tensor:
        gate, up, down, _, x = parts_and_inputs
        out: Tensor = down(F.silu(gate(x)) * up(x))
        return out

    @staticmethod
    def fused(*parts_and_inputs: Any) -> Tensor | None:
        gate, up, down, silu, x = parts_and_inputs
        if not _is_silu(silu) or has_hooks(silu):
            return None
        halves = gate(x), up(x)
        out: Tensor = down(swiglu(*halves) if can_fuse(*halves) else silu(halves[0]) * halves[1])
        return out


def examine_gelu(module: nn.Module, plan: Plan) -> Change | None:
    """A stateless module that calls `tanh`, and turns out to be GELU."""
    cls = original_class(module)
    if "gelu" not in cls.__name__.lower() or module._modules or module._parameters:
        return None
    if not any("tanh" in names_in(method) for method in methods_of(cls).values()):
        return None

    def confirm() -> None:
        twin = probe_copy(module)
        cases = {"ordinary values": (randn(2, 3, 64),), "large values": (100 * randn(3, 64),)}
        for training in (False, True):
            gelu = functools.partial(F.gelu, approximate="tanh")
            compare(twin.train(training), gelu, cases, tolerance=5e-6)

    plan.once(("gelu", fingerprint(module)), confirm)
    return Change("GELU in one kernel", TanhGelu)


def examine_small_block(module: nn.Module, plan: Plan) -> Change | None:
    """A module with just the children of one of the forms above."""
    if not 3 <= len(module._modules) <= 4 or module._parameters or module._buffers:
        return None
    if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        return None  # Slicing one builds another of its class, with other children.
    if any(part == "attention" for part, _ in plan.changes_of(module)):
        return None

    def named(test: Callable[[nn.Module], object]) -> list[str]:
        return [name for name, child in module.named_children() if test(child)]

    # An adapter that wraps a Linear keeps its sizes.
    linears = named(lambda child: hasattr(child, "in_features") and hasattr(child, "weight"))
    dropouts = named(lambda child: type(child) is nn.Dropout)
    norms = named(lambda child: plan.change_for(child, "norm"))
    relus, silus = named(lambda child: type(child) is nn.ReLU), named(_is_silu)
    counts = (len(module._modules), len(linears), len(dropouts), len(norms), len(relus))
    mixin: type[_OfParts]
    if counts == (3, 1, 1, 1, 0):
        mixin, label = ProjectAddNorm, "bias + dropout + residual + norm"
    elif counts == (4, 2, 1, 0, 1):
        mixin, label = ReluFeedForward, "bias + ReLU + dropout"
    elif counts == (4, 3, 0, 0, 0) and silus:
        mixin, label = GatedFeedForward, "SiLU + gate"
    else:
        return None
    if len(inspect.signature(original_class(module).forward).parameters) != 1 + mixin._inputs:
        return None
    parts = (*linears, *dropouts, *norms, *relus, *silus)
    plan.once(("small block", fingerprint(module)), lambda: _confirm(module, mixin, parts))
    return Change(label, mixin, {"_parts": parts})


def _confirm(module: nn.Module, mixin: type[_OfParts], parts: tuple[str, ...]) -> None:
    twin = probe_copy(module)
    children: list[Any] = [twin._modules[name] for name in parts]
    widths = (children[0].in_features, children[0].out_features)[: mixin._inputs]
    cases = {
        description: [scale * randn(*leading, width) for width in widths]
        for description, scale, leading in (
            ("a batch of sequences", 1.0, (2, 3)),
            ("large values", 1e5, (3,)),
            ("an input of rank 4", 1.0, (2, 1, 2)),
        )
    }
    for child in children:
        if isinstance(child, nn.Dropout):
            child.p = 0.5  # Both sides draw the same mask, which shows where it is applied.
    for training in (False, True):
        twin.train(training)
        compare(twin, functools.partial(mixin.written, *children), cases)
