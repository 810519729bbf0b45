"""Small modules that are several passes over memory as written, and one when fused."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.activation.gated import gated
from fusedformer.kernels.runtime.fallback import report_route
from fusedformer.kernels.runtime.plans.cache import planned
from fusedformer.kernels.runtime.torch_compat import own_children, own_parameters
from fusedformer.transformer.fused.guard import original_class
from fusedformer.transformer.fused.linears import Linears, call_linear, joined_linear
from fusedformer.transformer.fused.norm import call_in_pytorch, is_left_to_pytorch
from fusedformer.transformer.fused.residual import add_then_norm, can_fuse, dropout_rate
from fusedformer.transformer.modules import recompute
from fusedformer.transformer.swap.formula import FormulaRule
from fusedformer.transformer.swap.plan import Plan
from fusedformer.transformer.swap.reader.bytecode import methods_of, names_in
from fusedformer.transformer.swap.reader.objects import is_linear
from fusedformer.transformer.swap.reader.reading import MAX_RANK, Reader
from fusedformer.transformer.swap.report import LeftAlone

# The quantised dtypes that a cast to the last layer's dtype spares. Empty if there is no cast.
Casts = tuple[torch.dtype, ...]

_CASTS: tuple[Casts, ...] = ((), (torch.int8,), (torch.int8, torch.uint8))
_LINEARS = Linears()
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
}


def _is_dropout(module: nn.Module) -> bool:
    return original_class(module) is nn.Dropout


def _takes(module: nn.Module, inputs: int) -> bool:
    return len(inspect.signature(original_class(module).forward).parameters) == 1 + inputs


def _check_rank(x: Tensor) -> None:
    if x.dim() > MAX_RANK:
        raise ValueError("the module was not read for so many dimensions")


def _dropped(x: Tensor, dropout: nn.Module | None) -> Tensor:
    return x if dropout is None else dropout(x)


def _cast_as_t5(x: Tensor, layer: Any, spared: tuple[torch.dtype, ...]) -> Tensor:
    """T5 keeps its last layer in fp32 when the rest is fp16, and casts in between."""
    weight = layer.weight
    if x.dtype != weight.dtype and all(weight.dtype != each for each in spared):
        return x.to(weight.dtype)
    return x


class TanhGelu(NamedTuple):
    """PyTorch's one kernel, for a GELU that is spelled out in eight."""

    def formula(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    def fused(self, x: Tensor) -> Tensor:
        _check_rank(x)
        report_route("pytorch", "its GELU is one kernel")
        return self.formula(x)


class GeluRule(FormulaRule):
    name, part, label = "gelu", "blocks", "GELU in one kernel"
    compiler_fuses = True

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        cls = original_class(module)
        if "gelu" not in cls.__name__.lower() or own_children(module) or own_parameters(module):
            return None
        spelled_out = any("tanh" in names_in(method) for method in methods_of(cls).values())
        return self.confirm(module, plan) if spelled_out else None

    def read(self, reader: Reader) -> TanhGelu:
        inputs = reader.of_any_rank("x", reader.trace.size("width", 8))
        return reader.find(reader.forward(1), zip(inputs), [TanhGelu()], "the tanh GELU")


class ReluFeedForward(NamedTuple):
    """Two linear layers with a ReLU between them, and dropout `inside` or `after`."""

    first: nn.Module
    second: nn.Module
    inside: nn.Module | None
    after: nn.Module | None
    casts: Casts
    drops_first: bool = False  # The two commute.

    @property
    def label(self) -> str:
        return "bias + ReLU" if self.inside is None else "bias + ReLU + dropout"

    def formula(self, x: Tensor) -> Tensor:
        if self.drops_first:
            return self._finish(F.relu(_dropped(self.first(x), self.inside)))
        return self._finish(_dropped(F.relu(self.first(x)), self.inside))

    def fused(self, x: Tensor) -> Tensor:
        _check_rank(x)
        dropout_p = 0.0 if self.inside is None else dropout_rate(self.inside)
        return self._finish(_LINEARS.rectified(x, self.first, dropout_p))

    def _finish(self, hidden: Tensor) -> Tensor:
        hidden = _cast_as_t5(hidden, self.second, self.casts) if self.casts else hidden
        return _dropped(call_linear(self.second, hidden), self.after)


class GatedFeedForward(NamedTuple):
    """`down(activation(gate) * up)`. Without an `up` layer, `gate` makes both halves."""

    gate: nn.Module
    up: nn.Module | None
    down: Any
    activation: str
    gate_first: bool
    inside: nn.Module | None
    after: nn.Module | None
    casts: Casts
    widens: bool = False

    @property
    def label(self) -> str:
        return f"gated {self.activation}"

    def formula(self, x: Tensor) -> Tensor:
        gate, up = self.gate(x), None if self.up is None else self.up(x)
        return self._finish(self._product(gate, up))

    def fused(self, x: Tensor) -> Tensor:
        _check_rank(x)
        gate_layer, up_layer, _, activation, gate_first, _, _, _, _ = self
        gate = up = None
        if up_layer is not None and gate_layer.out_features == up_layer.out_features:
            gate = joined_linear(x, (gate_layer, up_layer))
        if gate is None:
            gate = call_linear(gate_layer, x)
            up = None if up_layer is None else call_linear(up_layer, x)
        product = _gated(gate, up, activation, gate_first)
        if product is None:
            product = self._product(gate, up)
        elif product.requires_grad and recompute.is_large(product):
            remake = functools.partial(gated, activation=activation, gate_first=gate_first)
            halves = [gate] if up is None else [gate, up]
            recompute.offer([product], lambda *again: [remake(*again)], halves, [])
        return self._finish(product)

    def _product(self, gate: Tensor, up: Tensor | None) -> Tensor:
        if up is None:
            first, second = gate.chunk(2, dim=-1)
            gate, up = (first, second) if self.gate_first else (second, first)
        if self.widens:  # As the kernel does anyway.
            return (_ACTIVATIONS[self.activation](gate.float()) * up.float()).to(gate.dtype)
        return _ACTIVATIONS[self.activation](gate) * up

    def _finish(self, product: Tensor) -> Tensor:
        _, _, down, _, _, inside, after, casts, _ = self
        product = product if inside is None else inside(product)
        out = call_linear(down, _cast_as_t5(product, down, casts) if casts else product)
        return out if after is None else after(out)


@planned
def _gated(gate: Tensor, up: Tensor | None, activation: str, gate_first: bool) -> Tensor | None:
    """None unless the kernel takes these. The plan makes the checks free."""
    are_alike = up is None or (gate.dtype, gate.shape) == (up.dtype, up.shape)
    if not (can_fuse(gate, up) and are_alike):
        return None
    return gated(gate, up, activation, gate_first=gate_first)


class FeedForwardRule(FormulaRule):
    name, part, label = "feed-forward", "blocks", "feed-forward network"
    compiler_fuses = True

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        # Slicing a container builds another of its class, with other children.
        is_container = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        if is_container or own_parameters(module) or plan.is_settled(module, "attention"):
            return None
        net = own_children(module).get("net")  # As in the reference GPT.
        children = list(net if type(net) is nn.Sequential else module.children())
        linears = [child for child in children if is_linear(child)]
        others = [child for child in children if not is_linear(child)]
        if len(linears) not in (2, 3) or any(any(True for _ in m.parameters()) for m in others):
            return None
        if not _takes(module, 1):
            return None
        try:
            return self.confirm(module, plan)
        except LeftAlone:
            if _resembles_target(module, linears, others):
                raise
            return None

    def read(self, reader: Reader) -> Any:
        inputs = reader.of_any_rank("x", reader.trace.size("width", 8))
        what = "a gated or ReLU feed-forward network"
        return reader.find(reader.forward(1), zip(inputs), _feed_forwards(reader), what)


def _resembles_target(module: nn.Module, linears: list[Any], others: list[nn.Module]) -> bool:
    """A plain GELU network has nothing to fuse, and is not worth a line in the report."""
    if len(linears) == 3:
        return any(not _is_dropout(each) for each in others)
    has_relu = "w_1" in own_children(module) or any(type(each) is nn.ReLU for each in others)
    return has_relu and any(map(_is_dropout, others))


def _feed_forwards(reader: Reader) -> Iterator[Any]:
    *widening, last = reader.called_of(is_linear) or [None]
    dropouts = [*reader.called_of(_is_dropout), None]
    places = [(inside, after) for inside in dropouts for after in dropouts]
    casts = _CASTS if reader.tensors else _CASTS[:1]
    for (inside, after), cast, activation in itertools.product(places, casts, _ACTIVATIONS):
        if len(widening) == 2:
            for gate, up in itertools.permutations(widening):
                form = GatedFeedForward(gate, up, last, activation, True, inside, after, cast)
                yield from (form, form._replace(widens=True))
        elif len(widening) == 1:
            for first in (True, False):
                yield GatedFeedForward(
                    widening[0], None, last, activation, first, inside, after, cast
                )
            # Without dropout inside, only the GPT's blocks gain by it.
            if activation == "relu" and (
                inside is not None or "net" in own_children(reader.subject)
            ):
                for drops_first in (False, True):
                    yield ReluFeedForward(widening[0], last, inside, after, cast, drops_first)


class AddNorm(NamedTuple):
    """What ends each sublayer of BERT."""

    linear: nn.Module
    dropout: nn.Module
    norm: nn.Module

    def formula(self, x: Tensor, skip: Tensor) -> Any:
        return self.norm(self.dropout(self.linear(x)) + skip)

    def fused(self, x: Tensor, skip: Tensor) -> Tensor:
        _check_rank(x)
        linear, dropout, norm = self
        dropout_p = dropout_rate(dropout)
        if is_left_to_pytorch(norm, skip):
            update = call_linear(linear, x)
            update = F.dropout(update, dropout_p) if dropout_p else update
            return call_in_pytorch(norm, update + skip)
        return add_then_norm(norm, skip, *_LINEARS.without_bias(x, linear), dropout_p)[0]


class AddNormRule(FormulaRule):
    name, part, label = "add norm", "blocks", "bias + dropout + residual + norm"
    any_tensor = compiler_fuses = True

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        children = list(module.children())
        tests = (is_linear, _is_dropout, lambda child: plan.rule_for(child, "norm"))
        if len(children) != 3 or not all(any(map(test, children)) for test in tests):
            return None
        return self.confirm(module, plan) if _takes(module, 2) else None

    def read(self, reader: Reader) -> AddNorm:
        linear = next(child for child in reader.subject.children() if is_linear(child))
        reader.opaque += [child for child in reader.subject.children() if not _is_dropout(child)]
        inputs = reader.of_any_rank("x", reader.trace.size("width", 8))
        cases = zip(inputs, reader.of_any_rank("skip", linear.out_features), strict=True)
        return reader.find(reader.forward(2), cases, _add_norms(reader), "norm(dropout(y) + x)")


def _add_norms(reader: Reader) -> Iterator[AddNorm]:
    called: list[Any] = reader.called
    for dropout in reader.called_of(_is_dropout):
        yield AddNorm(called[0], dropout, called[-1])
