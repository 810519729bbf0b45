"""Every call into PyTorch's private API. Nothing private is looked up until it is called."""

from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

F = TypeVar("F", bound=Callable[..., Any])


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that its imports take."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def in_functorch_transform() -> bool:
    """Whether `torch.func.vmap`, `grad` or the like is running."""
    return torch._C._are_functorch_transforms_active()


def in_jit_trace() -> bool:
    return torch._C._is_tracing()


def in_forward_ad() -> bool:
    """Whether a `dual_level` is open, so that tensors may carry tangents."""
    return torch.autograd.forward_ad._current_level >= 0


def in_fake_mode() -> bool:
    """Whether new tensors are fake."""
    return torch._guards.active_fake_mode() is not None


def version_of(tensor: Tensor) -> int:
    """How often `tensor` or a view of it was modified in place. Inference tensors raise."""
    return tensor._version


@constant_when_compiled
def has_cuda_autocast_rule(op: str) -> bool:
    """Whether CUDA autocast changes the dtypes of `op`, such as `"aten::rms_norm"`."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op, "AutocastCUDA")


def builtin_sdpa() -> Callable[..., Tensor]:
    """PyTorch's own `scaled_dot_product_attention`, whatever was installed under that name."""
    return torch._C._nn.scaled_dot_product_attention


def linear_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`relu(F.linear(x, weight, bias))` for a matrix `x`, in one GEMM. It has no gradient."""
    return torch._addmm_activation(bias, x, weight.t())


def foreach_copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, in one launch."""
    torch._foreach_copy_(list(targets), list(sources))


def spin_device(cycles: int) -> None:
    """Keep the current CUDA stream busy."""
    torch.cuda._sleep(cycles)


def tree_leaves(tree: object) -> list[Any]:
    """What nested tuples, lists, dicts and model outputs hold."""
    return torch.utils._pytree.tree_leaves(tree)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """`tree` with `function` applied to each tensor in it."""
    return torch.utils._pytree.tree_map_only(Tensor, function, tree)


def nested_sizes(nested: Tensor) -> Tensor:
    """The shape of each sample of a strided nested tensor, as the rows of a CPU tensor."""
    return cast(Tensor, nested._nested_tensor_size())


def nested_view(buffer: Tensor, like: Tensor) -> Tensor:
    """View the flat `buffer` as a nested tensor with the layout of `like`."""
    strides, offsets = like._nested_tensor_strides(), like._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(buffer, nested_sizes(like), strides, offsets)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table of `module`'s parameters. An entry may be `None`."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The live table of `module`'s buffers."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """The live table of `module`'s children. An entry may be `None`."""
    return module._modules


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Whether `buffer` is in the state dict."""
    return buffer not in module._non_persistent_buffers_set


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` does more than run its class's `forward`."""
    every_module = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def module_call_code() -> CodeType:
    """The code that runs for each call of a module, whose local `self` is that module."""
    return nn.Module._call_impl.__code__
