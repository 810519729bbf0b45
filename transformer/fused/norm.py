"""A norm module as the arguments of the norm kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from fusedformer.kernels.norm.api import layer_norm, rms_norm
from fusedformer.kernels.runtime.backend import autocast_dtype
from fusedformer.kernels.runtime.fallback import left_to_pytorch
from fusedformer.kernels.runtime.torch_compat import has_hooks, parameter_of
from fusedformer.transformer.fused.guard import form_of, is_stock, original_class
from fusedformer.transformer.models import encoder_decoder
from fusedformer.transformer.modules import recompute
from fusedformer.transformer.modules.norm import LayerNorm, RMSNorm


class Norm(NamedTuple):
    """What `module` computes. `shape` is None for a last dimension of any size."""

    module: nn.Module
    kind: str
    shape: tuple[int, ...] | None
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    weight_offset: float
    dtypes: dict[Any, torch.dtype]

    def result_dtype(self, x: Tensor) -> torch.dtype:
        """The dtype that the module returns for `x`."""
        module, _, _, weight, bias, _, _, dtypes = self
        key = (
            x.dtype,
            x.is_cuda,
            autocast_dtype(x),
            None if weight is None else weight.dtype,
            None if bias is None else bias.dtype,
        )
        dtype = None if is_dynamo_compiling() else dtypes.get(key)
        if dtype is None:
            # Formulas are equal over the reals. Families cast in different orders, and autocast
            # joins in. The compiler drops this work, as only its dtype is used.
            with torch.no_grad():
                dtype = original_class(module).forward(module, x.detach()).dtype
            if not is_dynamo_compiling():
                dtypes[key] = dtype
        return dtype

    def run(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """The norm of `x`, in one kernel."""
        _, kind, shape, weight, bias, eps, offset, _ = self
        return normalize(x, weight, bias, kind, shape, eps, offset, dtype)

    def offer(self, out: Tensor, x: Tensor) -> None:
        """Let the layers that read `out`, the norm of `x`, make it again in their backward pass."""
        _, kind, shape, weight, bias, eps, offset, _ = self
        options = (kind, shape, eps, offset, out.dtype)
        recompute.offer([out], lambda x, w, b: [normalize(x, w, b, *options)], [x], [weight, bias])


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    kind: str,
    shape: tuple[int, ...] | None,
    eps: float,
    offset: float,
    dtype: torch.dtype,
) -> Tensor:
    """`Norm.run`, on arguments that a launch plan can guard."""
    shape = shape or x.shape[-1:]
    if kind == "rms":
        return rms_norm(x, shape, weight, eps, weight_offset=offset, out_dtype=dtype)
    unbiased = kind == "unbiased_std"
    return layer_norm(
        x, shape, weight, bias, eps, unbiased_std=unbiased, weight_offset=offset, out_dtype=dtype
    )


_DROP_INS = (LayerNorm, RMSNorm)
_REFERENCE = (nn.LayerNorm, encoder_decoder.LayerNorm)
_FORWARDS = {cls: cls.forward for cls in (*_DROP_INS, *_REFERENCE)}
_DTYPES: dict[type, dict[Any, torch.dtype]] = {cls: {} for cls in _FORWARDS}
_STOCK_LAYER_NORM = (
    nn.LayerNorm.forward if is_stock(nn.LayerNorm.forward, "LayerNorm.forward") else None
)


def is_left_to_pytorch(module: Any, x: Tensor) -> bool:
    """Whether calling the norm `module` on an input like `x` comes to `call_in_pytorch`."""
    cls = type(module)
    if cls.forward is not getattr(cls, "_swap_routed", None) or has_hooks(module):
        return False
    return left_to_pytorch(cls._swap_backend, x)


def call_in_pytorch(module: Any, x: Tensor) -> Tensor:
    """The original `forward` of a swapped norm."""
    forward = module._swap_base.forward
    if forward is not _STOCK_LAYER_NORM:
        return forward(module, x)  # type: ignore[no-any-return]
    weight, bias = parameter_of(module, "weight"), parameter_of(module, "bias")
    return F.layer_norm(x, module.normalized_shape, weight, bias, module.eps)


def norm_of(module: Any, reference: bool = False) -> Norm | None:
    """What a kernel may compute in place of calling `module`: a swapped norm, or one of ours.

    With `reference`, that includes the norms of a reference model that has not been swapped.
    """
    cls = type(module)
    if cls not in _DROP_INS and not (reference and cls in _REFERENCE):
        form = form_of(module)
        return form if isinstance(form, Norm) else None
    if has_hooks(module) or cls.forward is not _FORWARDS[cls]:
        return None
    if cls is encoder_decoder.LayerNorm:
        kind, weight, bias = "unbiased_std", module.a, module.b
    elif cls is RMSNorm:
        kind, weight, bias = "rms", module.weight, None
    else:
        kind = "unbiased_std" if cls is LayerNorm and module.unbiased_std else "layer"
        weight, bias = module.weight, module.bias
    shape = weight.shape if cls is encoder_decoder.LayerNorm else module.normalized_shape
    eps = torch.finfo(torch.float32).eps if module.eps is None else module.eps
    return Norm(module, kind, shape, weight, bias, eps, 0.0, _DTYPES[cls])
