"""A run's state as one safetensors file, with a format version and a checksum.

The model's tensors have their state-dict keys, and the rest starts with `training.`.
"""

import dataclasses
import hashlib
import itertools
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fusedformer.kernels.runtime.files import write_atomically
from fusedformer.transformer.models.encoder_decoder import EncoderDecoder
from fusedformer.transformer.models.gpt import GPT
from fusedformer.transformer.training.recipe import Recipe

FORMAT_VERSION = "1"
_VERSION_KEY = "fusedformer_checkpoint"
_TRAINING = "training."


class Checkpoint(NamedTuple):
    """A run before the step with index `step`. `digest` identifies its data."""

    recipe: Recipe
    vocabularies: list[list[str]]
    digest: str
    step: int
    weights: Mapping[str, Tensor]
    training: Mapping[str, Tensor]

    def model(self) -> GPT | EncoderDecoder:
        """The naive model with these weights, on the CPU. The random state is left alone."""
        with torch.random.fork_rng(devices=[]):
            model = self.recipe.build(self.vocabularies)
        model.load_state_dict(self.weights)
        return model


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write `path` atomically."""
    training = {_TRAINING + name: tensor for name, tensor in checkpoint.training.items()}
    # Copies, because safetensors refuses tied weights.
    tensors = {
        name: tensor.detach().to("cpu", copy=True).contiguous()
        for name, tensor in {**checkpoint.weights, **training}.items()
    }
    run = json.dumps(
        {
            "recipe": dataclasses.asdict(checkpoint.recipe),
            "vocabularies": checkpoint.vocabularies,
            "digest": checkpoint.digest,
            "step": checkpoint.step,
        }
    )
    metadata = {_VERSION_KEY: FORMAT_VERSION, "run": run, "sha256": _checksum(run, tensors)}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


class Destination:
    """Where a run saves: never over a file, other than its own or the one that it resumed."""

    def __init__(self, out: Path | None, resumed: Path | None, *, default: Path) -> None:
        self.path = out or resumed or default
        self._is_ours = resumed is not None and self.path.exists() and self.path.samefile(resumed)
        if out is not None and out.exists() and not self._is_ours:
            raise FileExistsError(
                f"{out} exists already. Choose another --out, or continue it with --resume."
            )
        try:  # Better to find out now than after the training.
            folder = next(parent for parent in self.path.absolute().parents if parent.exists())
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise OSError(
                f"Cannot write {self.path}: {error.strerror}. Choose another --out."
            ) from None

    def save(self, checkpoint: Checkpoint) -> None:
        """Write `path`. If the first save finds it taken, as by a run in parallel, number it."""
        if not self._is_ours:
            numbered = (self.path.with_stem(f"{self.path.stem}-{n}") for n in itertools.count(2))
            self.path = next(p for p in itertools.chain([self.path], numbered) if not p.exists())
        save_checkpoint(self.path, checkpoint)
        self._is_ours = True


def load_checkpoint(path: Path) -> Checkpoint:
    """Read `path`, or say what is wrong with it."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint file {path}. Check the path.")
    advice = "Use another copy, or train again."
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata.get(_VERSION_KEY))
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"The checkpoint {path} is damaged, or is not a safetensors file ({error}). {advice}"
        ) from None
    if metadata.get("sha256") != _checksum(metadata.get("run", ""), tensors):
        raise ValueError(f"The checkpoint {path} is damaged: its checksum is wrong. {advice}")
    run = json.loads(metadata["run"])
    recipe = Recipe(**{**run["recipe"], "files": tuple(run["recipe"]["files"])})
    names = [name for name in tensors if name.startswith(_TRAINING)]
    training = {name.removeprefix(_TRAINING): tensors.pop(name) for name in names}
    return Checkpoint(recipe, run["vocabularies"], run["digest"], run["step"], tensors, training)


def _check_version(path: Path, version: str | None) -> None:
    if version is None:
        raise ValueError(
            f"{path} is damaged, or is not a checkpoint of `fusedformer train`: it has no format "
            "version."
        )
    if version != FORMAT_VERSION:
        raise ValueError(
            f"Expected checkpoint format version {FORMAT_VERSION}, but {path} has {version!r}. "
            "Use the release of fusedformer that wrote it."
        )


def _checksum(run: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(run.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
