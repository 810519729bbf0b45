"""The accuracy rule, and the error floor of each op."""

from fusedformer.kernels.accuracy.rule import Formula, Terms, Verdict, compare, judge, require

__all__ = ["Formula", "Terms", "Verdict", "compare", "judge", "require"]
