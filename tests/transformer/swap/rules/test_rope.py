"""The RoPE rule, on pasted Llama-style code and its look-alikes."""

import pickle

import pytest
import torch
from torch import nn

import fusedformer as ff
from fusedformer import FallbackWarning
from tests.transformer.swap.helpers import assert_same, ran, twins


def halves(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


def neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)


def rotating(turn, keys_too=True):
    def apply(q, k, cos, sin, unsqueeze_dim=1):
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        return q * cos + turn(q) * sin, (k * cos + turn(k) * sin if keys_too else k)

    return apply


apply_rotary_pos_emb = rotating(halves)
SPREADS = {
    "tiled": lambda angles: torch.cat([angles, angles], dim=-1),
    "repeated": lambda angles: angles.repeat_interleave(2, dim=-1),
    "unequal": lambda angles: torch.cat([angles, 2 * angles], dim=-1),
}


class RotaryTables(nn.Module):
    def __init__(self, spread):
        super().__init__()
        self.spread = spread
        self.register_buffer("frequencies", 10.0 ** -torch.arange(4), persistent=False)

    def forward(self, x, positions):
        angles = SPREADS[self.spread](positions[..., None] * self.frequencies)
        return angles.cos(), angles.sin()


class Rotates(nn.Module):
    def __init__(self, spread):
        super().__init__()
        self.tables = RotaryTables(spread)

    def forward(self, q, k, positions, **options):
        return apply_rotary_pos_emb(q, k, *self.tables(q, positions), **options)


def inputs(device):
    q, k = torch.randn(2, 4, 4, 8, device=device), torch.randn(2, 4, 4, 8, device=device)
    return q, k, torch.tensor([[0, 1, 2, 3], [1, 1, 0, 1]], device=device)


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize("turn", [halves, neighbours])
def test_the_pairing_is_found(turn, spread, device, launches, monkeypatch):
    monkeypatch.setitem(globals(), "apply_rotary_pos_emb", rotating(turn))
    original, swapped, report = twins(Rotates(spread).to(device))
    assert report.swapped == {"": "RoPE"}
    q, k, positions = inputs(device)
    assert_same(swapped(q, k, positions), original(q, k, positions))
    assert ran(launches) == {"rope"} and len(launches) == 1
    q, k = q.bfloat16(), k.bfloat16()
    assert_same(swapped(q, k, positions), original(q, k, positions))


@pytest.mark.parametrize(
    ("function", "spread", "reason"),
    [
        (rotating(lambda x: -halves(x)), "tiled", "not compute a plain rotation"),
        (rotating(lambda x: x.roll(8, -1)), "tiled", "`roll`"),
        (rotating(lambda x: halves(x).detach()), "tiled", "not compute a plain rotation"),
        (rotating(halves, keys_too=False), "tiled", "not compute a plain rotation"),
    ],
)
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_look_alike_is_left(function, spread, reason, where, monkeypatch):
    monkeypatch.setitem(globals(), "apply_rotary_pos_emb", function)
    report = ff.swap(Rotates(spread).to(where))
    assert not report.swapped and reason in report.skipped[""]


def test_heads_on_the_third_axis(device, launches):
    original, swapped, _ = twins(Rotates("tiled").to(device))
    given = inputs(device)
    assert_same(swapped(*given, unsqueeze_dim=2), original(*given, unsqueeze_dim=2))
    assert len(launches) == 1


def apply_rope_to_one(x, cos, sin):
    return x * cos[:, None] + halves(x) * sin[:, None]


def test_function_of_one_tensor(device, launches):
    class RotatesOne(Rotates):
        def forward(self, q, k, positions):
            return apply_rope_to_one(q, *self.tables(q, positions))

    original, swapped, _ = twins(RotatesOne("tiled").to(device))
    given = inputs(device)
    assert_same(swapped(*given), original(*given))
    assert len(launches) == 1


def test_a_call_that_was_not_read_runs_the_original(device, launches):
    original, swapped, _ = twins(Rotates("tiled").to(device))
    given = [x[:1] if x.dim() == 2 else x for x in inputs(device)]
    with pytest.warns(FallbackWarning, match="RoPE"):
        assert_same(swapped(*given, unsqueeze_dim=0), original(*given, unsqueeze_dim=0))
    assert not launches


class PastedLlamaAttention(Rotates):
    def forward(self, q, k, positions):
        q, k = apply_rotary_pos_emb(q, k, *self.tables(q, positions))
        return nn.functional.scaled_dot_product_attention(q, k, k, is_causal=True)


@pytest.mark.parametrize("first", [{}, {"attention": False}])
def test_rope_and_attention_in_one_method(first, device, launches):
    original, swapped, _ = twins(PastedLlamaAttention("tiled").to(device), **first)
    ff.swap(swapped)
    given = inputs(device)
    assert_same(pickle.loads(pickle.dumps(swapped))(*given), original(*given))
    assert ran(launches) == {"attention", "rope"}


def apply_rope_as_complex(x, table, conjugate=False):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * (table.conj() if conjugate else table)).flatten(3).type_as(x)


class RotatesComplex(nn.Module):
    def forward(self, x, table, **options):
        return apply_rope_as_complex(x, table=table, **options)


def test_each_kind_of_call_is_read_for_itself(device, launches):
    original, swapped, _ = twins(RotatesComplex())
    x = torch.randn(2, 3, 5, 8, device=device)
    table = torch.randn(5, 4, dtype=torch.complex64, device=device)
    for given in ((x, table), (x.bfloat16(), table.conj()), (x, table.expand(2, 1, 5, 4))):
        assert_same(swapped(*given), original(*given), 1e-2 if given[0] is not x else 2e-5)
    assert len(launches) == 3
    with pytest.warns(FallbackWarning, match="RoPE"):
        assert_same(swapped(x, table, conjugate=True), original(x, table, conjugate=True))
    by_head = torch.randn(2, 3, 5, 4, dtype=torch.complex64, device=device)
    assert_same(swapped(x, by_head), original(x, by_head))
    assert len(launches) == 3


def test_compiled_before_any_call_and_patched_later(device, launches, monkeypatch):
    class Twice(Rotates):
        def forward(self, q, k, positions):
            q, k = apply_rotary_pos_emb(q, k, *self.tables(q, positions))
            return apply_rotary_pos_emb(q, k, *self.tables(q, positions), unsqueeze_dim=2)

    def turn(x):
        return halves(x)

    torch.compiler.reset()
    monkeypatch.setitem(globals(), "apply_rotary_pos_emb", rotating(turn))
    original, swapped, _ = twins(Twice("tiled").to(device), backend="triton")
    compiled, given = torch.compile(swapped, backend="aot_eager", fullgraph=True), inputs(device)
    assert_same(compiled(*given), original(*given))
    monkeypatch.setitem(globals(), "halves", neighbours)
    assert_same(compiled(*given), original(*given))
    assert len(launches) == 4
