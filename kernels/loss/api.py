"""`linear_cross_entropy` and `linear_smoothed_kl`."""

from fusedformer.kernels.reference.loss import linear_cross_entropy, linear_smoothed_kl

__all__ = ["linear_cross_entropy", "linear_smoothed_kl"]
