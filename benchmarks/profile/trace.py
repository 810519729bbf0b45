"""Reading a trace of torch.profiler: what ran, for how long, and on behalf of which module."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

STEP = "fusedformer::step"
MODULE = "module::"
ROOT = "(model)"
OUTSIDE = "(outside any module)"

_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_DRIVER_CALLS = ("cuda_runtime", "cuda_driver")
_BACKWARD = "autograd::engine::evaluate_function"
_SYNC = re.compile(r"cu(da)?(Stream|Device|Ctx|Event)Synchronize|cudaMemcpy$")


@dataclass(frozen=True)
class Activity:
    """One kernel, or without a GPU one operator less the operators inside it."""

    name: str
    module: str
    backward: bool
    start: float
    seconds: float


@dataclass
class _Span:
    event: dict[str, Any]
    parent: "_Span | None" = None
    children: "list[_Span]" = field(default_factory=list)

    @property
    def name(self) -> str:
        return str(self.event["name"])

    @property
    def end(self) -> float:
        return float(self.event["ts"] + self.event["dur"])

    def argument(self, name: str) -> Any:
        return self.event.get("args", {}).get(name)

    def outwards(self) -> "Iterator[_Span]":
        span: _Span | None = self
        while span is not None:
            yield span
            span = span.parent


class Trace:
    def __init__(self, path: Path) -> None:
        events = json.loads(path.read_bytes())["traceEvents"]
        events = [event for event in events if event.get("ph") == "X"]
        self._device = [event for event in events if event.get("cat") in _ON_DEVICE]
        on_host = ("cpu_op", "user_annotation", *_DRIVER_CALLS)
        self._spans = _nest(event for event in events if event.get("cat") in on_host)
        self._calls = [span for span in self._spans if span.event["cat"] in _DRIVER_CALLS]
        # Autograd gives a backward node the number of the forward operator that made it. Earlier
        # operators that made no node carry that number too, so the last one counts.
        self._forward = {
            span.argument("Sequence number"): span
            for span in self._spans
            if span.argument("Sequence number") is not None
            and not any(outer.name.startswith(_BACKWARD) for outer in span.outwards())
        }

    def kernels(self) -> list[Activity]:
        launches = {span.argument("correlation"): span for span in self._calls}
        return [
            Activity(
                short_name(event["name"]),
                *self._owner(launches.get(event.get("args", {}).get("correlation"))),
                event["ts"] / 1e6,
                event["dur"] / 1e6,
            )
            for event in self._device
        ]

    def operators(self) -> list[Activity]:
        return [
            Activity(
                span.name,
                *self._owner(span),
                span.event["ts"] / 1e6,
                max(0, span.event["dur"] - sum(inner.event["dur"] for inner in span.children))
                / 1e6,
            )
            for span in self._spans
            if span.event["cat"] == "cpu_op" and not span.name.startswith(_BACKWARD)
        ]

    def host_syncs(self) -> int:
        """How often the host waited for the GPU within the step, on any thread."""
        steps = [span for span in self._spans if span.name == STEP]
        return sum(
            bool(_SYNC.match(call.name))
            and any(step.event["ts"] <= call.event["ts"] < step.end for step in steps)
            for call in self._calls
        )

    def _owner(self, span: _Span | None) -> tuple[str, bool]:
        """The innermost module that `span` works for, and whether it is part of backward."""
        for outer in span.outwards() if span else ():
            if outer.name.startswith(MODULE):
                backward = any(far.name.startswith(_BACKWARD) for far in outer.outwards())
                return outer.name.removeprefix(MODULE), backward
            if outer.name.startswith(_BACKWARD):
                return self._owner(self._forward.get(outer.argument("Sequence number")))[0], True
        return OUTSIDE, False


def busy_seconds(activities: Iterable[Activity]) -> float:
    """How long at least one of them ran: streams can overlap."""
    total, reached = 0.0, float("-inf")
    for activity in sorted(activities, key=lambda activity: activity.start):
        end = activity.start + activity.seconds
        total += max(0.0, end - max(activity.start, reached))
        reached = max(reached, end)
    return total


def short_name(kernel: str) -> str:
    """A C++ kernel's name without its signature, but with the functor that says what it does."""
    kernel = re.sub(r"^(void|std::enable_if<.*?>::type) |\(anonymous namespace\)::", "", kernel)
    if "<" not in kernel.split("(")[0]:
        return kernel if kernel.startswith("Mem") else kernel.split("(")[0]
    name, arguments = kernel.split("<", 1)
    functor = re.search(r"\w*Functor\w*|\w+_kernel_\w+|\w+Ops\b|cutlass_\w+", arguments)
    return name.rsplit("::", 1)[-1] + (f"<{functor[0]}>" if functor else "")


def _nest(events: Iterable[dict[str, Any]]) -> list[_Span]:
    """Spans in order of their start, each linked to the one around it on its thread."""
    open_spans: dict[object, list[_Span]] = defaultdict(list)
    spans = [_Span(event) for event in sorted(events, key=lambda e: (e["ts"], -e["dur"]))]
    for span in spans:
        stack = open_spans[span.event.get("tid")]
        while stack and stack[-1].end <= span.event["ts"]:
            stack.pop()
        if stack:
            span.parent = stack[-1]
            span.parent.children.append(span)
        stack.append(span)
    return spans
