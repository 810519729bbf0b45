"""A language model's head as one matrix product: `nn.Linear`, alone or under PEFT's adapters."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.transformer.fused.guard import is_stock, original_class
from fusedformer.transformer.swap.reader.objects import real_of
from fusedformer.transformer.swap.reader.reading import Reader
from fusedformer.transformer.swap.report import LeftAlone


class Adapter(NamedTuple):
    """LoRA's `up(down(dropout(x))) * scaling`."""

    dropout: nn.Module
    down: nn.Linear
    up: nn.Linear
    scaling: float


class Projection(NamedTuple):
    """`linear(x)`, plus its adapters."""

    linear: nn.Linear
    adapters: tuple[Adapter, ...] = ()

    def operands(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The arguments of one `F.linear` for all of it. An adapter adds its rank as features."""
        weight = self.linear.weight
        bias: Tensor | None = self.linear.bias
        if not self.adapters:
            return x, weight, bias
        features = [x]
        weights: list[Tensor] = [weight]
        for dropout, down, up, scaling in self.adapters:
            features.append((down(dropout(x.to(down.weight.dtype))) * scaling).to(x.dtype))
            weights.append(up.weight.to(weight.dtype))
            if up.bias is not None:
                bias = added(bias, (up.bias * scaling).to(weight.dtype))
        return torch.cat(features, dim=-1), torch.cat(weights, dim=-1), bias


def added(bias: Tensor | None, more: Tensor) -> Tensor:
    """The sum of two biases, of which the first may be absent."""
    return more if bias is None else bias + more


def read_projection(reader: Reader, head: Any) -> Projection:
    """The form of the stand-in `head`, in its present state."""
    if _runs(reader, head, "torch", "Linear.forward"):
        return Projection(head)
    if _runs(reader, head, "peft", "Linear.forward") and hasattr(real_of(head), "lora_A"):
        return Projection(_linear(reader, head.base_layer), _adapters(reader, head))
    if _runs(reader, head, "peft", "AuxiliaryTrainingWrapper.forward"):
        return Projection(_linear(reader, _trained_copy(head)))
    raise _not_linear(head)


def _runs(reader: Reader, module: Any, package: str, forward: str) -> bool:
    """Whether the `forward` of `module` is the one of that name in `package`."""
    function = reader.guard.keep(reader.require_class(module), "forward")
    return package in sys.modules and is_stock(function, forward, sys.modules[package])


def _linear(reader: Reader, module: Any) -> Any:
    """`module`, whose weights are going to be read in place of calling it."""
    if not _runs(reader, module, "torch", "Linear.forward"):
        raise _not_linear(module)
    reader.guard.skip_call(reader.variable_of(module), real_of(module))
    return module


def _adapters(reader: Reader, head: Any) -> tuple[Adapter, ...]:
    guard, real = reader.guard, real_of(head)
    disabled, merged = head.disable_adapters, head.merged
    has_variant = reader.see(
        guard.apply(bool, reader.variable_of(head.lora_variant)), bool(real.lora_variant)
    )
    if has_variant or (disabled and merged):
        raise LeftAlone("the adapter on its head is not plain LoRA")
    if disabled or merged:
        return ()
    adapters = []
    for name in head.active_adapters:
        if hasattr(head.lora_A, name):
            scaling = guard.fetch(f"{reader.variable_of(head.scaling)}[{name!r}]")
            adapter = Adapter(
                getattr(head.lora_dropout, name),
                getattr(head.lora_A, name),
                _linear(reader, getattr(head.lora_B, name)),
                reader.see(scaling, real.scaling[name]),
            )
            adapters.append(adapter)
    return tuple(adapters)


def _trained_copy(head: Any) -> Any:
    """The layer that runs, of the original and the copies that `modules_to_save` has made."""
    if not hasattr(head, "modules_to_save"):
        raise _not_linear(head)
    names = list(head.active_adapters)
    has_copies = all(hasattr(head.modules_to_save, name) for name in names)
    if head.disable_adapters or not names or not has_copies:
        return head.original_module
    return getattr(head.modules_to_save, names[0])


def _not_linear(module: Any) -> LeftAlone:
    name = original_class(real_of(module)).__name__
    return LeftAlone(f"its head, of class {name}, does not run nn.Linear's `forward`")
