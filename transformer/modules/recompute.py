"""Keep less for the backward pass: make a cheap result again, in place of saving it.

A norm keeps its input anyway, and one launch gives its output again. So the producer `offer`s a way
to do that, and a consumer that runs `sparingly` saves the offer where it would save the tensor.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusedformer.kernels.runtime.op import is_traced
from fusedformer.kernels.runtime.torch_compat import base_of, has_saved_tensor_hooks, version_of

T = TypeVar("T")
Load = Callable[[], Tensor]

# A step on smaller tensors waits for the host, which recomputing would give more to do.
SMALLEST_BYTES = 16 << 20

offers: dict[int, Load] = {}
"""By the id of a live tensor. It is empty in the steps that wait for the host."""


def is_large(x: Tensor) -> bool:
    """Whether `x` is part of a training step in which memory counts for more than host time."""
    return x.requires_grad and not is_traced(x) and x.nbytes >= SMALLEST_BYTES


def offer(
    outputs: Sequence[Tensor],
    remake: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    parameters: Sequence[Tensor | None],
) -> None:
    """Note that `remake(*inputs, *parameters)` gives `outputs` again, with their strides."""
    if has_saved_tensor_hooks():  # Checkpointing or offloading already decides what is kept.
        return
    loads = [_keep(x) for x in inputs]
    # By the time a consumer asks, sharding may have freed the producer's parameters.
    copies = [None if p is None else p.detach().clone() for p in parameters]

    @functools.cache
    def remade() -> Sequence[Tensor]:
        with torch.no_grad():
            return remake(*(load() for load in loads), *copies)

    for index, output in enumerate(outputs):
        offers[id(output)] = functools.partial(lambda index: remade()[index], index)
        weakref.finalize(output, offers.pop, id(output), None)


def is_offered(x: Any) -> bool:
    """Whether `x` can be made again."""
    return type(x) is Tensor and x.requires_grad and not is_traced(x) and id(x) in offers


def sparingly(tensors: Sequence[Tensor], call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """`call(*args, **kwargs)`, which saves no offered one of `tensors`, nor its views or casts."""
    offered = [x for x in tensors if is_offered(x) and version_of(x) == 0]
    if not offered or has_saved_tensor_hooks():
        return call(*args, **kwargs)

    def pack(saved: Tensor) -> Load:
        base = base_of(saved)
        for x in offered:
            if (base is x or _is_cast(base, x)) and saved.dtype == base.dtype:
                layout = (saved.shape, saved.stride(), saved.storage_offset())
                if version_of(x) == version_of(base) == 0:
                    return functools.partial(_remake, offers[id(x)], base.dtype, layout)
        return _keep(saved)

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda load: load()):
            return call(*args, **kwargs)
    finally:
        offered.clear()  # Autograd holds on to `pack`.


def _is_cast(tensor: Tensor, x: Tensor) -> bool:
    """Whether `tensor` is `x.to(dtype)`, as autocast and adapters make it."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return False
    source, index = node.next_functions[0]
    is_of_x = source is x.grad_fn and index == x.output_nr
    return is_of_x and tensor.device == x.device and tensor.stride() == x.stride()


def _remake(load: Load, dtype: torch.dtype, layout: tuple[Any, ...]) -> Tensor:
    return load().to(dtype).as_strided(*layout)


def _keep(tensor: Tensor) -> Load:
    """Save `tensor` with autograd's own check, which it leaves out under hooks."""
    kept = tensor if tensor.is_leaf else tensor.detach()  # An output would keep its own node alive.
    version = version_of(kept)

    def load() -> Tensor:
        if version_of(kept) != version:
            raise RuntimeError(
                f"A tensor of shape {list(kept.shape)} that is needed for gradient computation has "
                "been modified by an inplace operation. Modify a copy of it."
            )
        return kept

    return load
