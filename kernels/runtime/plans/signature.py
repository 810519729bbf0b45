"""What a plan may depend on: everything about a call but the values in its tensors."""

import inspect
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.runtime.backend import offline
from fusedformer.kernels.runtime.context import process
from fusedformer.kernels.runtime.torch_compat import torch_settings

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
SCALARS = (type(None), bool, int, float, str, torch.dtype, torch.device)
SMALLEST_VARYING = 2  # Of the length of an argument's axis.


class Signature(NamedTuple):
    """Calls of one `kind` differ only in their `sizes`, so one plan may serve them all."""

    kind: Hashable
    sizes: dict[str, int]  # By their source, such as `k.shape[2]`.


def current_settings() -> Hashable:
    """The settings that any op may follow. Others are read through `context.setting`."""
    ours = (process.tile_choices, process.dropout, offline.cpu, offline.architecture)
    return torch_settings(), ours


def spelled_out(bound: inspect.BoundArguments) -> dict[str, Any]:
    """Each argument by its source: a name, or the likes of `args[3]` and `options['mask']`."""
    arguments: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            arguments |= {f"{name}[{index}]": member for index, member in enumerate(value)}
        elif kind is inspect.Parameter.VAR_KEYWORD:
            arguments |= {f"{name}[{key!r}]": member for key, member in value.items()}
        else:
            arguments[name] = value
    return arguments


def signature_of(bound: inspect.BoundArguments) -> Signature | None:
    """The signature of a call, or None if it has an argument that plans cannot guard."""
    kind: list[Hashable] = [current_settings()]
    sizes: dict[str, int] = {}
    for name, argument in spelled_out(bound).items():
        kind.append(name)
        for source, value in walk(name, argument):
            if isinstance(value, Tensor) and _is_dense(value):
                # The first tensor's width is compiled into the kernels, so it is never a size.
                width = value.shape[-1:] if not sizes and value.is_floating_point() else None
                # Decoding has axes of 1. Sizes that only its prompts change stay fixed in it.
                axes = tuple(min(size, SMALLEST_VARYING) for size in value.shape)
                kind.append((value.dtype, value.device, value.requires_grad, axes, width))
                sizes |= _sizes_of(source, value)
            elif type(value) is int:
                kind.append(int)
                sizes[source] = value
            elif isinstance(value, tuple | list):
                kind.append(len(value))
            elif type(value) in SCALARS:
                kind.append(value)
            else:
                return None
    return Signature(tuple(kind), sizes)


def walk(source: str, value: object) -> Iterator[tuple[str, object]]:
    """`value` and whatever it holds, each with the source that reaches it."""
    yield source, value
    if isinstance(value, tuple | list):
        for index, member in enumerate(value):
            yield from walk(f"{source}[{index}]", member)


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TENSORS and tensor.layout == torch.strided and not tensor.is_nested


def _sizes_of(source: str, tensor: Tensor) -> dict[str, int]:
    vectors = {f"{source}.shape": tensor.shape, f"{source}.stride()": tensor.stride()}
    return {
        f"{vector}[{axis}]": size
        for vector, sizes in vectors.items()
        for axis, size in enumerate(sizes)
    }
