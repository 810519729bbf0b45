"""Searches sm_90 SASS for the known ways in which wgmma is miscompiled.

Two of the three are ptxas's doing, so the PTX is right and only the machine code shows them. The
numbers are those of the reports in triton-lang/triton.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fusedformer.kernels.offline.sass import Instruction, Listing, registers_from

OPERAND_OVERWRITTEN = "overwrites a register that a wgmma in flight reads"  # 9433, 11781
UNWRITTEN_UNIFORM = "reads a uniform register that some path has not written"  # 11366
EARLY_REFILL = "refills shared memory that another warpgroup's wgmma may read"  # 11047

_WARPGROUP = 4
_MOST_GROUPS = 8  # More than any wait leaves in flight. Counting no further lets a search end.


class Hazard(NamedTuple):
    kind: str
    instruction: str


def find_hazards(sass: str, warps: int) -> list[Hazard]:
    """The hazards in the listing of a kernel that runs with `warps`."""
    if "HGMMA" not in sass:
        return []
    listing = Listing(sass)
    hazards = {*_overwritten_operands(listing), *_unwritten_uniforms(listing)}
    # Specialised warpgroups have buffers of their own, and order their accesses with mbarriers.
    if warps > _WARPGROUP and "USETMAXREG" not in sass:
        hazards.update(_early_refills(listing))
    return sorted(hazards)


def _is_wgmma(instruction: Instruction) -> bool:
    return instruction.opcode.startswith("HGMMA")


def _ends_group(instruction: Instruction) -> bool:
    return _is_wgmma(instruction) and "gsb0" in instruction.operands


def _left_operand(wgmma: Instruction) -> set[str]:
    """Its registers; none if it is in shared memory."""
    return registers_from(wgmma.operands[1].partition(".")[0], 4)


def _is_barrier(instruction: Instruction) -> bool:
    return instruction.opcode.startswith("BAR")


class _Progress(NamedTuple):
    """What has happened on one path since a wgmma was issued."""

    groups: int = 0  # That have ended, its own included.
    is_awaited: bool = False
    passed_barrier: bool = False

    def after(self, instruction: Instruction) -> "_Progress":
        if _ends_group(instruction) and not self.is_awaited:
            return self._replace(groups=min(self.groups + 1, _MOST_GROUPS))
        if instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            left_in_flight = int(instruction.operands[1], 16)
            return self._replace(is_awaited=self.is_awaited or self.groups > left_in_flight)
        return self._replace(passed_barrier=True) if _is_barrier(instruction) else self


def _after_wgmma(listing: Listing, start: int) -> Iterator[tuple[Instruction, _Progress]]:
    """What can run between the wgmma at `start` and the first barrier after its wait."""
    pending = [(start, _Progress())]
    seen = set(pending)
    while pending:
        index, progress = pending.pop()
        instruction = listing.code[index]
        if progress.is_awaited and _is_barrier(instruction):
            continue
        yield instruction, progress
        progress = progress.after(instruction)
        states = {(successor, progress) for successor in listing.successors[index]}
        pending.extend(states - seen)
        seen |= states


def _overwritten_operands(listing: Listing) -> Iterator[Hazard]:
    for start, wgmma in enumerate(listing.code):
        if _is_wgmma(wgmma) and (operand := _left_operand(wgmma)):
            for instruction, progress in _after_wgmma(listing, start):
                if not progress.is_awaited and instruction.written & operand:
                    yield Hazard(OPERAND_OVERWRITTEN, str(instruction))


def _early_refills(listing: Listing) -> Iterator[Hazard]:
    """Triton takes any barrier after a wgmma to end its reads, though only one after the wait does.

    With no barrier in between, Triton has seen the copy and found it to go to another buffer. Only
    cp.async counts: a listing has no addresses, and ordinary stores mostly go to scratch buffers.
    """
    for start, wgmma in enumerate(listing.code):
        if _is_wgmma(wgmma):
            for instruction, progress in _after_wgmma(listing, start):
                is_copy = instruction.opcode.startswith("LDGSTS")
                if is_copy and progress.passed_barrier and progress.is_awaited:
                    yield Hazard(EARLY_REFILL, str(instruction))


def _unwritten_uniforms(listing: Listing) -> Iterator[Hazard]:
    for index, written in _uniforms_written_on_every_path(listing).items():
        if not _uniforms_read(listing.code[index]) <= written:
            yield Hazard(UNWRITTEN_UNIFORM, str(listing.code[index]))


def _uniforms_written(instruction: Instruction) -> set[str]:
    return {name for name in instruction.written if name.startswith("UR")}


def _uniforms_written_on_every_path(listing: Listing) -> dict[int, set[str]]:
    """For each instruction that can be reached."""
    results = [_uniforms_written(instruction) for instruction in listing.code]
    before: dict[int, set[str]] = {0: set()}
    pending = [0]
    while pending:
        index = pending.pop()
        after = before[index] | results[index]
        for successor in listing.successors[index]:
            if successor not in before or not before[successor] <= after:
                before[successor] = before.get(successor, after) & after
                pending.append(successor)
    return before


def _uniforms_read(instruction: Instruction) -> set[str]:
    named = re.findall(r"UR\d+", " ".join(instruction.operands))
    if not _is_wgmma(instruction):
        return set(named[1:] if _uniforms_written(instruction) else named)
    # The descriptor takes four registers: two for the left operand, then two for the right.
    unused = registers_from(named[0], 2) if _left_operand(instruction) else set()
    return registers_from(named[0], 4) - unused
