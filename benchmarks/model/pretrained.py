"""A Hugging Face model, by its name or folder, with a random batch of the right kind."""

import importlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.core.device import Call
from fusedformer.benchmarks.core.records import DTYPES

_CHOICES = (
    "Give gpt, encoder-decoder, file.py:factory, package.module:factory, or the name or folder of "
    "a Hugging Face model."
)
_IMAGE_SIZE = 224  # For a model that takes any.
_IGNORED = -100  # The label that Transformers' losses skip.


def load_pretrained(
    name: str,
    device: torch.device,
    *,
    small: bool,
    batch: int | None = None,
    length: int | None = None,
    dtype: str | None = None,
) -> tuple[nn.Module, Call]:
    """The model in training mode. With `small`, the defaults suit the interpreter."""
    dtype = dtype or ("bf16" if device.type == "cuda" else "fp32")
    if dtype not in DTYPES:
        raise ValueError(f"Expected a dtype among {', '.join(DTYPES)}, got {dtype!r}.")
    model = _load(name, DTYPES[dtype]).to(device).train()
    inputs = _inputs(model, batch or (2 if small else 8), length, 16 if small else 512)
    inputs = {key: x.to(device) for key, x in inputs.items()}
    return model, lambda: model(**inputs)


def _load(name: str, dtype: torch.dtype) -> Any:
    try:
        library = importlib.import_module("transformers")
    except ModuleNotFoundError as error:
        raise ValueError(
            f"Cannot load {name!r} as a Hugging Face model without Transformers: "
            f"`pip install transformers`. {_CHOICES}"
        ) from error
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        config = library.AutoConfig.from_pretrained(source, trust_remote_code=False)
        config.use_cache = False
        saved_as = (config.architectures or ["AutoModel"])[0]
        kind = getattr(library, saved_as, library.AutoModel)
        # Where `kernels` is installed, Transformers would fetch code from the Hub and run it.
        return kind.from_pretrained(source, config=config, dtype=dtype, use_kernels=False)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"Cannot load {name!r}. {_CHOICES} Transformers says: {cause}") from error


def _positions(model: Any) -> int | None:
    positions: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions


def _inputs(model: Any, batch: int, length: int | None, usual_length: int) -> dict[str, Tensor]:
    config, kind = model.config, model.main_input_name
    generator = torch.Generator().manual_seed(0)
    is_joint = hasattr(config, "vision_config") and model.get_output_embeddings() is None
    if kind == "input_ids" and not is_joint:
        length = length or min(usual_length, _positions(model) or usual_length)
        return _text(model, batch, length, generator)
    if kind == "pixel_values" and hasattr(config, "num_channels"):
        if length:
            raise ValueError(f"{type(model).__name__} takes images. Leave out the length.")
        size = getattr(config, "image_size", _IMAGE_SIZE)
        shape = (batch, config.num_channels, *([size] * 2 if isinstance(size, int) else size))
        return {kind: torch.randn(shape, generator=generator).to(model.dtype)}
    raise ValueError(
        f"Cannot make a batch for {type(model).__name__}, which takes more than text or images. "
        "Write a function that returns the model and its inputs, and give file.py:factory."
    )


def _text(model: Any, batch: int, length: int, generator: torch.Generator) -> dict[str, Tensor]:
    """Decoders get full rows, as in pretraining. Encoders get rows padded by up to a half."""
    if length > (_positions(model) or length):
        raise ValueError(f"Expected a length of at most {_positions(model)}, got {length}.")
    words = model.config.get_text_config().vocab_size
    tokens = torch.randint(words, (batch, length), generator=generator)
    inputs, real = {"input_ids": tokens}, torch.ones_like(tokens, dtype=torch.bool)
    if model.config.is_encoder_decoder or not model.can_generate():
        lengths = torch.linspace(length, (length + 1) // 2, batch).long()
        real = torch.arange(length) < lengths[:, None]
        inputs["attention_mask"] = real.long()
    if model.get_output_embeddings() is not None:
        inputs["labels"] = tokens.masked_fill(~real, _IGNORED)
    elif model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    return inputs
