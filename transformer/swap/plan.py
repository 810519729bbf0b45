"""The rule interface: rules look at modules and propose changes, which are applied afterwards.

A rule is a function `examine(module, plan)` that never modifies the module. It

- returns None when the module is none of its business;
- raises `LeftAlone(reason)` when the module resembles its target but cannot be confirmed;
- returns a `Change` otherwise.

Rules run in the order of `rules.RULES`, each over the whole model, children before parents. For
each part of each module the first `Change` wins, and failing that the first reason is reported.
A module may have been swapped before, so ask `mechanism.original_class` for its class.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar, cast

from torch import nn

from fusedformer.transformer.swap.mechanism import Layer, Part, add_layer, layers_of

T = TypeVar("T")


class LeftAlone(Exception):  # noqa: N818 - an outcome, not an error
    """A rule's reason for leaving a module as it is, worded for the report."""


@dataclass(frozen=True)
class Change:
    """What a module is to become.

    Attributes:
        label: What the report calls it.
        mixin: An importable `nn.Module` subclass to put in front of the module's class. Its
            `__init__` never runs, and `super().forward` is the original code. None if the module
            keeps its class.
        settings: Hashable, picklable values that the mixin reads as attributes of `self`.
        covers: Descendants whose work this change takes over. For the same part, they are
            neither changed nor reported.
        edit: Anything else to do when the plan is applied. It must not fail, must be safe to
            repeat, and leaves its reverse with `on_unswap`.
    """

    label: str
    mixin: type[nn.Module] | None = None
    settings: Mapping[str, Hashable] = field(default_factory=dict)
    covers: tuple[nn.Module, ...] = ()
    edit: Callable[[], None] | None = None

    def apply(self, module: nn.Module, part: Part) -> None:
        """Change `module`, unless this part of it has been swapped already."""
        if self.mixin is not None and all(layer.part != part for layer in layers_of(module)):
            add_layer(module, Layer(part, self.label, self.mixin, tuple(self.settings.items())))
        if self.edit is not None:
            self.edit()


class Rule(NamedTuple):
    """`examine`, and the switch of `swap` that turns it on."""

    part: Part
    examine: Callable[[nn.Module, "Plan"], Change | None]


class Plan:
    """What the rules have decided so far about one model."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.changes: dict[tuple[nn.Module, Part], Change] = {}
        self.reasons: dict[tuple[nn.Module, Part], str] = {}
        self.covered: set[tuple[nn.Module, Part]] = set()
        self._findings: dict[object, object] = {}

    def change_for(self, module: nn.Module, part: Part) -> Change | None:
        """What this part of `module` will be after the swap, be it from this call or an earlier."""
        for layer in layers_of(module):
            if layer.part == part:
                return Change(layer.label, layer.mixin, dict(layer.settings))
        return self.changes.get((module, part))

    def changes_of(self, module: nn.Module) -> Iterator[tuple[Part, Change]]:
        """Every part of `module` that has a change."""
        parts: tuple[Part, ...] = ("attention", "rope", "norm", "blocks")
        for part in parts:
            if (change := self.change_for(module, part)) is not None:
                yield part, change

    def ancestors(self, module: nn.Module) -> Iterator[nn.Module]:
        """The modules above `module` in the model, nearest first."""
        while module in self._parents:
            module = self._parents[module]
            yield module

    @functools.cached_property
    def _parents(self) -> dict[nn.Module, nn.Module]:
        by_name = dict(self.model.named_modules())
        return {
            module: by_name[name.rpartition(".")[0]] for name, module in by_name.items() if name
        }

    def once(self, key: object, find: Callable[[], T]) -> T:
        """`find()`, run once for each `key` (see `probe.fingerprint`), `LeftAlone` included.

        Findings last for one `swap` call: pasted classes read globals, which may change later.
        """
        if key not in self._findings:
            try:
                self._findings[key] = find()
            except LeftAlone as reason:
                self._findings[key] = LeftAlone(str(reason))
        finding = self._findings[key]
        if isinstance(finding, LeftAlone):
            raise LeftAlone(str(finding))
        return cast(T, finding)


_UNDO = "_swap_undo"


def on_unswap(module: nn.Module, undo: Callable[[nn.Module], None]) -> None:
    """Have `unswap` call `undo(module)`, which is copied and pickled with the module."""
    vars(module).setdefault(_UNDO, []).append(undo)


def pending_undos(module: nn.Module) -> list[Callable[[nn.Module], None]]:
    """What `on_unswap` has left on `module`."""
    return list(vars(module).get(_UNDO, []))


def undo_edits(module: nn.Module) -> None:
    """Run, and forget, what `on_unswap` left on `module`."""
    for undo in reversed(vars(module).pop(_UNDO, [])):
        undo(module)
