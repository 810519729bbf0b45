"""A launch as a step of a plan: straight to Triton's launcher if we know it, else to the JIT."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.runtime import triton_compat
from fusedformer.kernels.runtime.language import tl
from fusedformer.kernels.runtime.launch import Launch, run_launch
from fusedformer.kernels.runtime.plans.sizes import Size
from fusedformer.kernels.runtime.plans.steps import Effect
from fusedformer.kernels.runtime.plans.values import ALIGNMENT, Values, concrete, map_leaves
from fusedformer.kernels.runtime.torch_compat import raw_stream_getter


def record_launch(values: Values, launch: Launch, device: torch.device) -> None:
    """Run `launch`, and write the step that does so again."""
    options = {name: _pinned(value) for name, value in launch.options.items()}
    launch = launch._replace(args=map_leaves(_pinned_if_constexpr, launch.args), options=options)
    arguments = map_leaves(_concrete_argument, launch.args)
    compiled = run_launch(launch._replace(grid=concrete(launch.grid), args=arguments), device)
    launcher = None if compiled is None else triton_compat.raw_launcher(compiled)
    if launcher is None or triton_compat.has_launch_hooks():
        step = _public_step(values, launch, device)
    else:
        values.script.require(triton_compat.no_launch_hooks(values.script.constant))
        step = _raw_step(values, launch, launcher, device)
    values.script.write(step, Effect.WORK)


def _pinned(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.pin() if isinstance(leaf, Size) else leaf, value)


def _pinned_if_constexpr(leaf: Any) -> Any:
    return tl.constexpr(_pinned(leaf.value)) if isinstance(leaf, tl.constexpr) else leaf


def _concrete_argument(leaf: Any) -> Any:
    if triton_compat.is_descriptor(leaf):
        return triton_compat.descriptor_like(leaf, *concrete(_operands(leaf)))
    return concrete(leaf)


def _operands(descriptor: Any) -> tuple[Any, ...]:
    """What changes in a TMA descriptor from call to call."""
    return descriptor.base, list(descriptor.shape), list(descriptor.strides)


def _descriptor(values: Values, descriptor: Any) -> str:
    constant = values.script.constant
    template = constant(triton_compat.descriptor_like(descriptor, None, [], []))
    operands = ", ".join(map(values.source, _operands(descriptor)))
    return f"{constant(triton_compat.descriptor_like)}({template}, {operands})"


def _public_step(values: Values, launch: Launch, device: torch.device) -> str:
    constant = values.script.constant

    def source(value: Any) -> str:
        if isinstance(value, tuple):
            maker = constant(type(value)) if hasattr(value, "_fields") else ""
            return f"{maker}({''.join(f'{source(member)}, ' for member in value)})"
        if triton_compat.is_descriptor(value):
            return _descriptor(values, value)
        return values.source(value) if isinstance(value, Tensor | Size) else constant(value)

    return f"{constant(run_launch)}({source(launch)}, {constant(device)})"


def _raw_step(
    values: Values, launch: Launch, launcher: triton_compat.RawLauncher, device: torch.device
) -> str:
    constant = values.script.constant
    constant(launcher.compiled)  # Triton unloads a kernel that nobody holds.
    grid = [values.source(size) for size in (*launch.grid, 1, 1)[:3]]
    stream = f"{constant(raw_stream_getter())}({device.index})"
    arguments = [
        _raw_argument(values, _pinned(value) if parameter.is_constexpr else value, parameter)
        for parameter, value in triton_compat.bind(launch.kernel, launch.args, launch.options)
    ]
    if launcher.takes_one_tuple:
        arguments = [f"({', '.join(arguments)},)"]
    operands = [*grid, stream, *map(constant, launcher.settings), *arguments]
    step = f"{constant(launcher.call)}({', '.join(operands)})"
    if torch.cuda.current_device() == device.index:
        return step
    return f"with {constant(torch.cuda.device)}({device.index}): {step}"


def _raw_argument(values: Values, value: Any, parameter: Any) -> str:
    """Source for a kernel argument, under guards that keep the compiled kernel the right one."""
    if isinstance(value, tuple):
        members = (_raw_argument(values, member, None) for member in value)
        return f"({''.join(f'{member}, ' for member in members)})"
    if triton_compat.is_descriptor(value):
        return _descriptor(values, value)
    if isinstance(value, Tensor):
        variable = values.variable(value)
        # An address, unlike a tensor, is not looked up in the driver.
        address = variable.number("data_ptr()", value.data_ptr())
        if variable.varies and not variable.is_fresh:
            (address % ALIGNMENT).pin()
        return address.source
    if isinstance(value, Size):
        triton_compat.specialisation(value, parameter)  # Its comparisons become the guards.
        return value.source
    # The launcher reads no compile-time value.
    return values.script.constant(value if isinstance(value, int | float) else None)
