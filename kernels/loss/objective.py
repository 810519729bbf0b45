"""Which loss to compute, as plain values that an op can take."""

import math
from typing import NamedTuple

import torch

SCHEMA = (
    "SymInt ignored, float smoothing, bool divergence, ScalarType dtype, SymInt chunk_rows, "
    "float? logit_scale, float? softcap, float? z_loss, bool sums_in_bf16"
)


class Smoothing(NamedTuple):
    """A target distribution. Each row's loss is `constant - sum(target * log_softmax(logits))`."""

    on: float  # The label's share.
    off: float  # The share of each other class, but for one that may be excluded.
    constant: float


class Objective(NamedTuple):
    """The options of a loss, in the order of `SCHEMA`."""

    ignored: int  # Rows with this label do not count.
    smoothing: float
    divergence: bool  # The smoothed KL divergence, whose target excludes the class `ignored`.
    dtype: torch.dtype  # What the matrix products run in.
    chunk_rows: int  # 0 chooses.
    logit_scale: float | None = None
    softcap: float | None = None
    z_loss: float | None = None
    sums_in_bf16: bool = False  # But for the bias. See `chunks.may_sum_in_bf16`.

    def distribution(self, classes: int) -> Smoothing:
        """The target of a row."""
        share = self.smoothing
        if not self.divergence:
            return Smoothing(1.0 - share + share / classes, share / classes, 0.0)
        on, off = 1.0 - share, share / max(classes - 2, 1)
        masses = ((on, on), (share, off))
        return Smoothing(on, off, sum((m * math.log(each) for m, each in masses if m > 0.0), 0.0))

    @property
    def gradient_scale(self) -> float:
        """What the logits' gradient is stored times. In fp16, that of rare classes would vanish."""
        if self.dtype != torch.float16:
            return 1.0
        return 2.0**14 if self.z_loss is None else 2.0**8  # Only z-loss takes a gradient past 1.
