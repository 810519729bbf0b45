"""Seeded random combinations of attention's shapes, layouts and options."""

import random

import torch

from tests.kernels.attention.harness import DTYPES, tables


def random_call(rng: random.Random, device, *, longest=170):
    """`(q, k, v)` and options. On the meta device only their shapes matter."""
    dtype = rng.choice(DTYPES)
    batch, kv_heads, group = rng.choice([(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 3), (2, 1, 2)])
    heads = kv_heads * group
    q_len, k_len = (rng.randint(1, rng.choice([16, 70, longest])) for _ in range(2))
    dim = rng.choice([2, 16, 24, 32, 40, 64])

    def tensor(*shape, dtype=dtype, trained=True):
        order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.2 else None
        if order is None and len(shape) == 4 and rng.random() < 0.5:
            order = [0, 2, 1, 3]
        order = order or list(range(len(shape)))
        values = torch.randn([shape[axis] for axis in order]).to(device, dtype)
        return values.permute([order.index(axis) for axis in range(len(shape))]).requires_grad_(
            trained
        )

    def per_sample(low, high):
        return torch.tensor([rng.randint(low, high) for _ in range(batch)], device=device)

    def pairs_shape():
        return [size if rng.random() < 0.7 else 1 for size in (batch, heads, q_len, k_len)]

    def visible():
        shape = pairs_shape()
        kept = torch.rand(shape) > rng.choice([0.0, 0.3])
        return (kept & (torch.arange(shape[3]) <= rng.randint(0, k_len))).to(device)

    inputs = (
        tensor(batch, heads, q_len, dim),
        tensor(batch, kv_heads, k_len, dim),
        tensor(batch, kv_heads, k_len, rng.choice([dim, dim, 8, 48])),
    )
    choices = {
        "mask": visible,
        "causal": lambda: True,
        "scale": lambda: rng.uniform(0.05, 0.5),
        "dropout_p": lambda: rng.choice([0.1, 0.5]),
        "rope": lambda: tables(
            device, q_len + k_len + 40, rng.choice([dim, 2]), rng.random() < 0.5
        ),
        "kv_lengths": lambda: per_sample(0, k_len),
        "window": lambda: tuple(rng.choice([None, 0, 5, 70]) for _ in range(2)),
        "softcap": lambda: rng.choice([1.0, 30.0]),
        "bias": lambda: (
            tensor(*pairs_shape(), dtype=rng.choice([dtype, torch.float32]))
            if rng.random() < 0.6
            else visible().to(dtype).log()
        ),
        "alibi_slopes": lambda: torch.rand(rng.choice([(heads,), (batch, heads)])).to(device),
        "sinks": lambda: tensor(heads, dtype=torch.float32),
    }
    options = {name: make() for name, make in choices.items() if rng.random() < 0.35}
    lowest = 0 if "rope" in options else -20
    options["q_offset"] = per_sample(lowest, 40) if rng.random() < 0.4 else rng.randint(lowest, 40)
    return inputs, options
