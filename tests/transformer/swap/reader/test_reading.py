"""Which spellings read as equal, and what stops a reading."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusedformer.transformer.fused.guard import Guard
from fusedformer.transformer.swap.reader import operations
from fusedformer.transformer.swap.reader.reading import Reader
from fusedformer.transformer.swap.report import LeftAlone

COUNT, LOG = 0, []


def are_equal(code, formula):
    reader = Reader(code, Guard())
    x = reader.trace.tensor("x", reader.trace.size("B", 2), reader.trace.size("L", 3), 8)
    form = type("Form", (), {"formula": staticmethod(formula)})
    return reader.computes(reader.root, [x], form)


EQUAL = {
    "a root": (lambda x: x / math.sqrt(8), lambda x: x * 8**-0.5),
    "brackets": (lambda x: x * (1 + x), lambda x: x.square() + x),
    "SiLU": (lambda x: x * torch.sigmoid(x), F.silu),
    "heads": (lambda x: x.view(x.size(0), -1, 2, 4), lambda x: x.unflatten(-1, (2, 4))),
    "there and back": (lambda x: x.transpose(1, 2).permute(0, 2, 1)[:, None].flatten(0, 1), None),
    "halves": (lambda x: x[..., x.shape[-1] // 2 :], lambda x: x.chunk(2, -1)[1]),
    "a scale": (lambda x: (x * 0.5) @ x.transpose(-1, -2), lambda x: x @ x.mT / 2),
    "a comprehension": (lambda x: sum([x * n for n in (1, 2)]), lambda x: 3 * x),
    "a generator": (lambda x: sum(x * n for n in (1, 2)), lambda x: 3 * x),
    "branches that agree": (lambda x: x + x if x.size(1) > 9 else 2 * x, lambda x: 2 * x),
    "in place on its own tensor": (lambda x: (x * x).add_(x), lambda x: x * x + x),
}
UNEQUAL = {
    "a root of a square": lambda x: x.square().sqrt(),
    "a branch on a size": lambda x: x if x.size(1) < 1000 else -x,
    "a branch on the dtype": lambda x: -x if x.dtype == torch.float16 else x,
    "a branch on the device": lambda x: -x if x.device.type == "cuda" else x,
    "a window": lambda x: x[:, :1000],
    "a cast": lambda x: x.to(torch.bfloat16),
    "an unused dropout": lambda x: (F.dropout(x), x)[1],
    "one more axis": lambda x: x[None],
    "a tuple": lambda x: (x,),
}


@pytest.mark.parametrize("name", EQUAL)
def test_equal(name):
    code, formula = EQUAL[name]
    assert are_equal(code, formula or (lambda x: x))


@pytest.mark.parametrize("name", UNEQUAL)
def test_unequal(name):
    assert not are_equal(UNEQUAL[name], lambda x: x)


def test_a_reshape_counts_inside_a_product_on_every_branch():
    def by_rows(x):
        return (x.mT @ x) * x.mean((0, 1)).view(8, 1)

    def code(x):
        return (x.mT @ x) * x.mean((0, 1)).view(1, 8) if x.size(1) > 9 else by_rows(x)

    assert not are_equal(code, by_rows)


def in_a_block(x):
    with torch.no_grad():
        return x


def tries(x):
    try:
        return x
    except RuntimeError:
        return -x


def counts(x):
    global COUNT
    COUNT += 1
    return x


def imports(x):
    import os

    return x * len(os.sep)


def checks(x):
    if x.size(1) > 1000:
        raise ValueError("too long")
    return x


def overwrites_a_view(x):
    y = x * 1
    view = y[:, :2]
    view *= 2
    return y


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (in_a_block, "`with` block"),
        (tries, "`try` block"),
        (counts, "outer variable"),
        (imports, "an import"),
        (checks, "too long"),
        (overwrites_a_view, "in place"),
        (lambda x: x.mul_(1), "in place"),
        (lambda x: x if x.dtype is torch.float32 else -x, "`is`"),
        (lambda x: x if x.mean(-1) else -x, "values of a tensor"),
        (lambda x: (x + 1e6) - 1e6, "cancel"),
        (lambda x: x * x / x, "cancel"),
        (lambda x: x + 0 * x.tanh(), "zero"),
        (lambda x: x.clamp(-9, 9), "`clamp`"),
        (lambda x: x * torch.rand(()), "`rand`"),
        (lambda x: x * random.random(), "`random`"),
        (lambda x: (LOG.append(1), x)[1], "`append`"),
        (lambda x: (print(), x)[1], "`print`"),
        (lambda x: nn.Dropout()(x), "`Dropout`"),
    ],
)
def test_what_stops_a_reading_is_named_and_has_no_effect(code, reason):
    state = torch.get_rng_state(), random.getstate()
    with pytest.raises(LeftAlone, match=reason):
        are_equal(code, lambda x: x)
    assert COUNT == 0 and not LOG
    assert torch.equal(torch.get_rng_state(), state[0]) and random.getstate() == state[1]


def test_the_numbers_catch_a_wrong_meaning(monkeypatch):
    monkeypatch.setitem(operations.MEANINGS, "tanh", operations.MEANINGS["sigmoid"])
    with pytest.raises(LeftAlone, match="other numbers"):
        are_equal(lambda x: x.tanh(), torch.sigmoid)
