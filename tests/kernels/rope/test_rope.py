"""Rotary position embeddings."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedformer as ff
from fusedformer.kernels.accuracy import judge, require
from fusedformer.kernels.offline import interpret
from fusedformer.kernels.reference import rope as reference
from fusedformer.kernels.rope.kernel import MAX_HEAD_DIM
from fusedformer.kernels.rope.rotation import describe_angles, rotate_tile, rotates_in_tile
from fusedformer.kernels.runtime.language import tl, triton
from fusedformer.kernels.runtime.launch import launch
from fusedformer.kernels.tiles import Tiles, forced
from tests.kernels.rows.support import (
    DTYPES,
    angle_tables,
    check_rope,
    dtypes,
    lay_out,
    layouts,
    leaf,
    naive_rope_qk,
)

pairings = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


@pairings
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("dim", "pairs"), [(32, 16), (24, 5)])
def test_matches_the_oracle_on_real_tiles(device, poison, interleaved, dtype, dim, pairs):
    cos, sin = angle_tables(device, 17, pairs)
    q, k = leaf(device, 2, 4, 17, dim, dtype=dtype), leaf(device, 2, 1, 17, dim, dtype=dtype)
    check_rope({"q": q, "k": k, "cos": cos, "sin": sin}, interleaved=interleaved)


@st.composite
def cases(draw):
    batch, length = draw(st.integers(1, 2)), draw(st.integers(1, 9))
    pairs = draw(st.integers(1, 9))
    dim = 2 * pairs + draw(st.sampled_from([0, 0, 1, 6]))
    lookup = draw(st.sampled_from([None, (length,), (1, length), (batch, length)]))
    tensors = {}
    for name in draw(st.sampled_from(["x", "qk"])):
        heads = draw(st.sampled_from([(), (2,), (3,), (4,), (2, 2)]))
        own = length if lookup else draw(st.integers(1, length))
        tensors[name] = ((batch, *heads, own, dim), draw(dtypes), draw(layouts))
    table = (*draw(st.sampled_from([(), (1,), (batch,)])), length + draw(st.integers(0, 3)), pairs)
    table_looks = (draw(dtypes), draw(layouts), draw(layouts))
    index_dtype = draw(st.sampled_from([torch.int32, torch.int64]))
    return tensors, table, table_looks, lookup, index_dtype, draw(st.booleans())


def check_case(device, case):
    tensors, table, (table_dtype, *table_layouts), lookup, index_dtype, interleaved = case
    torch.manual_seed(1)
    inputs = {n: leaf(device, *s, dtype=d, layout=way) for n, (s, d, way) in tensors.items()}
    tables = angle_tables(device, *table, dtype=table_dtype)
    inputs |= zip(("cos", "sin"), map(lay_out, tables, table_layouts), strict=True)
    if lookup:
        shape = (*lookup[:-1], 2 * lookup[-1])
        inputs["positions"] = torch.randint(table[-2], shape).to(device, index_dtype)[..., ::2]
    with forced({"rope": Tiles(16, 32, 1, 1)}):
        check_rope(inputs, interleaved=interleaved)


@settings(max_examples=25)
@given(cases())
def test_random_shapes_strides_and_options(device, poison, case):
    check_case(device, case)


@pytest.mark.slow
@settings(max_examples=150)
@given(cases())
def test_many_random_shapes_strides_and_options(device, poison, case):
    check_case(device, case)


@pytest.mark.parametrize("kernels", [True, False], ids=["kernel", "pytorch"])
@pytest.mark.parametrize(
    ("interleaved", "pairs", "partner"), [(True, 4, 1), (False, 4, 4), (False, 2, 2)]
)
def test_pairing(device, launches, kernels, interleaved, pairs, partner):
    device = device if kernels else torch.device("cpu")
    x = torch.eye(8, device=device)[:1].expand(2, 8)
    cos, sin, _ = ff.RotaryEmbedding(2 * pairs).tables(2, device)
    with interpret(kernels):
        out = ff.rope(x, cos, sin, interleaved=interleaved)
    assert bool(launches) == kernels
    expected = torch.zeros(8)
    expected[0], expected[partner] = math.cos(1), math.sin(1)
    torch.testing.assert_close(out.cpu(), torch.stack([x[0].cpu(), expected]))


@pytest.mark.parametrize("batch", ["none", "one", "each", "expanded"])
@pytest.mark.usefixtures("triton_ran")
def test_every_sample_has_its_own_positions_and_tables(device, batch):
    x = torch.randn(2, 2, 4, 8, device=device)
    positions = torch.tensor([[0, 1, 2, 3], [1, 1, 0, 1]], device=device)
    lead = {"none": (), "each": (2,)}.get(batch, (1,))
    tables = angle_tables(device, *lead, 4, 4)
    each = [table.expand(2, 4, 4) for table in tables]
    out = ff.rope(x, *(each if batch == "expanded" else tables), positions=positions)
    for b in range(2):
        alone = reference.rope(x[b], *(table[b][positions[b]] for table in each))
        torch.testing.assert_close(out[b], alone)


@pairings
@pytest.mark.parametrize("pairs", [4, 2])
def test_a_position_outside_the_table_gives_a_row_of_nan(device, launches, interleaved, pairs):
    x, tables = torch.randn(1, 2, 5, 8, device=device), angle_tables(device, 3, pairs)
    options = {"positions": torch.tensor([2, 3, -1, 2**32, 0], device=device)}
    out = ff.rope(x, *tables, interleaved=interleaved, **options)
    assert out.isnan().sum(-1).tolist() == [[[0, 8, 8, 8, 0]] * 2]
    expected = reference.rope(x, *tables, interleaved=interleaved, **options)
    torch.testing.assert_close(out, expected, equal_nan=True)
    assert len(launches) == 1


@pairings
@pytest.mark.usefixtures("triton_ran")
def test_features_past_the_rotation_pass_untouched(device, interleaved):
    x = torch.randn(3, 8, device=device)
    x[:, 4] = torch.inf
    out = ff.rope(x, *angle_tables(device, 3, 2), interleaved=interleaved)
    assert torch.equal(out[:, 4:], x[:, 4:])


def test_one_launch_each_way_and_the_layout_is_kept(device, launches):
    packed = leaf(device, 2, 5, 3, 4, 16)
    q, k, _ = (x.transpose(1, 2) for x in packed.unbind(2))
    outs = ff.rope_qk(q, k, *angle_tables(device, 5, 8))
    assert all(out.transpose(1, 2).is_contiguous() for out in outs)
    (outs[0] * outs[1]).sum().backward()
    assert [launch.name for launch in launches] == ["rope", "rope"]


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.usefixtures("triton_ran")
def test_one_output_unused(device, used):
    q, k, tables = leaf(device, 1, 2, 3, 8), leaf(device, 1, 1, 3, 8), angle_tables(device, 3, 4)
    found, expected = (
        torch.autograd.grad(f(q, k, *tables)[used].sin().sum(), (q, k), materialize_grads=True)
        for f in (ff.rope_qk, naive_rope_qk)
    )
    torch.testing.assert_close(found, expected)


@pairings
@pytest.mark.parametrize("learned", ["cos", "sin", "cos sin q k"])
def test_learned_tables_get_their_gradients(device, interleaved, learned):
    inputs = {"q": leaf(device, 2, 2, 4, 10), "k": leaf(device, 2, 1, 4, 10)}
    inputs |= zip(("cos", "sin"), angle_tables(device, 5, 4), strict=True)
    for name, x in inputs.items():
        x.requires_grad_(name in learned.split())
    inputs["positions"] = torch.tensor([[0, 1, 2, 3], [1, 1, 0, 1]], device=device)
    check_rope(inputs, interleaved=interleaved)


@pairings
def test_the_gradient_turns_back(device, triton_ran, interleaved):
    x = leaf(device, 1, 3, 5, 8)
    turned = ff.rope(x, *angle_tables(device, 5, 4), interleaved=interleaved)
    assert not torch.allclose(turned, x)
    torch.testing.assert_close(torch.autograd.grad(turned, x, turned.detach())[0], x)


@triton.jit
def _rotate_one_tile(x, out, angles, count):
    rows = tl.arange(0, 8)
    offsets = rows[:, None] * 16 + tl.arange(0, 16)[None, :]
    tile = tl.load(x + offsets, (rows < count)[:, None], 0.0)
    tl.store(out + offsets, rotate_tile(tile, angles, 1, rows, rows < count, False))


@pytest.mark.parametrize(("interleaved", "pairs"), [(False, 8), (True, 8), (True, 3)])
def test_rotate_tile(device, interleaved, pairs):
    """Four rows are in the table, two are valid but past it, and two are padding."""
    assert rotates_in_tile(pairs, 16, interleaved)
    assert not rotates_in_tile(6, 16, False)
    x, out = torch.randn(8, 16, device=device).half(), torch.empty(8, 16, device=device)
    cos, sin = angle_tables(device, 2, 4, pairs)
    angles = describe_angles(ff.RopeTables(cos, sin, interleaved))
    launch(_rotate_one_tile, (1,), device, x, out, angles, 6)
    naive, exact = (
        reference.rope(x[:4].to(dtype), cos[1], sin[1], interleaved=interleaved)
        for dtype in (torch.float32, torch.float64)
    )
    require([judge("out", out[:4], naive, exact)])
    assert out[4:6].isnan().all()
    assert not out[6:].any()


def test_limits_of_the_kernel(device):
    tables = angle_tables(device, 1, 2)
    with pytest.raises(ValueError, match=f"at most {MAX_HEAD_DIM}"):
        ff.rope(torch.zeros(1, MAX_HEAD_DIM + 1, device=device), *tables)
    with pytest.raises(ValueError, match="float64"):
        ff.rope(torch.zeros(1, 4, device=device, dtype=torch.float64), *tables)


X, T, P = torch.zeros(2, 3, 4, 8), torch.zeros(4, 4), torch.arange(4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ff.rope(T[0], T, T), ValueError, "length, head_dim"),
        (lambda: ff.rope(X.int(), T, T), TypeError, "floating-point"),
        (lambda: ff.rope(X, T, T[:, :2]), ValueError, r"one shape.*\[4, 4\] and \[4, 2\]"),
        (lambda: ff.rope(X, X[0, 0], X[0, 0]), ValueError, "first half of their columns"),
        (lambda: ff.rope(X, T[:3], T[:3]), ValueError, "cover 4 positions, got 3"),
        (lambda: ff.rope(X, *[T.expand(3, 4, 4)] * 2), ValueError, "batch size of 1 or 2"),
        (lambda: ff.rope(X, T, T.to("meta")), ValueError, r"sin.to\('cpu'\)"),
        (lambda: ff.rope(X, T, T, positions=[0, 1, 2, 3]), TypeError, "torch.tensor"),
        (lambda: ff.rope(X, T, T, positions=P.float()), TypeError, r"positions.long\(\)"),
        (lambda: ff.rope(X, T, T, positions=P[:1]), ValueError, r"\[4\] or \[2, 4\]"),
        (lambda: ff.rope(X, T, T, positions=P + 1), ValueError, "0 to 3, got 1 to 4"),
        (lambda: ff.rope(X, T, T, positions=P - 1), ValueError, "0 to 3, got -1 to 2"),
        (lambda: ff.rope_qk(X, X.repeat(1, 1, 1, 2), T, T), ValueError, "one head dim"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def by_feature(x, cos, sin, interleaved):
    """As Transformers writes it, on the features that the tables cover."""
    x, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        partners = torch.stack((-x[..., 1::2], x[..., 0::2]), -1).flatten(-2)
    else:
        first, second = x.chunk(2, -1)
        partners = torch.cat((-second, first), -1)
    return torch.cat((x * cos[:, None] + partners * sin[:, None], rest), -1)


@pairings
@pytest.mark.parametrize("width", [16, 6])
def test_tables_with_an_entry_for_each_feature(device, triton_ran, interleaved, width):
    inputs = [leaf(device, 2, heads, 3, 16) for heads in (2, 1)]
    inputs += [leaf(device, 2, 3, width) for _ in ("cos", "sin")]
    found = ff.rope_qk(*inputs, interleaved=interleaved, per_feature=True)
    expected = tuple(by_feature(x, *inputs[2:], interleaved) for x in inputs[:2])
    for _ in ("values", "gradients", "second derivatives"):
        torch.testing.assert_close(found, expected)
        found, expected = (
            torch.autograd.grad(sum(y.sin().sum() for y in ys), inputs, create_graph=True)
            for ys in (found, expected)
        )


def test_tables_by_feature_must_be_even_and_fit():
    for width in (3, 10):
        with pytest.raises(ValueError, match="even number of columns, 2 to 8"):
            ff.rope(torch.ones(2, 8), *torch.ones(2, 2, width), per_feature=True)
