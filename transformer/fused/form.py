"""What the swapped modules of both reference models share: when they may take the fused path."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedformer.kernels.runtime.backend import uses_kernels, warn_fallback
from fusedformer.kernels.runtime.fallback import obstacle
from fusedformer.transformer.modules.projection import has_hooks

Settings = tuple[tuple[str, Hashable], ...]


def has_settings(module: nn.Module, settings: Settings) -> bool:
    """Whether the module's attributes still have the values that it was probed with."""
    return all(getattr(module, name, None) == value for name, value in settings)


class Confirmed(NamedTuple):
    """A submodule that was probed along with its parent, and is not swapped itself."""

    cls: type[nn.Module]
    settings: Settings = ()


def unchanged(module: nn.Module, confirmed: Confirmed) -> bool:
    """Whether skipping the call of `module` would go unnoticed."""
    return (
        type(module) is confirmed.cls
        and not has_hooks(module)
        and has_settings(module, confirmed.settings)
    )


def plain_dropout(module: nn.Module) -> bool:
    """Whether calling `module` only drops out."""
    return type(module) is nn.Dropout and not has_hooks(module)


def fuses_into_parent(module: nn.Module, form: type["FusedForm"]) -> bool:
    """Whether a parent may do the work of `module`, in place of calling it."""
    return isinstance(module, form) and not has_hooks(module) and module.is_intact()


class FusedForm(nn.Module):
    """A mixin whose `forward` runs `fused`, or the original code where the two would differ.

    Hooks, adapters and wrappers can arrive after the swap, so the choice is made on every call.
    """

    # Pasted classes spell the arguments in their own way.
    argument_names: tuple[str, ...]
    probed_settings: Settings = ()
    # A block's original code still calls its swapped children, so only attention loses a kernel.
    warns: bool = False

    def is_intact(self) -> bool:
        """Whether the module and its parts are still what the probe saw, free of hooks."""
        return has_settings(self, self.probed_settings)

    def takes(self, *arguments: Any) -> bool:
        """Whether `fused` computes what the original would for these arguments."""
        return bool(arguments[0].dim() == 3)

    def fused(self, *arguments: Any) -> Tensor:
        """The fused computation, with its arguments by position."""
        raise NotImplementedError

    def as_written(self, *args: Any, **kwargs: Any) -> Any:
        """The original code."""
        return super().forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        by_name = self.argument_names[len(args) :]
        arguments = (*args, *[kwargs.get(name) for name in by_name])
        x = arguments[0]
        if not isinstance(x, Tensor):
            return self.as_written(*args, **kwargs)
        reason = obstacle(x) if uses_kernels(x) else None
        if reason is None:
            if len(args) > len(self.argument_names) or any(n not in by_name for n in kwargs):
                reason = "a swapped module was given an argument that its probe did not cover"
            elif not self.is_intact():
                reason = "a swapped module has had hooks added inside it, or its settings changed"
            elif not self.takes(*arguments):
                reason = "a swapped module expects inputs of shape [batch, length, features]"
            else:
                return self.fused(*arguments)
        if self.warns and uses_kernels(x):
            warn_fallback(reason)
        return self.as_written(*args, **kwargs)
