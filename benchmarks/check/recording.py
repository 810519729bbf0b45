"""What one run of a step computed: its outputs and gradients, and what passed between modules."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.core.device import Call
from fusedformer.benchmarks.model.calls import ModuleCall, OnReturn, watch_calls
from fusedformer.benchmarks.model.passes import Backward, gradients_set_aside, named_tensors

# Larger tensors are sampled. Each run's results are kept, and would fill the host's memory.
_MOST_OF_A_RESULT, _MOST_BETWEEN_MODULES = 2**20, 2**18


class Key(NamedTuple):
    """Names one tensor in every run. If it is wrong, and no earlier one, `module` is to blame."""

    kind: Literal["output", "gradient"]
    name: str
    module: str = ""


Results = dict[Key, Tensor]
"""On the CPU, in the order in which they were computed."""


def record(model: nn.Module, step: Call, backward: Backward, *, inside: bool = False) -> Results:
    """Run `step` and backward. With `inside`, also keep each module's inputs and outputs."""
    with contextlib.ExitStack() as cleanup:
        recorder = _Recorder(model, cleanup)
        backward.after(functools.partial(recorder.run, step, inside))
    return recorder.results


class _Recorder:
    """Gradients come from hooks on tensors, so they are seen also if the step clears them."""

    def __init__(self, model: nn.Module, cleanup: contextlib.ExitStack) -> None:
        self.results: Results = {}
        self._model, self._cleanup = model, cleanup
        self._calls: Counter[str] = Counter()

    def run(self, step: Call, inside: bool) -> object:
        for name, weight in self._model.named_parameters():
            self._keep_gradient(weight, Key("gradient", name, _parent(name)))
        with watch_calls(self._model, self._on_call) if inside else contextlib.nullcontext():
            result = step()
        outputs = dict(named_tensors(result))
        self.results |= {Key("output", name): _sample(x) for name, x in outputs.items()}

        inputs = list(_leaves(list(outputs.values())) - set(self._model.parameters()))
        self._cleanup.enter_context(gradients_set_aside(inputs))
        for x in inputs:  # They have no names and no order, so those of one shape are summed.
            self._keep_gradient(x, Key("gradient", f"input {list(x.shape)}"))
        return result

    def _on_call(self, call: ModuleCall) -> OnReturn:
        self._calls[call.name] += 1
        prefix = f"{call.name} call {self._calls[call.name]}"
        inputs = dict(named_tensors([call.args, call.kwargs], f"{prefix} input"))
        for name, x in inputs.items():
            self.results[Key("output", name, _parent(call.name))] = _sample(
                x, _MOST_BETWEEN_MODULES
            )

        def on_return(result: object) -> None:
            for name, x in named_tensors(result, f"{prefix} output"):
                self.results[Key("output", name, call.name)] = _sample(x, _MOST_BETWEEN_MODULES)
            # Hooked last, so that of the modules that share an input, the innermost comes first.
            for name, x in inputs.items():
                self._keep_gradient(x, Key("gradient", name, call.name), _MOST_BETWEEN_MODULES)

        return on_return

    def _keep_gradient(self, x: Tensor, key: Key, most: int = _MOST_OF_A_RESULT) -> None:
        def keep(gradient: Tensor | None) -> None:
            if gradient is not None:
                copy = _sample(gradient, most)
                self.results[key] = self.results[key] + copy if key in self.results else copy

        if x.requires_grad:
            self._cleanup.enter_context(x.register_hook(keep))


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _sample(x: Tensor, most: int = _MOST_OF_A_RESULT) -> Tensor:
    """A copy on the CPU, of `x` or of evenly spaced elements in all its channels."""
    x = (torch.nested.to_padded_tensor(x, 0.0) if x.is_nested else x.to_dense()).detach()
    if x.numel() > most:
        stride = math.ceil(x.numel() / most)
        while math.gcd(stride, x.numel()) > 1:
            stride += 1
        x = x.flatten()[::stride]
    return x.to("cpu", copy=True)


def _leaves(outputs: list[Tensor]) -> set[Tensor]:
    """The tensors that a backward pass from `outputs` would leave gradients in."""
    return {node.variable for node in _nodes(outputs) if hasattr(node, "variable")}


def _nodes(outputs: list[Tensor]) -> Iterator[torch.autograd.graph.Node]:
    waiting = [x.grad_fn for x in outputs]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            yield node
