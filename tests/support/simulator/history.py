"""What the Triton kernels of this process have done. Nothing is kept under `--no-values`."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Finding(NamedTuple):
    problem: str
    kernel: str


@dataclass
class History:
    kernels: list[str] = field(default_factory=list)  # A name for each launch, in order.
    findings: set[Finding] = field(default_factory=set)  # Tolerated ones included.
    multiplies: int = 0  # By the tensor cores.

    def clear(self):
        self.kernels.clear()
        self.findings.clear()
        self.multiplies = 0


history = History()
