"""A Hugging Face model, by its name or folder, with a random batch of the right kind."""

import importlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.core.device import Call
from fusedformer.benchmarks.core.records import DTYPES

_TARGETS = (
    "Give gpt, encoder-decoder, file.py:factory, package.module:factory, or the name or folder of "
    "a Hugging Face model."
)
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
    batch = batch or (2 if small else 8)
    length = length or min(16 if small else 512, _positions(model) or 512)
    inputs = {key: x.to(device) for key, x in _inputs(model, batch, length).items()}
    return model, lambda: model(**inputs)


def _load(name: str, dtype: torch.dtype) -> Any:
    try:
        library = importlib.import_module("transformers")
    except ModuleNotFoundError as error:
        raise ValueError(
            f"Cannot load {name!r} as a Hugging Face model without Transformers: "
            f"`pip install transformers`. {_TARGETS}"
        ) from error
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        config = library.AutoConfig.from_pretrained(source, trust_remote_code=False)
        config.use_cache = False
        saved_as = (config.architectures or ["AutoModel"])[0]
        kind = getattr(library, saved_as, library.AutoModel)
        return kind.from_pretrained(source, config=config, dtype=dtype)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"Cannot load {name!r}. {_TARGETS} Transformers says: {cause}") from error


def _positions(model: Any) -> int | None:
    positions: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions


def _inputs(model: Any, batch: int, length: int) -> dict[str, Tensor]:
    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "input_ids":
        return _text(model, batch, length, generator)
    if model.main_input_name == "pixel_values" and isinstance(
        getattr(config, "image_size", 0), int
    ):
        shape = (batch, config.num_channels, config.image_size, config.image_size)
        return {"pixel_values": torch.randn(shape, generator=generator).to(model.dtype)}
    raise ValueError(
        f"Cannot make a batch for {type(model).__name__}, which takes {model.main_input_name}. "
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
