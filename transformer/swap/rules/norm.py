"""Any module that is LayerNorm, RMSNorm or the unbiased-std norm."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedformer.kernels.attention.routing import Backend
from fusedformer.kernels.runtime.backend import DTYPES
from fusedformer.kernels.runtime.fallback import SMALL_INPUT, kernels_serve, left_to_pytorch
from fusedformer.kernels.runtime.plans.cache import planned
from fusedformer.kernels.runtime.torch_compat import own_buffers, own_children
from fusedformer.transformer.fused.guard import original_class
from fusedformer.transformer.fused.norm import Norm, call_in_pytorch, normalize
from fusedformer.transformer.modules import recompute
from fusedformer.transformer.modules.nested import is_packed, nest, tokens_of
from fusedformer.transformer.modules.norm import LayerNorm, RMSNorm
from fusedformer.transformer.modules.sharded import on_shards, splits_rows
from fusedformer.transformer.swap.formula import FormulaRule
from fusedformer.transformer.swap.mechanism import swap_of
from fusedformer.transformer.swap.plan import Plan
from fusedformer.transformer.swap.reader.bytecode import names_in
from fusedformer.transformer.swap.reader.reading import MAX_RANK, Reader
from fusedformer.transformer.swap.report import LeftAlone

_LABELS = {"rms": "RMSNorm", "layer": "LayerNorm", "unbiased_std": "LayerNorm (unbiased std)"}
_OTHERS = (nn.Linear, nn.GroupNorm, nn.LocalResponseNorm)
_DEFAULT_EPS = (1e-5, torch.finfo(torch.float32).eps)


@planned
def _swapped_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    kind: str,
    shape: tuple[int, ...] | None,
    eps: float,
    offset: float,
    dtype: torch.dtype,
) -> Tensor | None:
    if not kernels_serve(x, weight, bias):
        return None
    return normalize(x, weight, bias, kind, shape, eps, offset, dtype)


class NormForm(Norm):
    @property
    def label(self) -> str:
        return _LABELS[self.kind]

    def formula(self, x: Tensor) -> Tensor:
        axes = tuple(range(-len(self.shape or [None]), 0))
        centred = x if self.kind == "rms" else x - x.mean(axes, keepdim=True)
        if self.kind == "unbiased_std":
            out = centred / (x.std(axes, keepdim=True) + self.eps)
        else:
            out = centred * (centred.square().mean(axes, keepdim=True) + self.eps).rsqrt()
        if self.weight is not None:
            out = out * (self.weight + self.weight_offset)
        return out if self.bias is None else out + self.bias

    def fused(self, x: Tensor) -> Tensor | None:
        _, kind, shape, weight, bias, eps, offset, _ = self
        if x.is_nested and is_packed(x):
            out = self.fused(tokens_of(x))
            return None if out is None else nest(out, x)
        if x.dim() > MAX_RANK:
            raise ValueError("the norm was not read for so many dimensions")
        if type(x) is not Tensor or x.is_nested:
            if splits_rows(x, len(shape or [None])) and x.dtype in DTYPES:
                return self._on_shards(x)
            if not kernels_serve(x, weight, bias):
                return None
        out = _swapped_norm(x, weight, bias, kind, shape, eps, offset, self.result_dtype(x))
        if out is not None and recompute.is_large(out):
            self.offer(out, x)
        return out

    def _on_shards(self, x: Tensor) -> Tensor:
        dtype = self.result_dtype(x)

        def on_shard(rows: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return self._replace(weight=weight, bias=bias).run(rows, dtype)

        return on_shards(on_shard, x, self.weight, self.bias)


class NormRule(FormulaRule):
    name, part, label = "norm", "norm", "norm"
    any_tensor = compiler_fuses = True

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        if not _resembles_norm(module):
            return None
        if len(inspect.signature(original_class(module).forward).parameters) > 2:
            raise LeftAlone("its `forward` takes more than the input")
        return self.confirm(module, plan)

    def members(self, forward: Callable[..., Any], backend: Backend) -> dict[str, Any]:
        members = super().members(forward, backend)
        guarded, names = members["forward"], names_in(forward)
        # Only speed depends on whether the code really is one call of ATen.
        if names.isdisjoint(("layer_norm", "rms_norm")) or names & {"to", "float", "type_as"}:
            return members

        @functools.wraps(forward)
        def routed(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            is_usual = len(args) == 1 and not kwargs and not is_dynamo_compiling()
            if is_usual and left_to_pytorch(backend, args[0]):
                return call_in_pytorch(module, args[0])
            return guarded(module, *args, **kwargs)

        return members | {"forward": routed, "_swap_routed": routed}

    def notes(self, plan: Plan) -> Iterator[str]:
        if any(
            hasattr(module, "_swap_routed") and swap_of(module).backend == "auto"
            for module, labels in plan.labels.items()
            if self in labels
        ):
            yield (
                f"PyTorch's own norms keep inputs of under {SMALL_INPUT:,} elements, on which they "
                'are faster. backend="triton" takes those too.'
            )

    def read(self, reader: Reader) -> NormForm:
        shape = _normalized_shape(reader.subject)
        inputs = reader.of_any_rank("x", *(shape or [reader.trace.size("width", 8)]))
        reader.trace.ignores_rounding = True
        what = "LayerNorm, RMSNorm or the unbiased-std norm"
        return reader.find(reader.forward(1), zip(inputs), _candidates(reader, shape), what)


def _resembles_norm(module: nn.Module) -> bool:
    if original_class(module).forward in (LayerNorm.forward, RMSNorm.forward):
        return False  # They run the kernels as they are.
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return True
    is_other = type(module).__module__.startswith("torch.nn") or isinstance(module, _OTHERS)
    if is_other or own_children(module) or hasattr(module, "running_mean"):
        return False
    vectors = [parameter.dim() == 1 for parameter in module.parameters()]
    has_eps = any("eps" in name.lower() for name in vars(module))
    built_like_one = has_eps and any(vectors) and all(vectors) and not own_buffers(module)
    return "norm" in type(module).__name__.lower() or built_like_one


def _normalized_shape(module: nn.Module) -> tuple[int, ...] | None:
    """The shape to read the module for. None stands for a last dimension of any size."""
    declared = getattr(module, "normalized_shape", None)
    tensors = [*module.parameters(), *module.buffers()]
    if isinstance(declared, tuple | list) and not tensors:
        return tuple(declared)
    shape = tuple(tensors[0].shape) if tensors else None
    if shape is not None and torch.Size(shape).numel() == 1:
        raise LeftAlone("its weight is a single number")
    return shape


def _candidates(reader: Reader, shape: tuple[int, ...] | None) -> Iterator[NormForm]:
    tensors: list[Any] = [each for each in reader.tensors if each.shape == shape]
    roles = itertools.permutations([*tensors, None, None][:2])
    numbers = sorted(number for number in reader.trace.numbers if number >= 0)
    epsilons = [*(n for n in numbers if 0 < n < 1), *_DEFAULT_EPS, *numbers, 0]
    for eps, (weight, bias), kind, offset in itertools.product(epsilons, roles, _LABELS, (0, 1)):
        if (bias is None or kind != "rms") and (weight is not None or not offset):
            yield NormForm(reader.root, kind, shape, weight, bias, float(eps), float(offset), {})
