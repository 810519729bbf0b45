"""How many kernels a workload compiles. Each takes about a second, so these tests compile none."""

import random

import pytest
import torch
import triton

import fusedformer as ff
from fusedformer.kernels.offline.compiler import dry_run
from fusedformer.kernels.runtime.triton_compat import compile_without_device

ARCHITECTURES = pytest.mark.parametrize(
    "architecture", [pytest.param(80, marks=pytest.mark.slow), 90]
)


def variants(launches, architecture):
    """For each launch, its name and the key of its binary, or that binary if Triton holds it."""
    keys = []

    def skip_compiling(key, **_):
        keys.append(str(key))
        return True

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = skip_compiling
        return {
            (x.name, compile_without_device(x.kernel, x.args, x.options, architecture) or keys[-1])
            for x in launches
        }


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def projected(batch, length, heads=8, dtype=torch.bfloat16):
    return empty(batch, length, heads, 64, dtype=dtype).transpose(1, 2)


def train(*inputs, **options):
    out = ff.attention(*(x.requires_grad_() for x in inputs), **options)
    out.backward(torch.empty_like(out))


@ARCHITECTURES
@pytest.mark.parametrize(
    ("longest", "dtype"),
    [
        (512, torch.bfloat16),
        pytest.param(2048, torch.bfloat16, marks=pytest.mark.slow),
        pytest.param(512, torch.float32, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_cross_attention_over_random_shapes(architecture, longest, dtype):
    draw = random.Random(0).randint
    with dry_run(architecture) as launches:
        for _ in range(150):
            batch, queries, keys = draw(1, 32), draw(1, longest), draw(1, longest)
            inputs = (projected(batch, n, dtype=dtype) for n in (queries, keys, keys))
            train(*inputs, mask=empty(batch, 1, 1, keys, dtype=torch.bool), dropout_p=0.1)
    assert 4 < len(variants(launches, architecture)) <= 24


@ARCHITECTURES
def test_a_padded_generation(architecture):
    with dry_run(architecture) as launches:
        for queries, keys in [(40, 40), *((1, keys) for keys in range(41, 1100, 5))]:
            cache, mask = empty(3, 2, keys, 64), empty(3, 1, queries, keys, dtype=torch.bool)
            ff.attention(projected(3, queries), cache, cache, mask=mask)
    assert 2 < len(variants(launches, architecture)) <= 8


def test_short_causal_lengths():
    with dry_run() as launches:
        for length in range(17, 81):
            train(*(projected(length % 5 + 1, length) for _ in "qkv"), causal=True, dropout_p=0.1)
    assert len(variants(launches, 90)) <= 6  # Three tile sizes, two kernels.


LAYOUTS = {
    "odd length": lambda dtype: empty(4, 1, 1001, 1001, dtype=dtype),
    "multiple of 8": lambda dtype: empty(4, 1, 1000, 1000, dtype=dtype),
    "offset": lambda dtype: empty(4, 1, 1024, 1040, dtype=dtype)[..., 3:1027],
    "every other": lambda dtype: empty(4, 1, 1024, 2048, dtype=dtype)[..., ::2],
    "transposed": lambda dtype: empty(4, 1, 1024, 1024, dtype=dtype).mT,
}


@ARCHITECTURES
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("option", ["mask", "bias", "trained bias"])
def test_any_layout_runs_the_binaries_of_the_aligned_one(architecture, layout, option):
    def binaries(pairs):
        pairs.requires_grad_(option == "trained bias")
        with dry_run(architecture) as launches:
            inputs = (projected(4, pairs.shape[3], 16) for _ in "qkv")
            train(*inputs, **{option.split()[-1]: pairs})
        return variants([x for x in launches if x.name != "attention_block_mask"], architecture)

    dtype = torch.bool if option == "mask" else torch.bfloat16
    aligned = binaries(empty(4, 1, 1024, 1024, dtype=dtype))
    assert len(aligned) >= 3 and binaries(LAYOUTS[layout](dtype)) == aligned
