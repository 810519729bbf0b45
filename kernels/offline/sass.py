"""nvdisasm's listing of a kernel, as instructions and the jumps between them."""

import re
from typing import NamedTuple

_LABEL = r"\.L_x_\d+"
_INSTRUCTION = re.compile(
    r"\s*/\*(?P<address>[0-9a-f]+)\*/\s+(?P<guard>@!?U?P\w+\s+)?(?P<opcode>[\w.]+)(?P<rest>.*?);"
)
_PREDICATE = re.compile(r"!?U?P\w")
# Their first register is read, not written.
_WITHOUT_RESULT = re.compile(r"ST|RED\.|BAR|BRA|BRX|LDGSTS|UTMA|UBLK|WARPSYNC|NANOSLEEP")
# They write a predicate, and then a register.
_PREDICATE_FIRST = re.compile(r"SHFL|U?LOP3|ATOM|ELECT|R2UR")


class Instruction(NamedTuple):
    address: str
    is_guarded: bool
    opcode: str
    operands: list[str]

    def __str__(self) -> str:
        return f"0x{self.address}: {self.opcode} {', '.join(self.operands)}"

    @property
    def written(self) -> set[str]:
        """The registers that it writes, uniform ones included, such as `{"R4", "R5"}`."""
        results = self.operands
        if _PREDICATE_FIRST.match(self.opcode):
            results = [operand for operand in results if not _PREDICATE.fullmatch(operand)]
        if not results or _WITHOUT_RESULT.match(self.opcode):
            return set()
        return registers_from(results[0], self._result_words)

    @property
    def _result_words(self) -> int:
        if shape := re.match(r"HGMMA\.64x(\d+)", self.opcode):
            return int(shape[1]) // 2
        if matrices := re.fullmatch(r"LDSM.*\.(\d)", self.opcode):
            return int(matrices[1])
        if re.search(r"^HMMA|\.128", self.opcode):
            return 4
        return 2 if re.search(r"\.64|WIDE|^CS2R$", self.opcode) else 1


def registers_from(first: str, count: int) -> set[str]:
    """`count` registers in a row. Empty if the operand `first` is no numbered register."""
    if match := re.fullmatch(r"(U?R)(\d+)", first):
        return {f"{match[1]}{int(match[2]) + step}" for step in range(count)}
    return set()


class Listing:
    """`successors[i]` has the indices of the instructions that can follow `code[i]`."""

    def __init__(self, sass: str) -> None:
        self.code: list[Instruction] = []
        self._labels: dict[str, int] = {}
        for line in sass.splitlines():
            if label := re.match(rf"\s*({_LABEL}):", line):
                self._labels[label[1]] = len(self.code)
            elif match := _INSTRUCTION.match(line):
                operands = [operand.strip() for operand in match["rest"].split(",")]
                guarded = match["guard"] is not None
                self.code.append(Instruction(match["address"], guarded, match["opcode"], operands))
        self.successors = [self._successors(index) for index in range(len(self.code))]

    def _successors(self, index: int) -> list[int]:
        instruction = self.code[index]
        targets, may_go_on = [], True
        if instruction.opcode.startswith(("BRA", "BRX")):
            labels = re.findall(_LABEL, " ".join(instruction.operands))
            targets = [self._labels[label] for label in labels]
            has_condition = re.match(r"!?U?P\d|~?UR", instruction.operands[0]) is not None
            may_go_on = instruction.is_guarded or has_condition or "DIV" in instruction.opcode
        elif instruction.opcode == "EXIT":
            may_go_on = instruction.is_guarded
        if may_go_on:
            targets.append(index + 1)
        return [target for target in targets if target < len(self.code)]
