"""The row kernels compile, for GPUs that need not be present."""

import itertools

import pytest
import torch

import fusedformer as ff
from fusedformer.benchmarks.cases.configurations import ROWS
from fusedformer.kernels.activation.bias_relu import bias_relu_dropout
from fusedformer.kernels.offline.compiler import compile_for, dry_run
from fusedformer.kernels.runtime.backend import SHARED_MEMORY
from fusedformer.kernels.tiles import forced, watch_lookups
from tests.kernels.rows.support import lay_out

# These only add up a few kilobytes.
SMALL_KERNELS = {"sum_partials", "reduce_losses"}


def meta(*shape, dtype=torch.bfloat16, layout="dense"):
    return lay_out(torch.empty(shape, dtype=dtype, device="meta"), layout).requires_grad_()


def backward(*outputs):
    torch.autograd.backward(outputs, [torch.empty_like(out) for out in outputs])


def assert_all_fit(architecture, run):
    with compile_for(architecture) as binaries:
        run()
    assert binaries
    assert [binary for binary in binaries if not binary.fits] == []
    return binaries


@pytest.mark.parametrize(
    "label", [pytest.param(x, marks=pytest.mark.slow if i % 4 else ()) for i, x in enumerate(ROWS)]
)
def test_main_configurations_on_hopper(label):
    for binary in assert_all_fit(90, ROWS[label]):
        assert binary.spilled_bytes == 0, binary
        if binary.name not in SMALL_KERNELS:
            assert binary.widest_load == 128, binary
            assert binary.count(r"STG\S*\.128"), binary
        if binary.name.endswith("_backward"):
            assert binary.count(r"LDGSTS\S*\.128"), f"{binary} does not prefetch"
        if binary.name == "rope":
            assert binary.shared_memory == 0, f"{binary} changes layout"


@pytest.mark.slow
@pytest.mark.parametrize("architecture", sorted(set(SHARED_MEMORY) - {90}))
def test_main_configurations_on_other_gpus(architecture):
    assert_all_fit(architecture, lambda: [run() for run in ROWS.values()])


def test_new_lengths_compile_few_variants():
    weight, table = meta(64), torch.empty(128, 32, device="meta")
    with compile_for(90) as binaries:
        for length in range(17, 81):
            x = meta(2, 4, length, 64)
            backward(ff.layer_norm(x, 64, weight), ff.rope(x, table, table))
    names = [binary.name for binary in binaries]
    assert (names.count("norm_forward"), names.count("sum_partials")) == (1, 1)
    assert names.count("norm_backward") <= 2
    assert names.count("rope") <= 4


def test_a_width_that_is_no_multiple_of_16_keeps_vector_loads():
    (binary,) = assert_all_fit(90, lambda: ff.rms_norm(meta(64, 1000), 1000))
    assert binary.count("LDG") == binary.count(r"LDG\S*\.128")


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 3, 100, 2048, 4096, 8192, 16384, 70000])
def test_the_heaviest_norms_fit_the_smallest_gpu(width):
    def run():
        for dtype in (torch.float32, torch.bfloat16):
            x, vector = meta(4096, width, dtype=dtype), meta(width, dtype=torch.float32)
            options = {"dropout_p": 0.1, "kind": "unbiased_std", "x_bias": vector}
            backward(*ff.add_norm(x, x, vector, vector, **options))

    assert_all_fit(86, run)


@pytest.mark.slow
def test_what_only_the_compiler_can_reject():
    """Strides and sizes of 1 become constants, and absent operands `None`."""
    index = torch.empty(3, dtype=torch.int32, device="meta")

    def run():
        for layout, width in (("reversed_axes", 24), ("every_other", 1), ("expanded", 20000)):
            x = meta(3, width, layout=layout)
            backward(ff.layer_norm(x, width), ff.rms_norm(x, width, meta(width), weight_offset=1))
            backward(*ff.add_norm(x, x), bias_relu_dropout(x, None))
            backward(*ff.add_norm(x, x, dropout_p=1.0), bias_relu_dropout(x, meta(width), 0.5))
        for interleaved, (dim, pairs) in itertools.product((False, True), ((2, 1), (25, 5))):
            q, k = meta(1, 1, 3, dim, layout="reversed_axes"), meta(1, 4, 3, dim)
            table = meta(1, pairs).detach()
            backward(*ff.rope_qk(q, k, table, table, interleaved=interleaved, positions=index))
            backward(ff.rope(k[:, :, :1], table, table, interleaved=interleaved))
        for classes, reduction in ((1, "mean"), (3, "none"), (8192, "sum")):
            hidden, weight = meta(3, 1, dtype=torch.half), meta(classes, 1, dtype=torch.half)
            options = {"label_smoothing": 0.1, "reduction": reduction, "ignore_index": 2**40}
            backward(ff.linear_cross_entropy(hidden, weight, index, **options))
            backward(ff.linear_smoothed_kl(hidden, weight, index, padding_idx=0, smoothing=0.0))

    assert_all_fit(90, run)


def test_the_tuner_has_candidates_for_every_kernel():
    with dry_run(), watch_lookups() as lookups:
        for run in ROWS.values():
            run()
    assert len({lookup.tunable.kernel for lookup in lookups}) == 7
    for tunable, architecture, variant in lookups:
        assert tunable.default(architecture, variant) in tunable.candidates(architecture, variant)


@pytest.mark.slow
def test_the_tuners_candidates_fit():
    run = ROWS["add_norm bf16 4096 rms dropout"]
    with dry_run(86), watch_lookups() as lookups:
        run()
    for tunable, architecture, variant in lookups:
        for tiles in tunable.candidates(architecture, variant):
            with forced({tunable.kernel: tiles}):
                assert_all_fit(architecture, run)
