"""`fusedformer check`."""

from typing import Annotated

from typer import Exit, Option

from fusedformer.cli.model_options import (
    Backend,
    Batch,
    Dtype,
    Inference,
    Length,
    Loss,
    Model,
    Without,
    swap_options,
)


def check(
    model_name: Model = "gpt",
    batch: Batch = None,
    length: Length = None,
    dtype: Dtype = None,
    inference: Inference = False,
    backend: Backend = None,
    loss: Loss = False,
    without: Without = None,
    max_seconds: Annotated[
        float, Option(min=0, help="Without a GPU, refuse a batch that would take longer.")
    ] = 120.0,
) -> None:
    """Check that a model gives the same results after `swap`, and that the kernels run."""
    from fusedformer.benchmarks.check import api
    from fusedformer.benchmarks.core.device import current_device
    from fusedformer.benchmarks.model.loading import load
    from fusedformer.benchmarks.report.document import show, terminal

    options = swap_options(backend, loss, without)
    model, step = load(model_name, current_device(), batch=batch, length=length, dtype=dtype)
    result = api.check(model, step, inference=inference, max_seconds=max_seconds, **options)
    show(terminal(), result.parts())
    if not result.ok:
        raise Exit(1)
