"""A model before and after `swap`, called as its users call it, with no optimiser and no graph."""

import functools
import importlib
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.cases import architectures, reference
from fusedformer.benchmarks.cases.whole_model import Subject, sentences, swapped
from fusedformer.benchmarks.core.device import Call
from fusedformer.benchmarks.core.records import Case, Stage, Work
from fusedformer.benchmarks.core.spec import Accuracy, Candidate, Workload, dtype_of, ours
from fusedformer.benchmarks.core.timing import in_turn
from fusedformer.benchmarks.peers.optional import liger_model
from fusedformer.transformer.training import losses

Forward = Callable[[Any], Tensor]
"""Runs a model on one batch, and returns its loss in training, else its logits."""

STOCK = "stock"
OPTIONAL = (*architectures.OPTIONAL, "inputs", "loss")
WORDS = {
    "model": (*architectures.CLASSES, *reference.WORDS["model"], "nn.Transformer"),
    "mode": ("inference", "training", "decoding"),
    "inputs": ("padded", "changing"),
    "loss": ("fused",),
}

_DECODERS = architectures.PATCHED_BY_LIGER
_CHECKED_SIZES = {"layers": 2, "batch": 2, "length": 64}
# Coprime to the usual lengths, so that the steps come to every length in a scattered order.
_STRIDE = 37
_LENGTHS_PER_SAMPLE = 4


@dataclass(kw_only=True)
class _Swapped(Workload):
    """`Candidate.make` takes a model and returns it, changed. The weights are in `dtype`."""

    case: Case
    subject: Subject
    whole_model: bool = True

    def start(self, candidate: Candidate, stage: Stage) -> Call:
        case, device = self.case, self.subject.device
        model = candidate.make(self.subject.fresh().to(dtype_of(case)).train(stage == "training"))
        if case.word("mode") == "decoding":
            return _decoding(model, case, device)
        step = _train if stage == "training" else _infer
        return in_turn(
            functools.partial(step, model, _forward(case.changed(length=length), device))
            for length in _lengths(case)
        )

    def check(self, candidate: Candidate, stage: Stage) -> Accuracy | None:
        """On a few layers and tokens, as the oracle is in float64."""
        if candidate.name == STOCK:
            return None
        sizes = {name: min(self.case.size(name), most) for name, most in _CHECKED_SIZES.items()}
        case, device = self.case.changed(**sizes), self.subject.device
        forward = _forward(case, device)

        def run(model: Any) -> Tensor:
            model.training = case.word("loss") == "fused"  # Its layers keep dropout off.
            return forward(model)

        return Subject(case, device, _build).check(
            lambda model: run(candidate.make(model)),
            lambda model: run(architectures.with_eager_attention(model)),
        )


def workload(case: Case, device: torch.device) -> Workload:
    model, mode = case.word("model"), case.word("mode")
    if mode == "decoding" and model not in _DECODERS:
        raise ValueError(f"Expected one of {', '.join(_DECODERS)} for decoding, got {model}.")
    candidates = [
        ours("", functools.partial(swapped, loss=case.word("loss") == "fused"), replaces=STOCK),
        Candidate(STOCK, lambda model: model),
    ]
    if model in architectures.PATCHED_BY_LIGER:
        candidates.append(liger_model(model, device))
    stage: Stage = "training" if mode == "training" else "forward"
    rotation = min(len(_lengths(case)), _LENGTHS_PER_SAMPLE)
    subject = Subject(case, device, _build)
    return _Swapped({stage: Work()}, candidates, rotation=rotation, case=case, subject=subject)


def _build(case: Case) -> Any:
    if case.word("model") == "nn.Transformer":
        layers, width, heads, wide = case.sizes("layers", "width", "heads", "feed_forward")
        return nn.Transformer(width, heads, layers, layers, wide, batch_first=True)
    source = architectures if case.word("model") in architectures.CLASSES else reference
    return source.build_model(case)


def _lengths(case: Case) -> list[int]:
    """With changing inputs, every length from the case's down to half of it."""
    length = case.size("length")
    count = (length + 1) // 2 if case.word("inputs") == "changing" else 1
    return [length - index * _STRIDE % count for index in range(count)]


def _train(model: nn.Module, forward: Forward) -> None:
    forward(model).backward()
    model.zero_grad()


@torch.no_grad()
def _infer(model: nn.Module, forward: Forward) -> None:
    forward(model)


def _forward(case: Case, device: torch.device) -> Forward:
    batch, length, words = case.sizes("batch", "length", "vocabulary")
    name, training = case.word("model"), case.word("mode") == "training"
    padded = case.word("inputs") == "padded"
    tokens = sentences(batch, length, words, fill=0.75 if padded else 1.0).to(device)
    if name == "gpt":
        return lambda model: model(tokens, tokens)[1] if training else model(tokens)[0]
    if name == "encoder-decoder":
        return lambda model: losses.NaiveTranslationLoss(model)(tokens, tokens)
    if name == "nn.Transformer":
        return _transforming(case, device, training)
    if name == "vit":
        return _classifying(tokens, training)
    inputs: dict[str, Any] = {"input_ids": tokens}
    if padded:
        inputs["attention_mask"] = (tokens != 0).long()
    if training:
        inputs["labels"] = tokens
        if name == "qwen3" and not padded:
            return functools.partial(_without_cache, inputs)
    elif name == "t5":
        inputs["decoder_input_ids"] = tokens
    elif name in _DECODERS:
        inputs["logits_to_keep"] = 1
    return lambda model: model(**inputs)[0]


def _without_cache(inputs: dict[str, Any], model: Any) -> Tensor:
    """As under `Trainer`.

    The model would then look for packed sequences, and on a GPU without values find some. So with
    `sdpa` it is handed the mask that it would make: none. Eager attention needs its causal mask.
    """
    is_eager = model.config._attn_implementation == "eager"
    mask = None if is_eager else {"full_attention": None}
    loss: Tensor = model(**inputs, use_cache=False, attention_mask=mask)[0]
    return loss


def _transforming(case: Case, device: torch.device, training: bool) -> Forward:
    """`nn.Transformer` on embeddings, with a causal decoder."""
    x = torch.randn(case.sizes("batch", "length", "width"), device=device, dtype=dtype_of(case))
    causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=device).triu(1)

    def forward(model: Any) -> Tensor:
        states = x.to(model.encoder.norm.weight.dtype)
        out: Tensor = model(states, states, tgt_mask=causal, tgt_is_causal=True)
        return out.exp().mean() if training else out

    return forward


def _classifying(tokens: Tensor, training: bool) -> Forward:
    """A ViT on images that are a row of patches, one for each token."""
    (batch, length), side = tokens.shape, architectures.PATCH
    images = torch.randn(batch, 3, side, side * length, device=tokens.device)
    labels = tokens[:, 0] if training else None
    return lambda model: model(images, labels=labels, interpolate_pos_encoding=True)[0]


def _decoding(model: Any, case: Case, device: torch.device) -> Call:
    """One token a call, on a KV cache that starts at `length` and grows, as in `generate`."""
    batch, length, words = case.sizes("batch", "length", "vocabulary")
    cache = importlib.import_module("transformers").DynamicCache(config=model.config)
    prompt = sentences(batch, length, words, fill=1.0).to(device)
    inputs = itertools.chain([prompt], itertools.repeat(prompt[:, :1].contiguous()))
    # Later releases rename the argument, and the old name takes a detour through a warning.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return torch.no_grad()(lambda: model(next(inputs), **{name: cache}))
