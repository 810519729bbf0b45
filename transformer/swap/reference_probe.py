"""Confirming that a class computes what one of the two reference models' classes does.

The probe runs the module's code and the reference's on the same weights and the same seed, so it
also sees where dropout is. Children that have been confirmed already are replaced by stand-ins,
which keeps the probe of a block as cheap as its wiring.
"""

import inspect
import math
import random
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusedformer.transformer.fused.form import Confirmed, FusedForm, Settings
from fusedformer.transformer.modules.norm import LayerNorm, RMSNorm
from fusedformer.transformer.swap.mechanism import Part, original_class
from fusedformer.transformer.swap.plan import Change, LeftAlone, Plan
from fusedformer.transformer.swap.probe import attributes, compare, fingerprint, probe_copy

Cases = Mapping[str, Sequence[Any]]
# For a class under test: the reference's class, and attributes that it needs beyond the module's.
References = Mapping[type[nn.Module], tuple[type[nn.Module], Mapping[str, Any]]]

# The flags of the module and of its Dropouts. Fused code reads only the latter.
_MODES = {
    "": (False, False),
    " in training mode": (True, True),
    " with only its Dropout modules in training mode": (False, True),
}


def has_children(module: nn.Module, *names: str) -> bool:
    """Whether `module` has at least these submodules."""
    return all(module._modules.get(name) is not None for name in names)


def require_members(module: nn.Module, *names: str, optional: Collection[str] = ()) -> None:
    """Leave `module` alone unless its submodules, parameters and buffers are the ones named."""
    members = {**module._modules, **module._parameters, **module._buffers}
    present = {name for name, member in members.items() if member is not None}
    if unknown := present.difference(names, optional):
        raise LeftAlone(f"it has members that the reference model lacks: {sorted(unknown)}")
    if missing := set(names) - present:
        raise LeftAlone(f"it lacks members that the reference model has: {sorted(missing)}")
    if original_class(module).__call__ is not nn.Module.__call__:
        raise LeftAlone("its class overrides `__call__`")
    if "dropout" in names and type(module.dropout) is not nn.Dropout:
        raise LeftAlone(f"its dropout is a {type(module.dropout).__name__}, not nn.Dropout")


def require_swapped(
    plan: Plan, children: Iterable[nn.Module], part: Part, form: type[FusedForm] | None = None
) -> None:
    """Leave a block alone unless each of `children` is, or is to be, swapped (into `form`)."""
    for child in children:
        if type(child) in (LayerNorm, RMSNorm) or (form is not None and isinstance(child, form)):
            continue
        change = plan.change_for(child, part)
        if change is None or (form is not None and change.mixin is not form):
            raise LeftAlone(f"the {type(child).__name__} in it is not swapped")


def width(layer: nn.Module, side: str = "in_features") -> int:
    """How many features a Linear, or an adapter around one, takes or gives."""
    features = getattr(layer, side, None)
    if not isinstance(features, int) or features < 1:
        raise LeftAlone(f"it has a {type(layer).__name__} where the reference has an nn.Linear")
    return features


def settings_of(module: nn.Module) -> Settings:
    """The plain values that the module's code may branch on."""
    return tuple(
        (name, value)
        for name, value in attributes(module).items()
        if isinstance(value, bool | int | float | str) and not name.startswith("_")
    )


def confirmed(module: nn.Module) -> Confirmed:
    """What a call-time check needs in order to know `module` again."""
    return Confirmed(original_class(module), settings_of(module))


def change_into(
    form: type[FusedForm],
    label: str,
    module: nn.Module,
    arguments: int,
    *,
    covers: Iterable[nn.Module] = (),
    edit: Callable[[], None] | None = None,
    **settings: Any,
) -> Change:
    """Put `form` on `module`, whose `forward` was probed with so many `arguments`."""
    cls = original_class(module)
    for name in ("is_intact", "takes", "fused", "as_written", "warns", "argument_names"):
        if hasattr(cls, name) or name in vars(module) or name in module._modules:
            raise LeftAlone(f"it has an attribute `{name}`, a name that the fused form needs")
    parameters = list(inspect.signature(cls.forward).parameters.values())[1 : arguments + 1]
    if len(parameters) < arguments or any(
        each.kind is not each.POSITIONAL_OR_KEYWORD
        or not (each.default is None or each.default is each.empty)
        for each in parameters
    ):
        raise LeftAlone("the arguments of its `forward` differ from the reference model's")
    settings["argument_names"] = tuple(each.name for each in parameters)
    # The head count is read on each call, as pruning and tensor parallelism change it.
    settings["probed_settings"] = tuple(each for each in settings_of(module) if each[0] != "h")
    return Change(label, form, settings, tuple(covers), edit)


class _Clock:
    calls = 0


class _StandIn(nn.Module):
    """A function of every element of every argument, of which child it is, and of when it ran."""

    def __init__(self, index: int, out_features: int | None, clock: _Clock) -> None:
        super().__init__()
        self._index, self._out_features, self._clock = index, out_features, clock

    def forward(self, x: Tensor, *others: Tensor | None, **named: Tensor | None) -> Tensor:
        # The reference's attention takes these by position or by name; any other name is foreign.
        others += tuple(named.pop(name) for name in ("key", "value", "mask") if name in named)
        if named:
            raise TypeError(f"unexpected arguments {sorted(named)}")
        self._clock.calls += 1
        phase = torch.tensor(math.e * self._index + self._clock.calls, dtype=torch.float32)
        for place, other in enumerate((x, *others)):
            if other is not None:
                weights = (torch.arange(other.numel()) * (1.7 + place) + place).sin()
                phase = phase + (other.flatten() * weights).sum() * other.numel() ** -0.5
        return 2 * (x + phase).sin()[..., : self._out_features]


def _remake(module: nn.Module, replace: Callable[[nn.Module], nn.Module | None]) -> nn.Module:
    """A shallow, unswapped copy of `module`, with `replace(each)` where that is not None."""
    if (replacement := replace(module)) is not None:
        return replacement
    twin = object.__new__(original_class(module))
    vars(twin).update(vars(module))
    vars(twin)["_modules"] = {
        name: None if child is None else _remake(child, replace)
        for name, child in module._modules.items()
    }
    return twin


def confirm(
    module: nn.Module,
    plan: Plan,
    references: References,
    cases: Callable[[], Cases],
    *,
    stand_ins: Sequence[nn.Module] = (),
    linears: Sequence[nn.Module] = (),
    stand_in_features: int | None = None,
) -> None:
    """Leave `module` alone unless it equals the reference on `cases`, in every mode.

    Args:
        module: The module as it is in the user's model.
        plan: Holds the finding for modules that are alike.
        references: What the classes of `module` and of its children are claimed to be.
        cases: Builds the arguments, by description. Only the first case runs in every mode.
        stand_ins: Children that are confirmed apart.
        linears: Children that the fused form calls, whatever adapters make of them.
        stand_in_features: The width of the stand-ins' outputs, if not that of their inputs.
    """
    clock = _Clock()

    def simplified(child: nn.Module) -> nn.Module | None:
        if child in stand_ins:
            return _StandIn(stand_ins.index(child), stand_in_features, clock)
        if child in linears:
            has_bias = getattr(child, "bias", None) is not None
            return nn.Linear(width(child), width(child, "out_features"), has_bias, device="meta")
        return None

    def probe() -> None:
        written = probe_copy(skeleton, ignore=("attn",))
        for each in written.modules():
            if (tril := each._buffers.get("tril")) is not None:  # Its rule has checked the values.
                each._buffers["tril"] = torch.ones_like(tril).tril()
        reference = _remake(written, lambda child: child if type(child) is nn.Dropout else None)
        for each in reference.modules():
            if type(each) in references:
                each.__class__, defaults = references[type(each)]
                for name, value in defaults.items():
                    if value is not None or not hasattr(each, name):
                        vars(each)[name] = value
        _compare_in_every_mode(written, reference, cases(), clock)

    skeleton = _remake(module, simplified)
    claims = tuple((cls, *defaults.items()) for cls, (_, defaults) in references.items())
    tables = tuple(b.shape for b in skeleton.buffers())
    key = fingerprint(skeleton, ignore=("attn", "tril", "_cache", "_clock"))
    plan.once((key, claims, tables), probe)


def _compare_in_every_mode(
    written: nn.Module, reference: nn.Module, cases: Cases, clock: _Clock
) -> None:
    def seeded(module: nn.Module) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            torch.default_generator.manual_seed(2)
            random.seed(2)
            np.random.seed(2)
            clock.calls = 0
            out = module(*arguments)
            # What is drawn next shows a draw that had no effect this time, as in LayerDrop.
            return out, int(torch.randint(2**31, ())), random.random(), np.random.random()

        return call

    dropouts = [each for each in written.modules() if isinstance(each, nn.Dropout)]
    for index, dropout in enumerate(dropouts):
        dropout.p = 0.5 / (1.3 + index)
    numpy_state = np.random.get_state()
    try:
        for mode, (training, dropping) in _MODES.items():
            written.train(training)
            reference.train(training)
            for dropout in dropouts:
                dropout.train(dropping)
            chosen = list(cases.items())[: 1 if mode else None]
            compare(seeded(written), seeded(reference), {n + mode: case for n, case in chosen})
    finally:
        np.random.set_state(numpy_state)
