"""A run's state as one safetensors file, with a format version and a checksum.

The model's tensors have their state-dict keys, and the rest starts with `training.`.
"""

import dataclasses
import hashlib
import json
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
ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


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
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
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


def load_checkpoint(path: Path) -> Checkpoint:
    """Read `path`, or say what is wrong with it."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint file {path}. Check the path.")
    advice = "Use another copy, or train again."
    try:
        with torch.device("cpu"), safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata.get(_VERSION_KEY))
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"The checkpoint {path} is damaged, or is not a safetensors file ({error}). {advice}"
        ) from None
    if metadata.get("sha256") != _checksum(metadata.get("run", ""), tensors):
        raise ValueError(f"The checkpoint {path} is damaged: its checksum is wrong. {advice}")
    try:
        checkpoint = _decode(metadata["run"], tensors)
        _check_tensors(checkpoint)
    except (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError) as error:
        raise ValueError(
            f"The checkpoint {path} is damaged: its settings do not describe its tensors "
            f"({error}). {advice}"
        ) from None
    return checkpoint


def _decode(text: str, tensors: dict[str, Tensor]) -> Checkpoint:
    run = json.loads(text)
    recipe = Recipe(**{**run["recipe"], "files": tuple(run["recipe"]["files"])})
    step, vocabularies = run["step"], run["vocabularies"]
    if not isinstance(step, int) or step < 0:
        raise ValueError(f"the step is {step!r}")
    if not all(isinstance(symbol, str) for symbols in vocabularies for symbol in symbols):
        raise ValueError("a vocabulary holds something other than text")
    names = [name for name in tensors if name.startswith(_TRAINING)]
    training = {name.removeprefix(_TRAINING): tensors.pop(name) for name in names}
    return Checkpoint(recipe, vocabularies, run["digest"], step, tensors, training)


def _check_tensors(checkpoint: Checkpoint) -> None:
    """Compare them with those that the recipe makes, in no more time or memory than they took."""
    recipe, weights, training = checkpoint.recipe, checkpoint.weights, checkpoint.training
    # Even on the meta device each module takes time and memory.
    if recipe.attention_modules > len(weights):
        raise ValueError(f"{len(weights)} weights are too few for the shape {recipe.shape}")
    with torch.device("meta"):
        model = recipe.build(checkpoint.vocabularies)
    _check_shapes(weights, {name: x.shape for name, x in model.state_dict().items()})

    expected = {"batches": torch.get_rng_state().shape}
    for name, parameter in model.named_parameters():
        if f"step.{name}" in training:
            expected |= {f"{key}.{name}": parameter.shape for key in ADAM_STATE}
            expected[f"step.{name}"] = torch.Size()
    _check_shapes(training, expected)


def _check_shapes(tensors: Mapping[str, Tensor], expected: Mapping[str, torch.Size]) -> None:
    if missing := expected.keys() - tensors.keys():
        raise ValueError(f"{min(missing)} is missing")
    if extra := tensors.keys() - expected.keys():
        raise ValueError(f"{min(extra)} is not expected")
    for name, shape in expected.items():
        if tensors[name].shape != shape:
            raise ValueError(f"{name} is {list(tensors[name].shape)}, not {list(shape)}")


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
