"""What a compiled kernel uses, read from its cubin with the tools in Triton's wheel."""

import re
import subprocess
import tempfile
from functools import cached_property
from typing import Any

from triton import knobs

from fusedformer.kernels.runtime.backend import SHARED_MEMORY

# SASS mnemonic and PTX name, newest first.
_MATRIX_INSTRUCTIONS = {r"UTC\w*MMA": "tcgen05", "HGMMA": "wgmma", r"\bHMMA": "mma"}


class Binary:
    """One compiled variant of a kernel."""

    def __init__(self, compiled: Any) -> None:
        self.compiled = compiled
        self.name: str = compiled.metadata.name
        self.architecture: int = compiled.metadata.target.arch
        self.warps: int = compiled.metadata.num_warps
        self.shared_memory: int = compiled.metadata.shared

    def __repr__(self) -> str:
        return (
            f"<{self.name} for sm_{self.architecture}: {self.registers} registers, "
            f"{self.spilled_bytes} bytes spilled, {self.shared_memory} shared>"
        )

    def _inspect(self, tool: Any, flag: str) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.compiled.asm["cubin"])
            file.flush()
            command = [tool.path, flag, file.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    @cached_property
    def _usage(self) -> dict[str, int]:
        report = self._inspect(knobs.nvidia.cuobjdump, "-res-usage")
        return {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", report)}

    @cached_property
    def sass(self) -> str:
        return self._inspect(knobs.nvidia.nvdisasm, "-c")

    @property
    def registers(self) -> int:
        return self._usage["REG"]

    @property
    def spilled_bytes(self) -> int:
        """Stack per thread. Triton kernels have no other use for it."""
        return self._usage["STACK"]

    @property
    def spills_in_loops(self) -> int:
        """Spill instructions in the tensor-core loops, where they cost the most."""
        return sum("LDL" in op or "STL" in op for loop in self.matrix_loops for op in loop)

    @property
    def fits(self) -> bool:
        """Whether the card can launch it: enough shared memory, and no need for an allocator."""
        metadata = self.compiled.metadata
        return (
            self.shared_memory <= SHARED_MEMORY[self.architecture]
            and (getattr(metadata, "tmem_size", 0) or 0) <= 512
            and not metadata.global_scratch_size
        )

    def count(self, pattern: str) -> int:
        """How often the regular expression `pattern` occurs in the SASS."""
        return len(re.findall(pattern, self.sass))

    @property
    def matrix_instruction(self) -> str | None:
        return next((name for op, name in _MATRIX_INSTRUCTIONS.items() if self.count(op)), None)

    @property
    def widest_load(self) -> int:
        """Bits per thread of the widest load from global memory; TMA counts as 128."""
        if self.count(r"LDG\S*\.128|UTMALDG"):
            return 128
        return 64 if self.count(r"LDG\S*\.64") else 32

    @property
    def serialised(self) -> bool:
        """Whether ptxas gave up on pipelining wgmma, and waits for each one."""
        issued = self.count("HGMMA")
        return issued > 4 and self.count(r"HGMMA.*gsb0") == issued

    @cached_property
    def matrix_loops(self) -> list[list[str]]:
        """The instructions of each innermost loop that uses the tensor cores."""
        labels: dict[str, int] = {}
        code: list[str] = []
        loops: list[tuple[int, int]] = []
        for line in self.sass.splitlines():
            if label := re.match(r"\s*(\.L_x_\d+):", line):
                labels[label[1]] = len(code)
            elif instruction := re.match(r"\s*/\*[0-9a-f]+\*/\s+(.*?)\s*;", line):
                code.append(instruction[1])
                jump = re.search(r"BRA.*(\.L_x_\d+)", line)
                start = labels.get(jump[1]) if jump else None
                if start is not None and any("MMA" in op for op in code[start:]):
                    loops.append((start, len(code)))
        return [
            code[start:end]
            for start, end in loops
            if not any(start <= a and b < end for a, b in loops)
        ]
