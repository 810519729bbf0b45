"""The arguments with which `check` and `profile` name a model, its step and its swap."""

from collections.abc import Sequence
from typing import Annotated, Literal

from typer import Argument, Option

_PARTS = ("attention", "norm", "rope", "blocks")

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="gpt or encoder-decoder; file.py:factory or package.module:factory, for a function "
        "that returns your model and its inputs; or a Hugging Face model's name or folder.",
    ),
]
Batch = Annotated[int | None, Option(min=1, help="Sequences in the batch.")]
Length = Annotated[int | None, Option(min=1, help="Tokens in a sequence.")]
Dtype = Annotated[
    Literal["bf16", "fp16", "fp32"] | None, Option(help="By default bf16 on a GPU, else fp32.")
]
Inference = Annotated[bool, Option("--inference", help="Evaluation mode, without gradients.")]
Backend = Annotated[
    Literal["auto", "triton"] | None, Option(help="triton never hands attention to PyTorch.")
]
Loss = Annotated[bool, Option("--loss", help="Also fuse the output projection with the loss.")]
Without = Annotated[
    list[str] | None,
    Option(metavar="PART", help=f"Do not swap one of {', '.join(_PARTS)}. May be repeated."),
]


def swap_options(
    backend: str | None = None, loss: bool = False, without: Sequence[str] | None = None
) -> dict[str, object]:
    """Only those that were given: without any, a factory's own swap stands."""
    if unknown := set(without or ()) - set(_PARTS):
        raise ValueError(f"--without takes one of {', '.join(_PARTS)}, got {unknown.pop()!r}.")
    given = {name: value for name, value in {"backend": backend, "loss": loss}.items() if value}
    return given | dict.fromkeys(without or (), False)
