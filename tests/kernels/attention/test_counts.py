"""What the portable kernels' loops cost, as `fusedformer inspect` counts it."""

import functools

import pytest
import torch

import fusedformer as ff
from fusedformer.benchmarks.cases.configurations import ATTENTION
from fusedformer.kernels.offline.compiler import compile_launch, dry_run

KERNELS = ("attention_forward", "attention_backward_queries", "attention_backward_keys")
# Instructions per score of each kernel's unmasked and masked loop: the more of Triton 3.6 and 3.8.
COUNTS = {
    (90, "causal bf16 d64"): [(9.6, 12.0), (8.3, 11.1), (10.4, 14.9)],
    (90, "causal bf16 d128"): [(8.3, 11.2), (9.3, 12.5), (11.4, 16.3)],
    (90, "odd mask bf16 d64"): [(9.4, 14.0), (7.8, 12.5), (10.3, 16.0)],
    (90, "odd mask bf16 d128"): [(11.3, 15.9), (9.3, 14.2), (15.7, 23.1)],
    (90, "odd bias bf16 d64"): [(15.4, 17.9), (13.6, 15.8), (18.9, 23.2)],
    (90, "mask dropout bf16 d64"): [(13.2, 17.7), (11.6, 16.0), (14.9, 20.2)],
    (90, "causal fp32 d64"): [(22.1, 24.9), (26.2, 29.4), (50.0, 55.3)],
    (90, "causal fp32 d128"): [(40.8, 46.2), (56.9, 66.4), (103.2, 128.6)],
    (80, "causal bf16 d64"): [(10.5, 13.8), (12.2, 14.8), (18.2, 22.8)],
    (80, "causal bf16 d128"): [(17.3, 20.1), (21.4, 27.8), (23.3, 29.8)],
    (80, "odd mask bf16 d64"): [(11.8, 16.4), (12.2, 17.1), (19.1, 24.8)],
    (80, "odd mask bf16 d128"): [(17.2, 23.5), (21.4, 30.0), (23.6, 32.7)],
    (80, "odd bias bf16 d64"): [(17.3, 19.7), (18.0, 20.5), (27.9, 31.5)],
    (80, "causal fp32 d128"): [(77.4, 82.9), (87.6, 95.4), (80.4, 97.8)],
}
# Here the tiles that do not spill cost more instructions than the spills do.
MAY_SPILL = {(80, "causal bf16 d128"), (80, "odd mask bf16 d128")}
QUICK = {(90, "causal bf16 d64"), (90, "mask dropout bf16 d64")}


@functools.cache
def binary_of(architecture, name, kernel):
    with dry_run(architecture) as launches:
        ATTENTION[f"attention {name}"]()
    return compile_launch(next(x for x in launches if x.name == kernel), architecture)


@pytest.mark.parametrize(
    ("architecture", "name"),
    [pytest.param(*key, marks=[pytest.mark.slow] * (key not in QUICK)) for key in COUNTS],
)
def test_instructions_per_score(architecture, name):
    for kernel, counts in zip(KERNELS, COUNTS[architecture, name], strict=True):
        binary = binary_of(architecture, name, kernel)
        for loop, count in zip(binary.matrix_loops, counts, strict=True):
            assert loop.instructions_per_score <= 1.04 * count, binary
            assert loop.count("LDGSTS"), binary  # Its loads are pipelined.
            spills = loop.count("LDL") + loop.count("STL")
            assert spills <= 0.02 * len(loop.opcodes) * ((architecture, name) in MAY_SPILL), binary


@pytest.mark.parametrize("kernel", KERNELS)
def test_two_programs_share_a_multiprocessor_at_head_dim_64(kernel):
    assert binary_of(90, "causal bf16 d64", kernel).programs_per_sm >= 2


def test_an_unmasked_tile_selects_nothing():
    unmasked = binary_of(90, "causal bf16 d64", "attention_forward").matrix_loops[0]
    assert unmasked.count("FSEL") <= 2  # One for each row, none for a score.


@pytest.mark.parametrize(
    ("queries", "page_size", "count"),
    [
        (1, 16, 56),
        pytest.param(1, 128, 41, marks=pytest.mark.slow),
        pytest.param(512, 16, 14, marks=pytest.mark.slow),
    ],
)
def test_pages_are_loaded_through_the_pipeline(queries, page_size, count):
    def empty(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    q = empty(40 * queries, 32, 128, dtype=torch.bfloat16)
    cache = empty(64, page_size, 8, 128, dtype=torch.bfloat16)
    options = {"block_table": empty(40, 4096 // page_size), "kv_lengths": empty(40)}
    options |= {"causal": True, "align": "bottom_right"}
    with dry_run(90) as launches:
        ff.varlen_attention(q, cache, cache, empty(41), None, queries, 4096, **options)
    unmasked, masked = compile_launch(launches[0], 90).matrix_loops
    assert unmasked.instructions_per_score <= 1.04 * count
    assert all(loop.count("LDGSTS") >= 16 and not loop.count("LDG.") for loop in (unmasked, masked))


@pytest.mark.slow
def test_the_softmax_runs_under_the_previous_product():
    binary = binary_of(90, "odd mask bf16 d128", "attention_forward")
    unmasked = " ".join(binary.matrix_loops[0].opcodes)
    # One wait, for `q @ k.T`. Then `weights @ v` starts, and nothing waits for it in this step.
    _, after_wait = unmasked.split("WARPGROUP.DEPBAR")
    assert after_wait.split("HGMMA", 1)[1].count("MUFU.EX2") >= 32
