"""What a compiled kernel uses, read from its cubin with the tools in Triton's wheel."""

import re
import subprocess
import tempfile
from functools import cached_property
from typing import Any, NamedTuple

from triton import knobs

from fusedformer.kernels.offline.sass import Listing
from fusedformer.kernels.runtime.backend import SHARED_MEMORY
from fusedformer.kernels.runtime.launch import ceil_div

# SASS mnemonic and PTX name, newest first.
_MATRIX_INSTRUCTIONS = {r"UTC\w*MMA": "tcgen05", "HGMMA": "wgmma", r"\bHMMA": "mma"}

_REGISTERS_PER_SM = 65536
_RESERVED_SHARED_BYTES = 1024  # What the driver adds to each program.
# The most warps and programs on one multiprocessor.
_RESIDENT = {80: (64, 32), 86: (48, 16), 89: (48, 24), 90: (64, 32), 100: (64, 32), 120: (48, 24)}


class Loop(NamedTuple):
    """The SASS of one step of an innermost loop that uses the tensor cores."""

    opcodes: list[str]

    def count(self, mnemonic: str) -> int:
        return sum(opcode.startswith(mnemonic) for opcode in self.opcodes)

    @property
    def instructions_per_score(self) -> float | None:
        """In attention a thread has a power of two of scores, and few other exponentials."""
        exponentials = self.count("MUFU.EX2")
        return len(self.opcodes) / 2 ** (exponentials.bit_length() - 1) if exponentials else None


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
        return sum(loop.count("LDL") + loop.count("STL") for loop in self.matrix_loops)

    @property
    def fits(self) -> bool:
        """Whether the GPU can launch it: enough shared memory, and no need for an allocator."""
        metadata = self.compiled.metadata
        return (
            self.shared_memory <= SHARED_MEMORY[self.architecture]
            and (getattr(metadata, "tmem_size", 0) or 0) <= 512
            and not metadata.global_scratch_size
        )

    @property
    def programs_per_sm(self) -> int:
        """How many programs fit one multiprocessor, by registers, shared memory and warps."""
        by_registers = _REGISTERS_PER_SM // (ceil_div(self.registers, 8) * 8 * 32 * self.warps)
        shared_per_sm = SHARED_MEMORY[self.architecture] + _RESERVED_SHARED_BYTES
        by_shared_memory = shared_per_sm // (self.shared_memory + _RESERVED_SHARED_BYTES)
        most_warps, most_programs = _RESIDENT[self.architecture]
        return min(by_registers, by_shared_memory, most_warps // self.warps, most_programs)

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
    def matrix_loops(self) -> list[Loop]:
        """The hot loops, in the order of the code."""
        listing = Listing(self.sass)
        opcodes = [instruction.opcode for instruction in listing.code]
        # After the last exit come only the retries of barrier waits, which jump back into the code.
        last_exit = max(index for index, opcode in enumerate(opcodes) if opcode == "EXIT")
        loops = [
            (start, index + 1)
            for index in range(last_exit)
            for start in listing.successors[index]
            if start <= index and any("MMA" in opcode for opcode in opcodes[start:index])
        ]
        return [
            Loop(opcodes[start:end])
            for start, end in loops
            if not any(start <= inner and inner_end < end for inner, inner_end in loops)
        ]
