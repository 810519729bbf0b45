"""`fusedformer profile`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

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


def profile(
    model_name: Model = "gpt",
    batch: Batch = None,
    length: Length = None,
    dtype: Dtype = None,
    inference: Inference = False,
    backend: Backend = None,
    loss: Loss = False,
    without: Without = None,
    compile: Annotated[
        bool, Option("--compile", help="Also time both sides under torch.compile.")
    ] = False,
    output: Annotated[Path, Option(help="The folder for the page and the traces.")] = Path(),
    rows: Annotated[int, Option(min=1, help="How many modules and kernels to list.")] = 12,
    ncu: Annotated[
        str | None, Option(metavar="KERNEL", help="Run Nsight Compute on this kernel instead.")
    ] = None,
    under_ncu: Annotated[bool, Option("--under-ncu", hidden=True)] = False,
) -> None:
    """Say whether a model is faster after `swap`, and show where the time of one step goes."""
    from fusedformer.benchmarks.core.device import current_device
    from fusedformer.benchmarks.model.loading import load
    from fusedformer.benchmarks.profile import api, nsight
    from fusedformer.benchmarks.report.document import show, terminal

    console, device, options = terminal(), current_device(), swap_options(backend, loss, without)
    if ncu is not None:
        arguments = _as_arguments(
            batch=batch, length=length, dtype=dtype, inference=inference, backend=backend, loss=loss
        )
        arguments += [f"--without={part}" for part in without or ()]
        show(console, [f"Wrote {nsight.run_ncu([*arguments, '--', model_name], ncu, output)}"])
        return
    model, step = load(model_name, device, batch=batch, length=length, dtype=dtype)
    if under_ncu:
        names = nsight.step_under_ncu(model, step, device, inference, options)
        show(console, [f"fusedformer's kernels in this step: {', '.join(names) or 'none'}"])
        return
    name = re.sub(r"[^\w.-]+", "-", model_name)[-100:].strip("-.") or "profile"
    result = api.profile(
        model, step, inference=inference, compile=compile, folder=output, name=name, **options
    )
    show(console, result.parts(rows))


def _as_arguments(**options: object) -> list[str]:
    given = {name: value for name, value in options.items() if value}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]
