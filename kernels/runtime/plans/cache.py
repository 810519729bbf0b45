"""`planned`: find the plan that fits a call, or run the call and perhaps record one."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from fusedformer.kernels.runtime.backend import expects_kernels
from fusedformer.kernels.runtime.context import process, thread, without_plans
from fusedformer.kernels.runtime.plans.recorder import Recorder
from fusedformer.kernels.runtime.plans.script import Plan
from fusedformer.kernels.runtime.plans.signature import current_settings, signature_of
from fusedformer.kernels.runtime.torch_compat import is_intercepted

P = ParamSpec("P")
R = TypeVar("R")

MOST_PLANS = 64
_MOST_SETTINGS = 16
_MOST_KINDS = 256
# Recording costs as much as dozens of calls. If a function's calls keep missing, few are studied.
_MISSES_STUDIED = 256
_THEN_ONE_IN = 127


@dataclass
class _History:
    """What the calls of one kind have been like."""

    sizes: dict[str, int]
    varying: set[str] = field(default_factory=set)
    may_vary: bool = True
    inlines_all: bool = True  # See `Recorder.inlines`.
    obstacle: str | None = None  # Why such calls cannot be replayed.

    def add(self, sizes: dict[str, int]) -> None:
        if self.may_vary:
            self.varying = self.varying | {n for n in sizes if sizes[n] != self.sizes.get(n)}


class PlanCache:
    """The plans of one function, by the settings that they hold for, the latest used first.

    Threads share it without a lock. A race can lose a plan or an order, and nothing more.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.parameters = inspect.signature(function)
        self.clear()

    def clear(self) -> None:
        self.plans: dict[Hashable, tuple[Plan, ...]] = {}
        self._histories: dict[Hashable, _History] = {}
        self._misses = 0

    def add(self, plan: Plan, settings: Hashable) -> None:
        if settings not in self.plans and len(self.plans) >= _MOST_SETTINGS:
            self.plans = {}
        self.plans[settings] = (plan, *self.plans.get(settings, ())[: MOST_PLANS - 1])

    def miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a call that no plan fits. From the second of its kind on, record it."""
        history = self._study(args, kwargs) if _may_record(args) else None
        if history is None or history.obstacle is not None:
            return self.function(*args, **kwargs)
        recorder = Recorder(history.varying, history.inlines_all)
        generator = _generator(args[0].device)
        random_state = generator.get_state()
        try:
            result = recorder.run(self.function, self.bind(args, kwargs))
        except Exception:
            if recorder.in_step:  # Steps see no `Size`. Checkpointing stops a pass this way.
                raise
            if not recorder.script.repeatable:
                generator.set_state(random_state)
        else:
            if recorder.script.obstacle is None:
                self.add(recorder.script.compile(self.function), current_settings())
            elif history.inlines_all:
                history.inlines_all = False
            else:
                history.obstacle = recorder.script.obstacle
            return result
        # Either the arguments are wrong, which this says in plain numbers, or a `Size` was refused.
        result = self.function(*args, **kwargs)
        history.varying, history.may_vary = set(), False
        return result

    def _study(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _History | None:
        """Take note of a call. Return the history of its kind if it is to be recorded."""
        self._misses += 1
        if self._misses > _MISSES_STUDIED and self._misses % _THEN_ONE_IN:
            return None
        try:
            signature = signature_of(self.bind(args, kwargs))
        except TypeError:  # Calling the function will say what is wrong.
            return None
        if signature is None:
            return None
        history = self._histories.get(signature.kind)
        if history is not None:
            history.add(signature.sizes)
            return history
        if len(self._histories) >= _MOST_KINDS:
            self._histories = {}
        self._histories[signature.kind] = _History(signature.sizes)
        return None

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        bound = self.parameters.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound


def _may_record(args: tuple[Any, ...]) -> bool:
    first = args[0] if args else None
    if not isinstance(first, Tensor) or not expects_kernels(first):
        return False
    if is_intercepted() or is_compiling():
        return False
    return not (first.is_cuda and torch.cuda.is_current_stream_capturing())


def _generator(device: torch.device) -> torch.Generator:
    on_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator


caches: list[PlanCache] = []
_observers: list[Callable[[str, dict[str, Any]], None]] = []


def planned(function: Callable[P, R]) -> Callable[P, R]:
    """Replay `function` from launch plans, wherever its first argument runs the kernels.

    Whatever `function` decides must follow from its arguments' metadata and from
    `signature.current_settings`, and it must bear being started again. A call that reads a tensor's
    values, or uses a tensor that it neither got nor made, is never planned.
    """
    cache = PlanCache(function)
    caches.append(cache)

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        if process.watchers:  # A recording is one of them.
            for observe in _observers:
                observe(function.__name__, cache.bind(args, kwargs).arguments)
            if thread.recorder is not None and not thread.recorder.inlines():
                return thread.recorder.call(call, args, kwargs)
            return function(*args, **kwargs)
        settings = current_settings()
        plans = cache.plans.get(settings, ())
        for plan in plans:
            result = plan(*args, **kwargs)
            if result is not NotImplemented:
                if plan is not plans[0]:
                    index = plans.index(plan)
                    cache.plans[settings] = (plan, *plans[:index], *plans[index + 1 :])
                return result
        return cache.miss(args, kwargs)

    # `torch.compile` limits the recompilations of each code object, so ops must not share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Callable[P, R], functools.wraps(function)(call))


@contextlib.contextmanager
def observe_calls(observer: Callable[[str, dict[str, Any]], None]) -> Iterator[None]:
    """Call `observer(name, arguments)` before each call of a planned function, nested ones too."""
    _observers.append(observer)
    try:
        with without_plans():
            yield
    finally:
        _observers.remove(observer)


def forget_plans() -> None:
    """Start afresh, after a change that no guard sees, such as a patched heuristic."""
    for cache in caches:
        cache.clear()
