"""The hazard checks fire on listings that have the known faults, and on no repaired one."""

import pytest

from fusedformer.kernels.offline import hazards

DESCRIPTORS = "UMOV UR4, 0x400; UMOV UR5, 0x40; UMOV UR6, 0x800; UMOV UR7, 0x40"
FROM_REGISTERS = "HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"
FROM_SHARED = "HGMMA.64x64x16.F32.BF16 R56, gdesc[UR4], R56, gsb0"
WAIT, WAIT_FOR_ALL_BUT_ONE = (f"WARPGROUP.DEPBAR.LE gsb0, 0x{left}" for left in (0, 1))
BARRIER = "BAR.SYNC.DEFER_BLOCKING 0x0"


def kinds(*program, warps=4):
    """Lay the instructions and labels out as nvdisasm does, and search them."""
    lines = [line.strip() for part in program for line in part.split(";")]
    sass = "\n".join(
        line if line.endswith(":") else f"        /*{16 * index:04x}*/   {line} ;"
        for index, line in enumerate([*lines, "EXIT"])
    )
    return [hazard.kind for hazard in hazards.find_hazards(sass, warps)]


@pytest.mark.parametrize(
    "write",
    [
        "MOV R11, R3",
        "LDS.128 R8, [R2]",
        "IMAD.WIDE R7, R1, R2, R4",
        "SHFL.BFLY PT, R9, R1, 0x1, 0x1f",
    ],
)
def test_an_operand_is_overwritten_before_the_wait(write):
    assert kinds(DESCRIPTORS, FROM_REGISTERS, write, WAIT) == [hazards.OPERAND_OVERWRITTEN]
    assert kinds(DESCRIPTORS, FROM_REGISTERS, WAIT, write) == []


@pytest.mark.parametrize(
    "other", ["MOV R12, R8", "STG.E desc[UR4][R8.64], R9", "FSETP.GT P0, PT, R8"]
)
def test_an_operand_in_flight_may_be_read(other):
    assert kinds(DESCRIPTORS, FROM_REGISTERS, other, WAIT) == []


def test_a_wait_covers_only_the_groups_that_it_does_not_leave():
    ending = [WAIT_FOR_ALL_BUT_ONE, "MOV R8, RZ", WAIT]
    assert kinds(DESCRIPTORS, FROM_SHARED, FROM_REGISTERS, *ending) == [hazards.OPERAND_OVERWRITTEN]
    assert kinds(DESCRIPTORS, FROM_REGISTERS, FROM_SHARED, *ending) == []


def test_an_operand_is_overwritten_by_the_next_turn_of_a_loop():
    loop = [".L_x_0:", "LDSM.16.M88.4 R8, [R2]", FROM_REGISTERS]
    again = "@P0 BRA `(.L_x_0)"
    assert kinds(DESCRIPTORS, *loop, again, WAIT) == [hazards.OPERAND_OVERWRITTEN]
    assert kinds(DESCRIPTORS, *loop, WAIT, again) == []


def test_a_descriptor_is_not_written():
    right_operand = "UMOV UR6, 0x800; UMOV UR7, 0x40"
    assert kinds(right_operand, FROM_SHARED, WAIT) == [hazards.UNWRITTEN_UNIFORM]
    assert kinds(right_operand, FROM_REGISTERS, WAIT) == []


def test_a_descriptor_is_computed_from_a_register_that_one_path_skips():
    skip, write = "@P0 BRA `(.L_x_0)", "R2UR UR9, R1"
    use = [".L_x_0:", "UIADD3 UR4, UR9, 0x2, URZ", FROM_SHARED, WAIT]
    assert kinds(DESCRIPTORS, skip, write, *use) == [hazards.UNWRITTEN_UNIFORM]
    assert kinds(DESCRIPTORS, write, skip, *use) == []


def test_a_uniform_result_may_follow_a_predicate():
    assert kinds(DESCRIPTORS, "ULOP3.LUT UP1, UR9, UR4, 0x2, URZ, 0xc0", FROM_SHARED, WAIT) == []


def test_two_warpgroups_refill_after_a_barrier_that_came_before_the_wait():
    early_barrier = [DESCRIPTORS, FROM_SHARED, BARRIER, WAIT]
    refill = "LDGSTS.E.128 [R2], desc[UR4][R4.64]"
    assert kinds(*early_barrier, refill, warps=8) == [hazards.EARLY_REFILL]
    assert kinds(*early_barrier, BARRIER, refill, warps=8) == []
    assert kinds(*early_barrier, refill, warps=4) == []
    assert kinds(DESCRIPTORS, FROM_SHARED, WAIT, refill, warps=8) == []
