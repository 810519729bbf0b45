"""From launcher to PyTorch op.

A registered op costs about 20 microseconds more per forward and backward than a plain
`autograd.Function`, so eager calls go straight to the launcher, and only tracing sees the op.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fusedformer.kernels.runtime.context import no_grad, one_step
from fusedformer.kernels.runtime.plans.cache import planned
from fusedformer.kernels.runtime.plans.signature import PLAIN_TENSORS
from fusedformer.kernels.runtime.torch_compat import bare_function

P = ParamSpec("P")
R = TypeVar("R")


def is_traced(first: object) -> bool:
    """Whether a call is compiled, or made on a fake, functional or other wrapper tensor."""
    return is_compiling() or type(first) not in PLAIN_TENSORS


def _register(
    name: str,
    launcher: Callable[..., Any],
    allocate: Callable[..., Any],
    schema: str | None,
    mutates: Sequence[str] = (),
) -> Any:
    name = f"fusedformer::{name}"
    op = torch.library.custom_op(name, planned(launcher), mutates_args=mutates, schema=schema)
    op.register_fake(allocate)
    return op


def _planned_as(launcher: Callable[P, R], call: Callable[..., Any]) -> Callable[P, R]:
    return planned(functools.wraps(launcher)(call))


def opaque(
    name: str,
    launcher: Callable[P, R],
    allocate: Callable[..., R],
    schema: str | None = None,
    *,
    mutates: Sequence[str] = (),
) -> Callable[P, R]:
    """Make `launcher` traceable as `torch.ops.fusedformer.<name>`, without a gradient.

    `launcher` is annotated as `torch.library.custom_op` requires, unless `schema` is given. It
    takes a tensor first and returns fresh tensors. `allocate` takes the same arguments and returns
    them uninitialised, with the same strides; it must not branch on sizes, which may be symbolic.
    A launcher that writes into the arguments named in `mutates` returns None.
    Pass arguments by position. `launcher` is `planned`, so it must meet what that asks.
    """
    run = cast(Callable[..., Any], launcher)
    op = _register(name, run, allocate, schema, mutates)

    def call(*args: Any) -> Any:
        return op(*args) if is_traced(args[0]) else run(*args)

    return _planned_as(launcher, call)


def differentiable(
    name: str,
    launcher: Callable[P, R],
    allocate: Callable[..., R],
    save: Callable[[Any, tuple[Any, ...], Any], None],
    backward: Callable[..., tuple[Tensor | None, ...]],
    schema: str | None = None,
) -> Callable[P, R]:
    """Like `opaque`, with a gradient.

    `save(ctx, inputs, output)` and `backward(ctx, *gradients)` are those of
    `torch.library.register_autograd`. `backward` launches its kernels through an `opaque` op, or
    returns `naive_gradients` when gradient mode is on, which means a second derivative is wanted.
    """
    run = cast(Callable[..., Any], launcher)
    op = _register(name, run, allocate, schema)
    op.register_autograd(
        backward, setup_context=lambda ctx, inputs, output: save(ctx, inputs, output)
    )

    # The launcher runs ahead of the Function, where the plan of the public op can take it in.
    def forward(ctx: Any, *args: Any) -> Any:
        output = args[-1][0]
        save(ctx, args[:-1], output)
        return output

    def backward_of_all(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        return (*backward(ctx, *gradients), None)

    # It makes its last argument, which is hidden in a tuple, the op's output for the others.
    attach = one_step(bare_function(f"fused_{name}", forward, backward_of_all))

    def call(*args: Any) -> Any:
        if is_traced(args[0]):
            return op(*args)
        if torch.is_grad_enabled():
            for arg in args:
                if isinstance(arg, Tensor) and arg.requires_grad:
                    with no_grad():
                        output = run(*args)
                    return attach(*args, (output,))
        return run(*args)

    return _planned_as(launcher, call)


def naive_gradients(
    formula: Callable[..., Tensor | Sequence[Tensor | None]],
    inputs: Sequence[Tensor | None],
    gradients: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradient of `formula(*inputs)` for each input, itself differentiable."""
    # A view gives each argument a node of its own, even where one tensor is passed twice.
    inputs = [None if x is None else x.view_as(x) for x in inputs]
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    with torch.autocast("cuda" if wanted[0].is_cuda else "cpu", enabled=False):
        result = formula(*inputs)
    outputs = [result] if isinstance(result, Tensor) else result
    pairs = [
        (y, g)
        for y, g in zip(outputs, gradients, strict=True)
        if g is not None and y is not None and y.requires_grad
    ]
    found = iter(
        torch.autograd.grad(
            [y for y, _ in pairs],
            wanted,
            [g.to(y.dtype) for y, g in pairs],
            create_graph=True,
            allow_unused=True,
        )
    )
    return [next(found) if x is not None and x.requires_grad else None for x in inputs]
