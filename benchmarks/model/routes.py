"""Where the calls of each swapped module went: to our kernels, or to PyTorch and why."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor, nn

from fusedformer.benchmarks.model.calls import running
from fusedformer.benchmarks.model.sides import Sides
from fusedformer.benchmarks.report.document import Cell, Table, Tone
from fusedformer.kernels.runtime.fallback import Route, observe_routes
from fusedformer.kernels.runtime.launch import Launch, observe_launches
from fusedformer.kernels.runtime.torch_compat import intercept_operators, tree_leaves
from fusedformer.transformer.swap.api import SwapReport
from fusedformer.transformer.swap.report import grouped, name_pattern

Outcome = Literal["kernel", "pytorch", "fallback", "unreached"]

_LABELS: dict[Outcome, tuple[str, Tone]] = {
    "kernel": ("our kernel", "good"),
    "pytorch": ("PyTorch chosen", ""),
    "fallback": ("fell back", "bad"),
    "unreached": ("nothing reached", "faint"),
}


@dataclass
class ModuleRoute:
    """What one swapped module did in the forward pass of a step."""

    called: bool = False
    kernels: set[str] = field(default_factory=set)
    routes: set[Route] = field(default_factory=set)
    """The calls that PyTorch ran."""
    elsewhere: str = ""
    """Where the kernels ran, if not in the module itself."""

    @property
    def outcome(self) -> Outcome:
        """Of several, the one that the user most needs to know."""
        if any(route.kind == "fallback" for route in self.routes):
            return "fallback"
        if self.routes:
            return "pytorch"
        return "kernel" if self.kernels else "unreached"

    @property
    def detail(self) -> str:
        """The reasons, and the kernels' names."""
        if self.outcome == "unreached":
            return "it ran only PyTorch's ops" if self.called else "the step never called it"
        if self.elsewhere:
            return self.elsewhere
        reasons = sorted(route.reason for route in self.routes)
        return "; ".join(filter(None, [*reasons, ", ".join(sorted(self.kernels))]))


class Routing:
    """Credits each launch, and each call handed to PyTorch, to a swapped module."""

    def __init__(self, model: nn.Module, sides: Sides) -> None:
        self.attention_reached = False
        self._model, self._report, self._parts = model, sides.report, sides.parts
        swapped = {name: model.get_submodule(name) for name in sides.report.swapped}
        self._names = {id(module): name for name, module in swapped.items()}
        self._weights = {
            weight.untyped_storage().data_ptr(): name
            for name, module in swapped.items()
            for weight in module.parameters(recurse=False)
            if type(weight) is nn.Parameter
        }
        self._operands: set[int] = set()  # The weights that PyTorch's operators read, by id.
        self._own: dict[str, ModuleRoute] = defaultdict(ModuleRoute)
        self._with_children: dict[str, ModuleRoute] = defaultdict(ModuleRoute)

    @contextlib.contextmanager
    def observe(self) -> Iterator[None]:
        with (
            observe_launches(self._on_launch),
            observe_routes(self._on_route),
            intercept_operators(self._on_operator),
        ):
            yield

    def by_module(self) -> dict[str, ModuleRoute]:
        return {name: self._own.get(name) or self._borrowed(name) for name in self._report.swapped}

    def _borrowed(self, name: str) -> ModuleRoute:
        """The route of a module that neither launched a kernel nor handed a call to PyTorch."""
        route, module = self._with_children[name], self._model.get_submodule(name)
        if "loss" in self._parts[name]:  # Its layers' kernels say nothing of the loss.
            return ModuleRoute(route.called)
        if route.kernels:
            return ModuleRoute(True, route.kernels, elsewhere="in its submodules")
        if route.called and not route.routes and self._parts[name] == {"blocks"}:
            reason = f"{self._report.swapped[name]}, on PyTorch's ops"
            return ModuleRoute(True, routes={Route("pytorch", reason)})
        around = [it for it in self._own if not it or name.startswith(f"{it}.")]
        weights = set(map(id, module.parameters()))
        if around and not route.called and (weights & self._operands or not weights):
            host = max(around, key=len)
            place = f"fused into {name_pattern(host) or 'the model'}"
            return replace(self._own[host], called=False, elsewhere=place)
        return route

    def _on_operator(self, operator: Callable[..., object], arguments: dict[str, object]) -> object:
        self._operands |= {id(x) for x in tree_leaves(arguments) if isinstance(x, nn.Parameter)}
        for name in running(self._names):
            self._with_children[name].called = True
        return operator(**arguments)

    def _on_launch(self, launch: Launch) -> None:
        self.attention_reached |= is_attention(launch)
        callers = running(self._names)
        if callers:
            for route in self._credited(callers, self._absorbed(launch)):
                route.kernels.add(launch.name)

    def _on_route(self, taken: Route) -> None:
        callers = running(self._names)
        if callers:
            self.attention_reached |= callers[0] in self._report.attention
            for route in self._credited(callers, []):
                route.routes.add(taken)

    def _absorbed(self, launch: Launch) -> list[str]:
        """A norm that is fused into its block is never called, but the kernel reads its weight."""
        addresses = [x.untyped_storage().data_ptr() for x in tensors_of(launch)]
        return [self._weights[address] for address in addresses if address in self._weights]

    def _credited(self, callers: list[str], absorbed: list[str]) -> list[ModuleRoute]:
        own = [self._own[name] for name in (callers[0], *absorbed)]
        for route in own:
            route.called = True
        return own + [self._with_children[name] for name in callers]


def tensors_of(launch: Launch) -> list[Tensor]:
    return [x for x in tree_leaves(launch.args) if isinstance(x, Tensor)]


def is_attention(launch: Launch) -> bool:
    return ".attention." in launch.kernel.fn.__module__


def routes_summary(routes: Mapping[str, ModuleRoute]) -> str:
    counts = Counter(route.outcome for route in routes.values())
    return (
        f"Swapped modules: {counts['kernel']} ran our kernels, {counts['pytorch']} chose "
        f"PyTorch's, {counts['fallback']} fell back, {counts['unreached']} reached nothing."
    )


def reasons_tables(routes: Mapping[str, ModuleRoute], report: SwapReport) -> list[Table]:
    """What the swapped modules ran, and what was left alone, as far as there is any."""
    ran = Table("What the swapped modules ran", ["module", ">count", "route", "detail"])
    outcomes = {name: (route.outcome, route.detail) for name, route in routes.items()}
    for label, count, (outcome, detail) in grouped(outcomes):
        ran.rows.append([label, str(count), Cell(*_LABELS[outcome]), detail])
    left = Table("What swap left alone", ["module", ">count", "reason"])
    left.rows += [[label, str(count), reason] for label, count, reason in grouped(report.skipped)]
    return [table for table in (ran, left) if table.rows]
