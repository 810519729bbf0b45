"""What the Hopper kernels compile to."""

import functools
import importlib.util
import inspect
import re
import sys

import pytest

from fusedformer.benchmarks.cases.configurations import HOPPER
from fusedformer.kernels.attention.hopper import forward
from fusedformer.kernels.offline.compiler import compile_launch, dry_run
from fusedformer.kernels.offline.hazards import find_hazards
from tests.kernels.attention.hopper.cases import forward_candidates, with_forward_tiles

FORWARD, BACKWARD = "attention_hopper_forward", "attention_hopper_backward"
MAIN = "hopper causal grouped bf16 d128"
LABELS = [pytest.param(x, marks=[] if x == MAIN else [pytest.mark.slow]) for x in HOPPER]
EXPONENTIAL = "MUFU.EX2"


def launches_of(label):
    with dry_run(90) as launches:
        HOPPER[label]()
    return {launch.name: launch for launch in launches}


@functools.cache
def binary_of(label, kernel):
    return compile_launch(launches_of(label)[kernel], 90)


def under_a_product(binary):
    """The stretches of SASS from a wait that leaves one wgmma in flight to the next wait."""
    pieces = re.split(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)", binary.sass)
    return [code for left, code in zip(pieces[1::2], pieces[2::2], strict=True) if left == "1"]


def overlapped_exponentials(binary):
    return [code.count(EXPONENTIAL) for code in under_a_product(binary)]


@pytest.mark.parametrize("label", LABELS)
def test_resources(label):
    for kernel in launches_of(label):
        binary = binary_of(label, kernel)
        assert binary.fits
        assert not find_hazards(binary.sass, binary.warps), binary
        assert binary.spilled_bytes == 0, binary
    for kernel, send in ((FORWARD, "UTMASTG"), (BACKWARD, r"UTMAREDG\S*ADD")):
        binary = binary_of(label, kernel)
        assert binary.matrix_instruction == "wgmma"
        assert not binary.serialised
        assert binary.count("UTMALDG")
        assert binary.count(send)
        # Registers are handed over within the program's pool: with fewer, it would wait for ever.
        assert (binary.warps, binary.registers) == (12, 168)
        assert binary.count(r"USETMAXREG\.DEALLOC\S* 0x(18|20|28)")
        assert binary.count(r"USETMAXREG\.TRY_ALLOC\S* \w+, 0x(f0|e8)")


@pytest.mark.parametrize("label", LABELS)
def test_the_softmax_runs_under_a_product(label):
    # A thread holds 64 scores of a tile in the forward pass, and 32 of a part in the backward.
    counts = overlapped_exponentials(binary_of(label, FORWARD))
    assert len(counts) == 2
    assert min(counts) >= 62
    backward = binary_of(label, BACKWARD)
    if "dropout" not in label:  # There only the other consumer's products cover them.
        assert sum(overlapped_exponentials(backward)) == backward.count(EXPONENTIAL) > 0
    assert sum(code.count("UTMAREDG") for code in under_a_product(backward)) == 2


@pytest.mark.slow
def test_without_its_barrier_the_overlap_is_lost(tmp_path, monkeypatch):
    """Shows that the test above can fail. If this one does, ptxas no longer needs the barrier."""
    barrier = "        tile_info = wait_for_tile_info(smem.k_pipeline, step + 1)\n"
    wait = "        acc, operand = wgmma_wait(0, deps=[sums, operand])\n"
    source = inspect.getsource(forward)
    assert barrier + wait in source
    path = tmp_path / "unpinned.py"
    path.write_text(source.replace(barrier + wait, wait + barrier))
    spec = importlib.util.spec_from_file_location("unpinned", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    launch = launches_of(MAIN)[FORWARD]._replace(kernel=module.attention_hopper_forward)
    assert min(overlapped_exponentials(compile_launch(launch, 90))) < 32


@pytest.mark.slow
@pytest.mark.parametrize("label", [x for x in HOPPER if "causal bf16" in x or "dropout" in x])
def test_the_other_forward_tiles(label):
    for chosen in forward_candidates(64 if "d64" in label else 128, "mask" in label)[1:]:
        with with_forward_tiles(chosen):
            binary = compile_launch(launches_of(label)[FORWARD], 90)
        assert binary.fits
        assert not find_hazards(binary.sass, binary.warps), binary
        assert not binary.serialised
        assert binary.registers == 65536 // (32 * binary.warps) // 8 * 8
        counts = overlapped_exponentials(binary)
        assert len(counts) == chosen.rows // 64
        assert min(counts) >= chosen.columns // 2 - 2


@pytest.mark.parametrize("kernel", [FORWARD, BACKWARD])
def test_tma_moves_the_bytes_that_the_barriers_expect(kernel):
    """The driver builds each descriptor from the compiler's box, which a swizzle may narrow."""
    launch, binary = launches_of(MAIN)[kernel], binary_of(MAIN, kernel)
    descriptors = [x for x in launch.args if hasattr(x, "block_shape")]
    boxes = binary.compiled.metadata.tensordesc_meta
    for descriptor, box in zip(descriptors, boxes, strict=True):
        *outer, inner = descriptor.block_shape
        swizzle = descriptor.layout.swizzle_byte_width // descriptor.base.element_size()
        assert list(box["block_size"]) == [*outer, swizzle or inner]
