"""Every call into PyTorch's private API. Nothing private is looked up until it is called."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from types import CodeType
from typing import Any, TypeVar, cast

import torch
from torch import _C, Tensor, cuda, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

F = TypeVar("F", bound=Callable[..., Any])
# As PyTorch shipped them. A wrapper that was there before us has other globals.
_CALL, _CALL_IMPL = (
    call if getattr(call, "__globals__", None) is vars(every_module) else None
    for call in (getattr(nn.Module, name, None) for name in ("__call__", "_call_impl"))
)


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that its imports take."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def in_functorch_transform() -> bool:
    """Whether `torch.func.vmap`, `grad` or the like is running, outside compiled code."""
    return not torch.compiler.is_compiling() and _C._are_functorch_transforms_active()


def in_jit_trace() -> bool:
    return not torch.compiler.is_compiling() and _C._is_tracing()


def in_forward_ad() -> bool:
    """Whether a `dual_level` is open, so that tensors may carry tangents."""
    return forward_ad._current_level >= 0 and not torch.compiler.is_compiling()


def in_fake_mode() -> bool:
    """Whether new tensors are fake."""
    return torch._guards.active_fake_mode() is not None


def is_examined_by_compiler() -> bool:
    """Whether the caller is `torch.compile` itself, looking at an input, and not traced code."""
    is_traced = torch.compiler.is_dynamo_compiling()
    return not is_traced and torch._guards.CompileContext.try_get() is not None


def in_last_backward() -> bool:
    """Whether the backward pass under way frees what was saved: it has no `retain_graph`."""
    return not _C._autograd._get_current_graph_task_keep_graph()


def is_intercepted() -> bool:
    """Whether a tracer, a transform or a dispatch mode expects to see every op."""
    return (
        _C._len_torch_dispatch_stack() > 0
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
    )


def has_saved_tensor_hooks() -> bool:
    """Whether checkpointing, offloading or the like handles what autograd saves."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def in_backward() -> bool:
    """Whether autograd's engine is running this code."""
    return _C._current_graph_task_id() != -1


def intercept_operators(
    run: Callable[[Any, dict[str, Any]], Any],
) -> contextlib.AbstractContextManager[Any]:
    """Call `run(operator, its arguments by name)` in place of each operator, in backward too."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Intercept(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Or the first call imports Dynamo, which takes seconds.

        def __torch_dispatch__(
            self, operator: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            names = (argument.name for argument in operator._schema.arguments)
            return run(operator, dict(zip(names, args, strict=False)) | (kwargs or {}))

    mode: Callable[[], contextlib.AbstractContextManager[Any]] = Intercept
    return mode()


def aliased_arguments(operator: Any) -> set[str]:
    """The names of the arguments that `operator` writes to, or returns a view of."""
    return {argument.name for argument in operator._schema.arguments if argument.alias_info}


def torch_settings() -> Hashable:
    """The state of PyTorch that decides what an op does. Every planned call pays for this."""
    return (
        is_intercepted(),
        _C.is_grad_enabled(),
        _C._is_any_autocast_enabled() and _autocast_settings(),
        _C._get_fp32_precision_getter("cuda", "matmul"),
        _C._get_deterministic_algorithms(),
        cuda._initialized and _C._cuda_getDevice(),
    )


def _autocast_settings() -> Hashable:
    on_cuda = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return on_cuda, torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")


def tensor_guard(
    tensors: Sequence[Tensor], shapes: list[list[int | None]], strides: list[list[int | None]]
) -> Callable[..., bool]:
    """A check that its arguments are distinct tensors like these. A size of None may be any.

    It compares type, dtype, device, `requires_grad` and dispatch keys, and holds no tensor.
    A tensor without strides, such as a nested one, would abort the process.
    """
    guards: Any = _C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = guards(
        *tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides
    ).check
    return check


def raw_stream_getter() -> Callable[[int], int]:
    """The function that gives a device's current stream, as the driver knows it."""
    return _C._cuda_getCurrentRawStream


def cuda_allocator() -> Callable[..., Tensor]:
    """`empty_strided(shape, strides, dtype)` on the current device, without the dispatcher."""
    allocate: Callable[..., Tensor] = cast(Any, _C._dynamo.guards)._empty_strided_cuda
    return allocate


def bare_function(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """The `apply` of a new `autograd.Function`, without the Python that `torch.func` needs."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    function._backward_cls.apply = backward
    return cast(Callable[..., Any], cast(Any, super(torch.autograd.Function, function)).apply)


def abandon_capture(device: torch.device, pool: tuple[int, int]) -> None:
    """Stop allocating from a failed capture's `pool`. PyTorch 2.11 goes on, and never frees it."""
    index = torch.cuda.current_device() if device.index is None else device.index
    with contextlib.suppress(RuntimeError):  # PyTorch has stopped by itself.
        _C._cuda_endAllocateToPool(index, pool)
        _C._cuda_releasePool(index, pool)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int | None:
    """How often `tensor` or a view of it was modified in place. Inference tensors do not count."""
    return None if tensor.is_inference() else tensor._version


@constant_when_compiled
def has_cuda_autocast_rule(op: str) -> bool:
    """Whether CUDA autocast changes the dtypes of `op`, such as `"aten::rms_norm"`."""
    return _C._dispatch_has_kernel_for_dispatch_key(op, "AutocastCUDA")


def builtin_sdpa() -> Callable[..., Tensor]:
    """PyTorch's own `scaled_dot_product_attention`, whatever was installed under that name."""
    return _C._nn.scaled_dot_product_attention


@constant_when_compiled
def in_sdpa_kernel_block() -> bool:
    """Whether `sdpa_kernel` is open. Unlike the switch of one backend, it sets all the flags."""
    return not (_C._get_overrideable_sdp_enabled() and _C._get_math_sdp_enabled())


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
    return nested._nested_tensor_size()


def nested_view(buffer: Tensor, like: Tensor) -> Tensor:
    """View the flat `buffer` as a nested tensor with the layout of `like`."""
    strides, offsets = like._nested_tensor_strides(), like._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(buffer, nested_sizes(like), strides, offsets)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table of `module`'s parameters. An entry may be `None`."""
    return module._parameters


def parameter_of(module: nn.Module, name: str) -> Any:
    """`getattr(module, name)`, at a fifth of the cost if that is a parameter."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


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
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    ):
        return True
    return "forward" in module.__dict__


def bare_child(owner: nn.Module, name: str) -> Any:
    """`owner.name`, if that is a child whose call only runs its class's `forward`. Else None."""
    child: Any = owner._modules.get(name)
    if child is None or name in owner.__dict__ or has_hooks(child):
        return None
    cls = type(child)
    if cls.__call__ is _CALL and cls._call_impl is _CALL_IMPL and child._compiled_call_impl is None:
        return child
    return None


def count_hooks(module: nn.Module) -> int:
    """How many hooks a call of `module` runs. A `forward` of the instance's own counts as one."""
    tables = (
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
        every_module._global_forward_pre_hooks,
        every_module._global_backward_hooks,
        every_module._global_backward_pre_hooks,
    )
    return len(forward_hooks(module)) + sum(map(len, tables)) + ("forward" in module.__dict__)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks that see the result of `module`: its own and the global ones."""
    return [*module._forward_hooks.values(), *every_module._global_forward_hooks.values()]


def module_call_code() -> CodeType:
    """The code that runs for each call of a module, whose local `self` is that module."""
    return nn.Module._call_impl.__code__


def undone_later(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, whose side effect a compiled checkpoint would take for a lasting one."""
    if not torch.compiler.is_dynamo_compiling():
        return function(*args)
    from torch._dynamo import utils

    return utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)
