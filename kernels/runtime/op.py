"""From launcher to PyTorch op.

A registered op costs about 20 microseconds more per forward and backward than a plain
`autograd.Function`, so eager calls go straight to the launcher, and only tracing sees the op.
"""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from fusedformer.kernels.runtime.context import no_grad, one_step
from fusedformer.kernels.runtime.plans.cache import planned
from fusedformer.kernels.runtime.plans.signature import PLAIN_TENSORS
from fusedformer.kernels.runtime.torch_compat import apply_function

P = ParamSpec("P")
R = TypeVar("R")


def is_traced(first: object) -> bool:
    """Whether a call is compiled, or made on a fake, functional or other wrapper tensor."""
    return torch.compiler.is_compiling() or type(first) not in PLAIN_TENSORS


def _register(
    name: str,
    launcher: Callable[..., Any],
    allocate: Callable[..., Any],
    schema: str | None,
    mutates: Sequence[str] = (),
) -> Any:
    name = f"fusedformer::{name}"
    op = torch.library.custom_op(name, launcher, mutates_args=mutates, schema=schema)
    op.register_fake(allocate)
    return op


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
    run = cast(Callable[..., Any], planned(launcher))
    op = _register(name, run, allocate, schema, mutates)

    def call(*args: Any) -> Any:
        return op(*args) if is_traced(args[0]) else run(*args)

    return cast(Callable[P, R], call)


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
    run = cast(Callable[..., Any], planned(launcher))
    op = _register(name, run, allocate, schema)
    op.register_autograd(
        backward, setup_context=lambda ctx, inputs, output: save(ctx, inputs, output)
    )

    # The launcher runs ahead of the Function, where the plan of the public op can take it in.
    def forward(ctx: Any, *args: Any) -> Any:
        output = args[-1][0]
        save(ctx, args[:-1], output)
        return output

    methods = {
        "forward": staticmethod(forward),
        "backward": staticmethod(lambda ctx, *gradients: (*backward(ctx, *gradients), None)),
    }
    function: Any = type(f"fused_{name}", (torch.autograd.Function,), methods)

    @one_step
    def attach(*args: Any) -> Any:
        """Make the last argument, which is hidden in a tuple, the op's output for the others."""
        return apply_function(function, args)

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

    return cast(Callable[P, R], call)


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
