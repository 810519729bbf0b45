"""Rules, and what they decide about one model before any of it is changed."""

import functools
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, ClassVar, Literal, TypeVar, cast

from torch import nn

from fusedformer.kernels.attention.routing import Backend
from fusedformer.transformer.fused.guard import Guard
from fusedformer.transformer.swap.report import LeftAlone

Part = Literal["attention", "norm", "rope", "blocks", "loss"]
T = TypeVar("T")


class Rule:
    """One way of changing a module. Most are a `formula.FormulaRule`, or override `substitute`.

    Rules run in the order of `rules.RULES`, each over the whole model, children before parents. For
    each part of each module the first rule that applies wins, and failing that the first reason.

    Attributes:
        name: What pickles call the rule.
        part: The switch of `swap` that turns it on. None if it follows other rules' changes.
        mixin: A class to put in front of the module's. Its `__init__` never runs.
        reaches_delegates: Whether `substitute` also applies to a processor that `forward` calls.
    """

    by_name: ClassVar[dict[str, "Rule"]] = {}
    name: str
    part: Part | None
    mixin: type[nn.Module] | None = None
    reaches_delegates = False

    def __init__(self) -> None:
        Rule.by_name[self.name] = self

    def examine(self, module: nn.Module, plan: "Plan") -> str | None:
        """What the report calls the changed module; None if it is no business of this rule.

        Raises:
            LeftAlone: If it resembles the rule's target, but is not shown to be that.
        """
        raise NotImplementedError

    def covers(self, module: nn.Module) -> Iterable[nn.Module]:
        """The descendants whose work the changed module takes over."""
        return ()

    def substitute(
        self, function: FunctionType, name: str, value: Any, guard: Guard, backend: Backend
    ) -> Any:
        """What the module's own `function` is to find under the global `name`, for `value`."""
        return value

    def rewrite(self, cls: type, function: FunctionType) -> tuple[CodeType, dict[str, Any]] | None:
        """Other code for a `function` that modules of `cls` run, and the globals that it adds."""
        return None

    def members(self, forward: Callable[..., Any], backend: Backend) -> dict[str, Any]:
        """What to add to the module's class, whose `forward` runs the original code."""
        return {}

    def notes(self, plan: "Plan") -> Iterable[str]:
        """Lines for the report about the whole model. Rules that are switched off are asked too."""
        return ()

    def prepare(self, module: nn.Module) -> None:
        """Get a module ready that has just been changed or unpickled."""


class Plan:
    """What the rules have decided so far.

    Attributes:
        labels: For each module that is or will be swapped, its rules and what each calls it.
        reasons: Why a part of a module is left.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.labels: dict[nn.Module, dict[Rule, str]] = {}
        self.reasons: dict[tuple[nn.Module, Part | None], str] = {}
        self.covered: set[tuple[nn.Module, Part | None]] = set()
        self._findings: dict[object, object] = {}

    def examine(self, rule: Rule, module: nn.Module) -> None:
        """Record what `rule` says about `module`."""
        key = (module, rule.part)
        if self.rule_for(module, rule.part) or key in self.covered:
            return
        try:
            label = rule.examine(module, self)
        except LeftAlone as reason:
            self.reasons.setdefault(key, str(reason))
        except Exception as error:  # Rules look at objects that anyone may have written.
            self.reasons.setdefault(key, f"it could not be examined: {error!r}")
        else:
            if label is not None:
                self.labels.setdefault(module, {})[rule] = label
                self.reasons.pop(key, None)
                self._cover(rule.covers(module), rule.part)

    def _cover(self, modules: Iterable[nn.Module], part: Part | None) -> None:
        for module in modules:
            self.covered.add((module, part))
            self.reasons.pop((module, part), None)

    def rule_for(self, module: nn.Module, part: Part | None) -> Rule | None:
        """The rule that takes this part of `module`."""
        return next((rule for rule in self.labels.get(module, ()) if rule.part == part), None)

    def is_settled(self, module: nn.Module, part: Part) -> bool:
        """Whether a rule has taken, covered or refused this part of `module`."""
        key = (module, part)
        return key in self.reasons or key in self.covered or bool(self.rule_for(module, part))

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
        """`find()`, or the `LeftAlone` that it raises, worked out once in this plan."""
        if key not in self._findings:
            try:
                self._findings[key] = find()
            except LeftAlone as reason:
                self._findings[key] = LeftAlone(str(reason))
        finding = self._findings[key]
        if isinstance(finding, LeftAlone):
            raise LeftAlone(str(finding))
        return cast(T, finding)
