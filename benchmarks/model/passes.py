"""From the user's step to a whole training or inference step."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.core.device import Call
from fusedformer.kernels.runtime.torch_compat import in_backward, intercept_operators


def named_tensors(tree: object, name: str = "output") -> Iterator[tuple[str, Tensor]]:
    """The tensors in what a step or a module returned, under names such as `output.logits`."""
    if isinstance(tree, Tensor):
        yield name, tree
    elif isinstance(tree, Mapping):
        for key, branch in tree.items():
            yield from named_tensors(branch, f"{name}.{key}")
    elif isinstance(tree, tuple | list):
        for index, branch in enumerate(tree):
            yield from named_tensors(branch, f"{name}[{index}]")
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        for field in dataclasses.fields(tree):
            yield from named_tensors(getattr(tree, field.name), f"{name}.{field.name}")


class Backward:
    """Adds the backward pass to a step that does not run one itself.

    It starts from the first scalar that needs a gradient, or else from every output, with random
    gradients that are the same in each call.
    """

    def __init__(self) -> None:
        self.step_has_one: bool | None = None
        self.ran = False
        self._gradients: dict[tuple[int, torch.Size], Tensor] = {}

    def after(self, step: Call) -> object:
        """Run `step`, then backward, and return the step's result."""
        if self.step_has_one is None:
            result, self.step_has_one = _run_and_look_for_backward(step)
        else:
            result = step()
        outputs = [] if self.step_has_one else _starts(result)
        if outputs:
            torch.autograd.backward(outputs, [self._gradient(*pair) for pair in enumerate(outputs)])
        self.ran = self.step_has_one or bool(outputs)
        return result

    def _gradient(self, index: int, output: Tensor) -> Tensor | None:
        if output.ndim == 0:
            return None
        if (index, output.shape) not in self._gradients:
            generator = torch.Generator(output.device).manual_seed(index)
            drawn = torch.randint(-32, 33, output.shape, generator=generator, device=output.device)
            # Every dtype holds these values exactly.
            self._gradients[index, output.shape] = drawn.to(output.dtype) / 16
        return self._gradients[index, output.shape]


def _starts(result: object) -> list[Tensor]:
    outputs = [x for _, x in named_tensors(result) if x.requires_grad]
    return [x for x in outputs if x.ndim == 0][:1] or outputs


def _run_and_look_for_backward(step: Call) -> tuple[object, bool]:
    found = False

    def look(operator: Callable[..., object], arguments: dict[str, Any]) -> object:
        nonlocal found
        found |= in_backward()
        return operator(**arguments)

    with eagerly(), intercept_operators(look):
        result = step()
    return result, found


def with_backward(model: nn.Module, step: Call, backward: Backward | None = None) -> Call:
    """`step` and its backward pass, as in training: no gradient is added to an earlier one."""
    backward = backward or Backward()

    def training_step() -> None:
        if backward.ran and not backward.step_has_one:
            model.zero_grad()
        backward.after(step)

    return training_step


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Run what `torch.compile` has wrapped as plain Python."""
    with contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # Else nothing is compiled, and importing it is slow.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextlib.contextmanager
def evaluating(model: nn.Module, enabled: bool) -> Iterator[None]:
    """Evaluation mode without gradients, if `enabled`. Each module then gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    try:
        if enabled:
            model.eval()
        with torch.no_grad() if enabled else contextlib.nullcontext():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextlib.contextmanager
def gradients_set_aside(leaves: list[Tensor]) -> Iterator[None]:
    gradients = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, gradient in zip(leaves, gradients, strict=True):
            leaf.grad = gradient
