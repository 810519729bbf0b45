"""The attention kernels, compiled for GPUs that are absent."""

import random

import pytest
import torch
import triton

import fusedformer as ff
from fusedformer.benchmarks.cases.configurations import ATTENTION
from fusedformer.kernels.attention import kernel_call
from fusedformer.kernels.offline.compiler import compile_for, compile_launch, dry_run
from fusedformer.kernels.offline.hazards import find_hazards
from fusedformer.kernels.runtime.backend import SHARED_MEMORY
from tests.kernels.attention.combinations import random_call
from tests.kernels.attention.harness import check, qkv

slow = pytest.mark.slow
QUICK = ("causal bf16 d64", "mask dropout bf16 d64", "length 128 bf16 d64", "decode bf16 d128")
# On some Triton release these keep a few words on the stack, none of them in the main loop.
TIGHT = (
    *("causal bf16 d128", "full fp16 d128", "window bf16 d64", "window bf16 d128"),
    *("mask dropout bf16 d128", "decode bf16 d128", "gqa bf16 d64"),
)


def train(*inputs, **options):
    out = ff.attention(*inputs, **options)
    out.backward(torch.empty_like(out))


@pytest.mark.parametrize(
    "label", [pytest.param(name, marks=[slow] * (not name.endswith(QUICK))) for name in ATTENTION]
)
def test_main_configurations_on_hopper(label):
    with compile_for(90) as binaries:
        ATTENTION[label]()
    assert binaries
    for binary in binaries:
        assert binary.fits and not binary.serialised, binary
        assert not find_hazards(binary.sass, binary.warps), binary
        assert binary.spills_in_loops <= label.endswith("full fp16 d128"), binary  # The last tile.
        assert binary.spilled_bytes <= (96 if label.endswith(TIGHT) else 0), binary
        if binary.name.startswith(("attention_forward", "attention_backward")):
            # wgmma needs 64 rows, which a decoding step or 32 tokens do not fill.
            few_rows = any(word in label for word in ("decode", "paged", "length 32"))
            assert binary.matrix_instruction == ("mma" if few_rows else "wgmma"), binary
            assert binary.widest_load == 128, binary
            # A tile that is loaded element by element takes 32 loads or more.
            assert all(loop.count("LDG.") <= 16 for loop in binary.matrix_loops), binary


@slow
@pytest.mark.parametrize("architecture", [arch for arch in SHARED_MEMORY if arch != 90])
@pytest.mark.parametrize(
    "name", ["mask dropout bf16 d128", "causal fp32 d64", "packed bf16 d64", "decode bf16 d128"]
)
def test_other_architectures(architecture, name):
    with compile_for(architecture) as binaries:
        ATTENTION[f"attention {name}"]()
    assert all(binary.fits for binary in binaries), binaries
    assert any(binary.matrix_instruction for binary in binaries)


@slow
@pytest.mark.parametrize("dim", [128, 256])
def test_wide_fp32_heads_with_a_bias_fit_a_small_gpu(dim):
    bias = torch.empty(1, 2, 512, 512, device="meta", requires_grad=True)
    with compile_for(86) as binaries:
        train(*qkv("meta", (2, 2, 512, dim)), bias=bias)
    assert binaries and all(binary.fits for binary in binaries), binaries


@slow
@pytest.mark.parametrize("architecture", [86, 90])
@pytest.mark.parametrize("seed", range(16))
def test_random_combinations_compile(architecture, seed):
    inputs, options = random_call(random.Random(seed), "meta")
    with compile_for(architecture) as binaries:
        train(*inputs, **options)
    assert binaries and all(binary.fits for binary in binaries), binaries


def test_head_dims_of_odd_eighths_load_whole_vectors():
    with compile_for(90) as binaries:
        ff.attention(*(x.detach() for x in qkv("meta", (1, 3, 33, 40), dtype=torch.half)))
    assert binaries[0].widest_load == 128


@pytest.mark.parametrize("shape", [(65536, 1, 200, 16), (1, 65536, 200, 16)], ids=str)
def test_grids_stay_within_cudas_limits(shape):
    inputs = [torch.empty(shape, device="meta", requires_grad=True) for _ in range(3)]
    with dry_run() as launches:
        train(*inputs, mask=torch.empty(*shape[:3], 200, dtype=torch.bool, device="meta"))
        ff.attention(inputs[0][:, :, :1], *inputs[1:])
    assert all(size <= 65535 for launch in launches for size in launch.grid[1:])
    with pytest.raises(ValueError, match="grid"):
        compile_launch(launches[0]._replace(grid=(1, 65536)), 90)


def test_a_kernel_that_overflows_shared_memory_gives_up_stages_once(device, launches, monkeypatch):
    real, refused = kernel_call.launch, []

    def launch(*args, stages=1, **options):
        if stages > 1:
            refused.append(stages)
            raise triton.OutOfResources(2, 1, "shared memory")
        real(*args, stages=stages, **options)

    monkeypatch.setattr(kernel_call, "launch", launch)
    monkeypatch.setattr(kernel_call, "_fitting_stages", {})
    check(*qkv(device, (1, 1, 140, 16), dtype=torch.half))
    assert refused
    refused.clear()
    check(*qkv(device, (1, 1, 141, 16), dtype=torch.half))
    assert not refused
    assert {launch.options["num_stages"] for launch in launches} == {1}
