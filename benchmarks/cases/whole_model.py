"""What the model families share: fresh copies of one model, and checking a form of it."""

import copy
import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.core.records import Case, Options
from fusedformer.benchmarks.core.spec import Accuracy, dtype_of
from fusedformer.kernels.accuracy import judge
from fusedformer.transformer.execution import precision
from fusedformer.transformer.swap.api import swap

M = TypeVar("M", bound=nn.Module)

MODEL_DTYPES = ("bf16", "fp32")
TINY: Options = {"layers": 1, "width": 32, "heads": 2, "vocabulary": 19}
TINY |= {"batch": 2, "length": 8, "dtype": "fp32"}

_BEFORE_RELU = ("feed_forward.w_1.bias", "ffwd.net.0.bias", "linear1.bias")


class Subject:
    """A model, built on first use, of which every candidate gets its own copy.

    Its weights are fp32, and a case's 16-bit `dtype` is that of autocast.
    """

    def __init__(self, case: Case, device: torch.device, build: Callable[[Case], Any]) -> None:
        width, heads, words = case.sizes("width", "heads", "vocabulary")
        if width % heads or words < 3:
            raise ValueError(
                f"Expected heads to divide width, and a vocabulary of 3 or more, got {case.shape}."
            )
        self.device, self._build = device, functools.partial(build, case)
        self.autocast = None if case.word("dtype") == "fp32" else dtype_of(case)

    @functools.cached_property
    def _original(self) -> Any:
        with self.device:
            return self._build()

    def fresh(self) -> Any:
        return copy.deepcopy(self._original)

    def precision(self) -> AbstractContextManager[object]:
        return precision(self.device, self.autocast)

    def check(self, form: Callable[[Any], Tensor], naive: Callable[[Any], Tensor]) -> Accuracy:
        """Judge what `form` makes of a fresh model, and all gradients, with dropout off."""
        (out, gradients), rough, exact = (
            self._evaluate(*pair)
            for pair in ((form, torch.float32), (naive, torch.float32), (naive, torch.float64))
        )
        # A loss is a log-sum-exp less a logit, each of about its size, summed and then divided.
        terms = None if out.ndim else 4 * exact[0]
        dtype = self.autocast or torch.float32
        verdicts = [judge("output", out, rough[0], exact[0], terms=terms, dtype=dtype)]
        if len(exact[1]):
            verdicts.append(judge("gradients", gradients, rough[1], exact[1], gradient=True))
        return Accuracy.worst(verdicts)

    def _evaluate(self, form: Callable[[Any], Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        model = self.fresh().eval().to(dtype)
        for name, bias in model.named_parameters():
            # An input that rounding moves across a ReLU's kink changes a gradient by far more than
            # any rounding error. So half the units are made to be on, and half to be off.
            if name.endswith(_BEFORE_RELU):
                bias.data[0::2], bias.data[1::2] = 4.0, -4.0
        with self.precision():
            out = form(model)
        if not out.requires_grad:
            return out, torch.empty(0)
        # Values that bf16 holds exactly, so that every dtype gets the same gradient.
        incoming = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
        gradients = torch.autograd.grad(
            out, list(model.parameters()), incoming.to(out), materialize_grads=True
        )
        return out.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def swapped(model: M, *, strict: bool = True, **options: Any) -> M:
    swap(model, strict=strict, **options)
    return model


def sentences(batch: int, length: int, words: int, fill: float) -> Tensor:
    """Random tokens on the CPU, padded on the right with 0. On average `fill` of them are real."""
    shortest = min(length, max(2, math.ceil((2 * fill - 1) * length)))
    lengths = torch.randint(shortest, length + 1, (batch, 1))
    return torch.randint(1, words, (batch, length)) * (torch.arange(length) < lengths)
