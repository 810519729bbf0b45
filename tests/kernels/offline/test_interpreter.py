"""The interpreter's repairs and checks catch what they are there for."""

from typing import NamedTuple

import pytest
import torch

from fusedformer.kernels.offline import interpret
from fusedformer.kernels.offline.compiler import compile_for
from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import launch
from tests.support.checked_interpreter import KernelCheckError, checked

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _interpreted():
    with interpret():
        yield


@triton.jit
def square_plus_one(x, y, steps, N: tl.constexpr):
    cells = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tile = tl.load(x + cells)
    for _ in range(steps):
        tile = tl.dot(tile, tile).to(tile.dtype) + 1.0
    tl.store(y + cells, tile)


@triton.jit
def copy(x, y, count, step, N: tl.constexpr):
    lanes = tl.arange(0, N)
    tl.store(y + tl.program_id(0) * step + lanes, tl.load(x + lanes, lanes < count))


def test_bfloat16_rounds_as_pytorch_does():
    x = torch.randn(16, 16).bfloat16()
    y = torch.empty_like(x)
    launch(square_plus_one, (1,), CPU, x, y, 1, N=16)
    assert torch.equal(y, (x.double() @ x.double()).float().bfloat16() + 1)


def test_triton_is_unpatched_afterwards():
    x = torch.zeros(16, 16, dtype=torch.half)
    launch(square_plus_one, (1,), CPU, x, x.clone(), 1, N=16)
    with compile_for(80) as binaries:
        launch(square_plus_one, (1,), torch.device("meta"), *[x.to("meta")] * 2, 2, N=16)
    assert binaries[0].matrix_instruction == "mma"


@pytest.mark.parametrize(
    ("source", "programs", "message"),
    [
        (torch.ones(3), 1, "out of bounds"),
        (torch.ones(8)[::2], 1, "out of bounds"),
        (torch.ones(4), 2, "races"),
    ],
)
def test_checked_mode_reports(source, programs, message):
    with checked(), pytest.raises(KernelCheckError, match=message):
        launch(copy, (programs,), CPU, source, torch.empty(8), 4, 2, N=4)


def test_checked_mode_poisons_masked_lanes():
    y = torch.zeros(4)
    with checked():
        launch(copy, (1,), CPU, torch.ones(4), y, 2, 0, N=4)
    assert y.isnan().tolist() == [False, False, True, True]


def test_checked_mode_refuses_tuples_that_triton_3_6_miscompiles():
    class Outer(NamedTuple):
        inner: tuple
        size: int

    with checked(), pytest.raises(KernelCheckError, match="must end with None"):
        launch(copy, (1,), CPU, torch.ones(4), torch.ones(4), 4, Outer((1,), 2), N=4)


@triton.jit
def mark_constants(y, value):
    tl.store(y, 0.0 if isinstance(value, tl.tensor) else 1.0)


@pytest.mark.gpu
def test_compiled_code_sees_specialisation_and_computes_alike():
    marks = torch.empty(2, device="cuda")
    launch(mark_constants, (1,), marks.device, marks, 1)
    launch(mark_constants, (1,), marks.device, marks[1:], 2)
    assert marks.tolist() == [1.0, 0.0]

    # Small integers, whose sums are exact in any order.
    x = torch.randint(-3, 4, (16, 16)).bfloat16()
    interpreted, compiled = torch.empty_like(x), torch.empty_like(x, device="cuda")
    launch(square_plus_one, (1,), CPU, x, interpreted, 2, N=16)
    launch(square_plus_one, (1,), compiled.device, x.cuda(), compiled, 2, N=16)
    assert torch.equal(compiled.cpu(), interpreted)
