"""Tools for finding out what a module computes: structure proposes, and a probe decides.

A probe runs a copy on the CPU with random weights, since trained weights can hide a difference
and the real ones may be huge, sharded or on `meta`. `swap` runs all rules inside `sandbox()`.
"""

import contextlib
import copy
import hashlib
import random
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fusedformer.kernels.runtime.backend import interpret
from fusedformer.transformer.swap.mechanism import Part, original_class
from fusedformer.transformer.swap.plan import Change, LeftAlone, Plan

# Of the largest value. Reordered fp32 sums stay a hundred times below it.
TOLERANCE = 1e-4
_LARGE_WEIGHT = 1 << 20
_BOOKKEEPING = {*vars(nn.Module()), "forward", "_old_forward", "_hf_hook", "_compiled_call_impl"}


@contextlib.contextmanager
def sandbox() -> Iterator[None]:
    """Seeded, silent, on the CPU's PyTorch path, whatever the caller has switched on."""
    python_state, dtype = random.getstate(), torch.get_default_dtype()
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        interpret(False),
        # Lowering the matmul precision for the GPU also lets oneDNN round to bfloat16.
        torch.backends.mkldnn.flags(False, None, None, None),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)  # `torch.manual_seed` would reseed the GPUs too.
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)
            random.setstate(python_state)


def randn(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Probe data, with the same values in every dtype."""
    return torch.randn(shape).to(dtype)


def attributes(module: nn.Module) -> dict[str, Any]:
    """The module's own plain attributes: no parameters, buffers, children or hooks."""
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def fingerprint(module: nn.Module, ignore: Collection[str] = ()) -> tuple[Any, ...]:
    """Equal for modules whose probe copies are alike: the key for `Plan.once`.

    `ignore` names attributes that are only ever written, such as the last probabilities.
    """
    values = {**attributes(module), **module._buffers}
    return (
        original_class(module),
        tuple((name, _summary(value)) for name, value in values.items() if name not in ignore),
        tuple((name, getattr(p, "shape", None)) for name, p in module._parameters.items()),
        tuple(
            (name, None if child is None else fingerprint(child, ignore))
            for name, child in module._modules.items()
        ),
    )


def _summary(value: object) -> Hashable:
    if isinstance(value, Tensor):
        data = _on_cpu(value).contiguous().view(-1).view(torch.uint8).numpy().data
        return value.shape, value.is_meta, hashlib.sha256(data).digest()
    if isinstance(value, list | tuple):
        return tuple(_summary(item) for item in value)
    if value is None or isinstance(value, int | float | str | torch.dtype):
        return value
    return "object", id(value)


def _on_cpu(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    if tensor.is_meta:
        return torch.zeros(tensor.shape, dtype=dtype)
    return tensor.detach().to("cpu", dtype, copy=True)


def probe_copy(module: nn.Module, ignore: Collection[str] = ()) -> nn.Module:
    """An unswapped, hook-free fp32 copy in eval mode, with random weights.

    Buffers keep their values (zeros if on `meta`). Attributes in `ignore` become None.
    """
    copies: dict[int, Any] = {}

    def duplicate(source: nn.Module) -> nn.Module:
        cls = original_class(source)
        if cls is nn.Linear and cast(nn.Linear, source).weight.numel() > _LARGE_WEIGHT:
            cls = _HankelLinear
        twin = object.__new__(cls)
        nn.Module.__init__(twin)
        for name, value in attributes(source).items():
            if name in ignore:
                value = None
            elif isinstance(value, list | dict | set):
                value = copy.copy(value)  # A forward that logs must not write to the real one.
            vars(twin)[name] = _on_cpu(value) if isinstance(value, Tensor) else value
        for name, buffer in source._buffers.items():
            twin._buffers[name] = None if buffer is None else _on_cpu(buffer)
        twin._parameters.update(shared(source._parameters, _random_parameter))
        twin._modules.update(shared(source._modules, duplicate))
        return twin

    def shared(members: Mapping[str, Any], make: Callable[[Any], Any]) -> dict[str, Any]:
        for member in members.values():
            if member is not None and id(member) not in copies:
                copies[id(member)] = make(member)
        return {name: copies.get(id(member)) for name, member in members.items()}

    return duplicate(module).eval()


def _random_parameter(like: Tensor) -> nn.Parameter:
    if like.dim() == 2 and like.numel() > _LARGE_WEIGHT:
        rows, columns = like.shape
        values = (randn(rows + columns - 1) * columns**-0.5).as_strided((rows, columns), (1, 1))
    elif like.dim() >= 2:
        values = randn(*like.shape) * like.shape[-1] ** -0.5
    else:
        values = randn(*like.shape)
    return nn.Parameter(values, requires_grad=False)


class _HankelLinear(nn.Linear):
    """A large Linear with `weight[i, j] = values[i + j]`: no matrix to store, and an FFT to run."""

    def forward(self, input: Tensor) -> Tensor:
        rows, columns = self.weight.shape
        values = torch.cat([self.weight[0], self.weight[1:, -1]]).double()
        size = rows + columns
        spectrum = torch.fft.rfft(values, size) * torch.fft.rfft(input.double(), size).conj()
        out: Tensor = torch.fft.irfft(spectrum, size)[..., :rows].to(input.dtype)
        return out if self.bias is None else out + self.bias


def probe_pair(
    module: nn.Module, plan: Plan, part: Part, change: Change, ignore: Collection[str] = ()
) -> tuple[nn.Module, nn.Module]:
    """Two probe copies with equal weights: as written, and with `change` and all planned so far."""
    with torch.random.fork_rng(devices=[]):
        original = probe_copy(module, ignore)
    fused = probe_copy(module, ignore)
    for source, twin in zip(module.modules(), fused.modules(), strict=True):
        for planned_part, planned in plan.changes_of(source):
            if source is not module or planned_part != part:
                Change(planned.label, planned.mixin, planned.settings).apply(twin, planned_part)
    Change(change.label, change.mixin, change.settings).apply(fused, part)
    return original, fused


def agree(expected: object, actual: object, tolerance: float = TOLERANCE) -> bool:
    """Whether two results (tensors, or containers of them) have the same form and values."""
    left, right = tree_leaves(expected), tree_leaves(actual)
    return (
        isinstance(expected, Tensor) == isinstance(actual, Tensor)
        and len(left) == len(right)
        and all(_close(a, b, tolerance) for a, b in zip(left, right, strict=True))
    )


def _close(expected: object, actual: object, tolerance: float) -> bool:
    if not (isinstance(expected, Tensor) and isinstance(actual, Tensor)):
        return type(expected) is type(actual) and expected == actual
    if expected.shape != actual.shape or expected.dtype != actual.dtype:
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(expected, actual)
    tolerance = max(tolerance, 4 * torch.finfo(expected.dtype).eps)
    expected, actual = expected.detach().double(), actual.detach().double()
    return bool((expected - actual).abs().max() <= tolerance * expected.abs().max())


def compare(
    original: Callable[..., Any],
    fused: Callable[..., Any],
    cases: Mapping[str, Sequence[Any]],
    *,
    gradients: bool = True,
    tolerance: float = TOLERANCE,
) -> None:
    """Raise `LeftAlone` unless both give the same outputs and input gradients in every case.

    `cases` maps a description that reads well after "on" to positional arguments. A tensor passed
    twice stays one tensor, so self-attention is seen as such.
    """
    for description, arguments in cases.items():
        try:
            expected = _run(original, arguments, gradients)
            actual = _run(fused, arguments, gradients)
        except Exception as error:
            raise LeftAlone(f"the probe failed on {description}: {error!r}") from error
        if not agree(expected[0], actual[0], tolerance):
            raise LeftAlone(f"it computes something else on {description}")
        if not agree(expected[1], actual[1], 10 * tolerance):
            raise LeftAlone(f"it has other gradients on {description}")


def _run(
    function: Callable[..., Any], arguments: Sequence[Any], gradients: bool
) -> tuple[Any, Tensor | None]:
    inputs: dict[int, Tensor] = {}

    def fresh(tensor: Tensor) -> Tensor:
        wanted = gradients and tensor.is_floating_point()
        return inputs.setdefault(id(tensor), tensor.detach().clone().requires_grad_(wanted))

    with torch.random.fork_rng(devices=[]):  # Equal dropout calls then draw equal masks.
        result = function(*tree_map_only(Tensor, fresh, tuple(arguments)))
    outputs = [t for t in tree_leaves(result) if isinstance(t, Tensor) and t.requires_grad]
    leaves = [tensor for tensor in inputs.values() if tensor.requires_grad]
    if not outputs or not leaves:
        return result, None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        incoming = [randn(*out.shape, dtype=out.dtype) for out in outputs]
    grads = torch.autograd.grad(outputs, leaves, incoming, materialize_grads=True)
    # One vector, so that a gradient which cancels to zero is judged on the scale of the others.
    return result, torch.cat([grad.flatten() for grad in grads])
