"""`fusedformer train`."""

import contextlib
import dataclasses
import os
import shlex
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from fusedformer.transformer.training.destination import Destination
    from fusedformer.transformer.training.loop import Evaluation
    from fusedformer.transformer.training.recipe import Architecture, Recipe
    from fusedformer.transformer.training.run import Run

_INTERRUPTED = 130


class Model(StrEnum):
    GPT = "gpt"
    ENCODER_DECODER = "encoder-decoder"


def _option(text: str) -> Any:
    return typer.Option(help=text, show_default=False)


def train(
    model: Annotated[Model, typer.Argument(help="Which reference model to train.")],
    data: Annotated[
        Path | None, _option("GPT: a UTF-8 text file. Default: Python's language reference.")
    ] = None,
    source: Annotated[
        Path | None, _option("Encoder-decoder: one sentence a line. Default: the copy task.")
    ] = None,
    target: Annotated[Path | None, _option("The translations of --source, line by line.")] = None,
    preset: Annotated[
        str | None,
        _option("GPT: tiny (default) or 10.8m. Encoder-decoder: tiny, small (for files) or base."),
    ] = None,
    steps: Annotated[int | None, _option("Steps in all. Default: the preset's.")] = None,
    batch_size: Annotated[int | None, _option("Rows a step, over all processes.")] = None,
    learning_rate: Annotated[float | None, _option("The rate, or its peak.")] = None,
    eval_every: Annotated[int | None, _option("Steps between evaluations.")] = None,
    eval_batches: Annotated[int | None, _option("Batches of each split to evaluate.")] = None,
    seed: Annotated[int | None, _option("Default: 1337.")] = None,
    rope: Annotated[bool, typer.Option("--rope", help="Use rotary positions.")] = False,
    naive: Annotated[bool, typer.Option("--naive", help="Run the naive PyTorch model.")] = False,
    bf16: Annotated[bool, typer.Option("--bf16", help="Use bfloat16 autocast.")] = False,
    device: Annotated[str | None, _option("cpu, cuda or cuda:N. Default: a GPU if any.")] = None,
    out: Annotated[
        Path | None, _option("A new checkpoint file. Default: MODEL.safetensors, or MODEL-2...")
    ] = None,
    resume: Annotated[Path | None, _option("Continue this checkpoint, and update it.")] = None,
) -> None:
    """Train a reference model on your text, or on a built-in task."""
    import torch

    from fusedformer.transformer.training.checkpoint import load_checkpoint
    from fusedformer.transformer.training.destination import Destination
    from fusedformer.transformer.training.processes import choose_device, process_group
    from fusedformer.transformer.training.run import Run

    architecture: Architecture = "gpt" if model is Model.GPT else "encoder-decoder"
    options = {
        "files": _files(architecture, data, source, target),
        "steps": steps,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "evaluate_every": eval_every,
        "evaluation_batches": eval_batches,
        "seed": seed,
    }
    given = {name: value for name, value in options.items() if value is not None}
    checkpoint = None if resume is None else load_checkpoint(resume)
    if checkpoint is None:
        recipe = _new_recipe(architecture, preset, rope, given)
    else:
        recipe = _resumed_recipe(checkpoint.recipe, architecture, preset, rope, given)
        if checkpoint.step >= recipe.steps:
            raise ValueError(
                f"{resume} has taken {checkpoint.step} steps already. To go on, pass a larger "
                "--steps."
            )
    destination = Destination(out, resume, default=Path(f"{architecture}.safetensors"))
    where = choose_device(device)
    with process_group(where):
        autocast = torch.bfloat16 if bf16 else None
        run = Run(recipe, where, naive=naive, autocast=autocast, resume=checkpoint)
        del checkpoint
        _train(run, destination, flags=" --naive" * naive + " --bf16" * bf16)


def _files(
    architecture: "Architecture", data: Path | None, source: Path | None, target: Path | None
) -> tuple[str, ...] | None:
    if architecture == "gpt" and (source or target):
        raise ValueError("--source and --target are for the encoder-decoder. Use --data FILE.")
    if architecture != "gpt" and (data or (source is None) != (target is None)):
        raise ValueError("The encoder-decoder takes two files: --source FILE --target FILE.")
    return tuple(str(path.absolute()) for path in (data, source, target) if path) or None


def _new_recipe(
    architecture: "Architecture", preset: str | None, rope: bool, given: dict[str, Any]
) -> "Recipe":
    from fusedformer.transformer.training.recipe import PRESETS

    presets = PRESETS[architecture]
    name = preset or ("small" if architecture != "gpt" and "files" in given else "tiny")
    if name.lower() not in presets:
        raise ValueError(f"Expected --preset to be one of {', '.join(presets)}, got {name!r}.")
    recipe = presets[name.lower()]
    shape = {**recipe.shape, "positions": "rope"} if rope else recipe.shape
    return dataclasses.replace(recipe, shape=shape, **given)


def _resumed_recipe(
    saved: "Recipe",
    architecture: "Architecture",
    preset: str | None,
    rope: bool,
    given: dict[str, Any],
) -> "Recipe":
    """The saved recipe. Its files may have moved and its end may move; the rest must agree."""
    if saved.architecture != architecture:
        raise ValueError(f"The checkpoint is of the {saved.architecture}, not the {architecture}.")
    was_rope = saved.shape.get("positions") == "rope"
    if (rope and not was_rope) or (
        preset and _new_recipe(architecture, preset, was_rope, {}).shape != saved.shape
    ):
        raise ValueError("The checkpoint holds another model. Leave out --preset and --rope.")
    for name, value in given.items():
        if name not in ("files", "steps") and value != getattr(saved, name):
            raise ValueError(
                f"The checkpoint was trained with {name} {getattr(saved, name)}, not {value}. "
                "Leave that option out, or start a new run."
            )
    return dataclasses.replace(saved, **given)


def _train(run: "Run", destination: "Destination", flags: str) -> None:
    """Train, and tell the user how it goes and what to do next."""
    from rich import progress

    from fusedformer.transformer.training import loop

    say = _say if run.rank == 0 else lambda text: None
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[speed]:,.0f} tokens/s"),
        progress.TimeRemainingColumn(),
        transient=True,
        disable=run.rank > 0 or not sys.stdout.isatty(),
    )
    task = bar.add_task("", total=run.recipe.steps, completed=run.step, speed=0)
    say(_introduction(run))
    with bar:
        end = loop.train(
            run,
            destination,
            on_evaluation=lambda evaluation: say(_describe(evaluation)),
            on_step=lambda now: bar.update(task, completed=now.step, speed=now.tokens_per_second),
        )
    speed = f"{end.tokens_per_second:,.0f} tokens/s"
    say(f"Took {end.seconds:.1f} s in all; the training steps ran at {speed}")
    architecture, name = run.recipe.architecture, shlex.quote(str(destination.path))
    if run.step < run.recipe.steps:
        say(f"Interrupted before step {run.step} and saved. To go on:")
        say(f"  fusedformer train {architecture} --resume {name}{flags}")
        raise typer.Exit(_INTERRUPTED)
    prompt = " --prompt TEXT" * (architecture == "encoder-decoder")
    say(f"Saved {destination.path}. Try it with: fusedformer generate {name}{prompt}")


def _say(text: str) -> None:
    """Print `text`. If its reader is gone, as `tee` is after Ctrl-C, go on on standard error."""
    try:
        print(text, flush=True)
    except OSError:
        with contextlib.suppress(OSError):
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
            sys.stdout.flush()


def _introduction(run: "Run") -> str:
    if run.naive:
        how = "the naive PyTorch path"
    elif run.device.type == "cuda":
        how = "the fused kernels"
    else:
        how = "the PyTorch path, as the Triton kernels need a GPU"
    where = "the CPU" if run.device.type == "cpu" else str(run.device)
    parameters = sum(parameter.numel() for parameter in run.model.parameters())
    processes = f", in {run.ranks} processes" * (run.ranks > 1)
    return (
        f"Training {parameters:,} parameters on {run.task.summary}\n"
        f"Running on {where}{processes}: {how}"
    )


def _describe(evaluation: "Evaluation") -> str:
    parts = [f"{name} loss {loss:.4f}" for name, loss in evaluation.losses.items()]
    if evaluation.exact_copies is not None:
        parts.append(f"exact copies {evaluation.exact_copies:.1%}")
    return f"step {evaluation.step}: {', '.join(parts)}"
