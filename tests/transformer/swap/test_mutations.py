"""Accepted classes, mutated at random. Swapped or left, they never give a wrong value."""

import copy
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedformer as ff
from tests.transformer.swap.helpers import assert_same, randomise

# The lines of each `forward(self, x)`. Each assigns `h`, and a mutation may follow any.
PROGRAMS = {
    "rms norm": [
        "h = x.float()",
        "h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + self.eps)",
        "h = self.weight * h.to(x.dtype)",
    ],
    "layer norm": [
        "h = x - x.mean(-1, keepdim=True)",
        "h = h / (h.square().mean(-1, keepdim=True) + self.eps).sqrt()",
        "h = h * self.weight + self.bias",
    ],
    "gated": ["h = self.a(x)", "h = F.silu(h) * self.b(x)", "h = self.c(h)"],
    "merged gate": [
        "h = self.a(x)",
        "h = self.act(h[..., :8]) * h[..., 8:]",
        "h = self.c(h)",
    ],
    "relu": ["h = self.a(x)", "h = self.dropout(h.relu())", "h = self.c(h)"],
    "relu last": ["h = self.a(x)", "h = self.dropout(h).relu()", "h = self.c(h)"],
    "gelu": ["h = x + 0.044715 * x**3", "h = 0.5 * x * (1 + torch.tanh(0.7978845608 * h))"],
    "attention": [
        "q, k, h = (f(x).view(len_(x), -1, 2, 4).transpose(1, 2) for f, x in inputs)",
        "v, h = h, q @ k.mT * self.d_k**-0.5",
        "h = h if mask is None else h.masked_fill(mask[:, None] == 0, -1e9)",
        "h = self.dropout(h.softmax(-1)) @ v",
        "h = self.linears[3](h.transpose(1, 2).flatten(2))",
    ],
}
OPS = [
    *("h = h.clamp(-40, 40)", "h = h * 1.01", "h = h + 0.01", "h = -h", "h = h.detach()"),
    *("h = h.half().float()", "h = (h + 4096.0) - 4096.0", "h = h.flip(-2)", "h = h * h"),
    *(
        "h = h * self.gain",
        "h = h * GAIN",
        "h = self.edit(h)",
        "h = helper(h)",
        "h = self.extra(h)",
    ),
    *("h = h * self.config.gain", "h = h.contiguous()", "h *= 2", "h = h / h.size(-2)"),
    "h = F.dropout(h, 1.0, self.training)",
]
CONDITIONS = [
    *("self.training", "not self.training", "x.dim() == 4", "x.size(-2) > 20", "self.switch"),
    *("x.shape[0] == 1", "x.requires_grad", "x.dtype == torch.float32", "h.abs().max() > 30"),
    *("SWITCH", "hasattr(self, 'later')", "self.optional is not None", "torch.is_grad_enabled()"),
    *("x.device.type in ('cpu', 'cuda')", "x.device.type != 'meta'", "x.shape[-2:] == (24, 8)"),
]
EFFECTS = ["self.seen = h.detach().mean()", "self.log.append(1)", "self.calls += 1", "x.mul_(0.5)"]
EDITS = {
    "eps": lambda m, names: setattr(m, "eps", 0.5),
    "gain": lambda m, names: setattr(m, "gain", 3.0),
    "tensor gain": lambda m, names: setattr(m, "gain", torch.tensor(1.5)),
    "switch": lambda m, names: setattr(m, "switch", True),
    "later": lambda m, names: setattr(m, "later", 1),
    "optional": lambda m, names: setattr(m, "optional", 1),
    "config": lambda m, names: setattr(m.config, "gain", 2.0),
    "globals": lambda m, names: names.update(GAIN=2.0, SWITCH=True),
    "helper": lambda m, names: names.update(helper=torch.sin),
    "instance method": lambda m, names: setattr(m, "edit", torch.sin),
    "class method": lambda m, names: setattr(names["Mutant"], "edit", lambda self, h: h.sin()),
    "child": lambda m, names: setattr(m, "extra", nn.Tanh()),
    "activation": lambda m, names: setattr(m, "act", nn.Tanh()),
}


class Settings:
    gain = 1.0


def mutate(lines, rng):
    lines = list(lines)
    for _ in range(rng.randint(1, 2)):
        statement = rng.choice(EFFECTS if rng.random() < 0.15 else OPS)
        if rng.random() < 0.5:
            statement = f"if {rng.choice(CONDITIONS)}: {statement}"
        lines.insert(rng.randint(1, len(lines)), statement)
    return lines


def build(kind, lines):
    """A module with this `forward`, and the globals of its class."""
    head = "def forward(self, x):"
    if kind == "attention":
        head = "def forward(self, x, key, value, mask=None):\n"
        head += "    inputs = zip(self.linears, (x, key, value))"
    names = {"torch": torch, "F": F, "GAIN": 1.0, "SWITCH": False, "helper": lambda h: h}
    names["len_"] = lambda x: x.size(0)
    exec("\n    ".join([head, *lines, "return h"]), names)
    members = {"forward": names["forward"], "edit": lambda self, h: h}
    names["Mutant"] = type(kind.title().replace(" ", ""), (nn.Module,), members)
    module = names["Mutant"]()
    vars(module).update(eps=1e-5, gain=1.0, switch=False, optional=None, config=Settings())
    vars(module).update(log=[], calls=0, seen=None, extra=lambda h: h, h=2, d_k=4)
    if "norm" in kind:
        module.weight, module.bias = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(8))
    elif kind == "attention":
        module.linears = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        module.dropout = nn.Dropout(0.0)
    elif kind != "gelu":
        module.a, module.c = nn.Linear(8, 16 if kind == "merged gate" else 8), nn.Linear(8, 8)
        module.dropout, module.act = nn.Dropout(0.0), nn.GELU()
        if kind == "gated":
            module.b = nn.Linear(8, 8)
    return randomise(module), names


def observe(module, kind, x, training):
    """All that a call shows: its result, its gradient, its input afterwards, and what it stores."""
    leaf = x.clone().requires_grad_(training)
    given = leaf * 1
    masks = [(given[:, None, :, 0] > 0).detach()] if training else []
    arguments = (given, given, given, *masks) if kind == "attention" else (given,)
    try:
        with torch.set_grad_enabled(training):
            out = module.train(training)(*arguments)
            if out.requires_grad:
                out.sin().sum().backward()
    except RuntimeError:  # The mutant overwrites what its own backward pass needs.
        return None
    counts = torch.tensor([len(module.log), module.calls])
    return out.detach(), leaf.grad, given.detach(), module.seen, counts


def compare(original, swapped, kind, device):
    shapes = [(1, 24, 8), (2, 3, 8) if kind == "attention" else (2, 1, 3, 8)]
    for training, shape, scale in zip((False, True), shapes, (20.0, 0.5), strict=True):
        x = scale * torch.randn(shape, device=device)
        expected = observe(original, kind, x, training)
        if expected is not None:
            for actual, wanted in zip(observe(swapped, kind, x, training), expected, strict=True):
                assert_same(actual, wanted, 1e-3)


def check_mutants(kind, seeds, device):
    accepted = 0
    for seed in seeds:
        rng = random.Random(f"{kind} {seed}")
        lines = mutate(PROGRAMS[kind], rng)
        original, names = build(kind, lines)
        swapped = copy.deepcopy(original.to(device))
        if not ff.swap(swapped).swapped:
            continue
        accepted += 1
        for edits in ([], rng.sample(sorted(EDITS), 7)):
            for name in edits:
                EDITS[name](original, names), EDITS[name](swapped, names)
            try:
                with warnings.catch_warnings(action="ignore", category=ff.FallbackWarning):
                    compare(original, swapped, kind, device)
            except AssertionError as error:
                error.add_note("\n".join([*lines, f"after the edits {edits}"]))
                raise
    return accepted


@pytest.mark.parametrize("kind", PROGRAMS)
def test_the_class_itself_is_swapped(kind, device, launches):
    original, _ = build(kind, PROGRAMS[kind])
    swapped = copy.deepcopy(original.to(device))
    assert ff.swap(swapped).swapped
    compare(original, swapped, kind, device)
    assert bool(launches) == (kind != "gelu")


@pytest.mark.parametrize("kind", PROGRAMS)
def test_mutants(kind, device):
    assert 0 < check_mutants(kind, range(12), device) < 12


@pytest.mark.slow
@pytest.mark.parametrize("kind", PROGRAMS)
def test_many_mutants(kind, device):
    assert check_mutants(kind, range(12, 112), device)
