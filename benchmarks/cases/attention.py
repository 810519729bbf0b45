"""The attention families."""

import functools
import random
from collections.abc import Callable, Iterable

from fusedformer.benchmarks.cases import attention_workloads as workloads
from fusedformer.benchmarks.core.records import Case, Options, Target
from fusedformer.benchmarks.core.spec import Family

_TOKENS = 16384
_HEAD_DIMS = (64, 128)
_MASKS = {"mask": ("causal", "full")}
_PLAIN_WORDS = _MASKS | {"level": ("op", "module")}
_TINY: Options = {"batch": 2, "heads": 2, "length": 24, "head_dim": 16}

_family = functools.partial(Family, optional=workloads.OPTIONAL)


def _shape(length: int, head_dim: int = 64, **others: int | str) -> Options:
    """16k tokens of a model 1024 wide."""
    batch, heads = max(1, _TOKENS // length), 1024 // head_dim
    return {"batch": batch, "heads": heads, "length": length, "head_dim": head_dim, **others}


def _sweep(
    lengths: Iterable[int], head_dims: Iterable[int] = _HEAD_DIMS, **others: int | str
) -> list[Options]:
    return [_shape(length, width, **others) for length in lengths for width in head_dims]


def _odd(shortest: int, longest: int, head_dim: int) -> Callable[[random.Random], Options]:
    return lambda draw: _shape(
        draw.randrange(shortest + 1, longest, 2), head_dim, heads=draw.choice([6, 10, 12, 14])
    )


def _bare_op(case: Case) -> bool:
    return case.word("level") == "op"


FAMILIES = [
    _family(
        "padded",
        "A1",
        "padding and causal as one dense mask, dropout 0.1, L 1k to 4k",
        [Target(2.5)],
        functools.partial(workloads.padded, dropout=10),
        defaults=_shape(2048, dtype="bf16"),
        quick=[_shape(1024)],
        full=_sweep([1024, 2048, 4096]),
        tiny=[_TINY],
        odd=_odd(1024, 4096, 128),
        optional=[*workloads.OPTIONAL, "mask"],
        words=_MASKS,
    ),
    _family(
        "fp32",
        "A2",
        "causal in fp32, at fp32 accuracy, L 256 to 4k",
        [Target(2.0)],
        workloads.plain,
        defaults=_shape(1024, mask="causal", level="op", dtype="fp32"),
        quick=[_shape(512)],
        full=[*_sweep([256, 1024, 4096]), _shape(256, level="module")],
        tiny=[_TINY],
        odd=_odd(256, 4096, 128),
        words=_PLAIN_WORDS,
        covers=_bare_op,
    ),
    _family(
        "short",
        "A3",
        "short sequences, L 32 to 128, 16k tokens",
        [Target(2.0)],
        workloads.plain,
        defaults=_shape(64, mask="causal", level="op", dtype="bf16"),
        quick=[{}],
        standard=[_shape(32, 16), _shape(128, level="module")],
        full=[*_sweep([32, 64, 128], [16, 64]), *_sweep([32, 128], [64], mask="full")],
        tiny=[_TINY | {"length": 7, "dtype": "fp16"}, _TINY | {"length": 7, "level": "module"}],
        odd=_odd(32, 128, 64),
        words=_PLAIN_WORDS,
        covers=_bare_op,
    ),
    _family(
        "packed",
        "A4",
        "packed documents as a dense mask that changes every step, L 4k",
        [Target(2.0)],
        workloads.packed,
        defaults=_shape(4096, dtype="bf16"),
        quick=[{"batch": 1}],
        full=_sweep([4096]),
        tiny=[_TINY],
        odd=_odd(3584, 4608, 128),
    ),
    _family(
        "bias",
        "A5",
        "a trainable bias, L 512 to 2k",
        [Target(2.0)],
        workloads.biased,
        defaults=_shape(1024, dtype="bf16"),
        quick=[_shape(512)],
        full=_sweep([512, 1024, 2048]),
        tiny=[_TINY],
        odd=_odd(512, 2048, 128),
        optional=[*workloads.OPTIONAL, "mask"],
        words=_MASKS,
    ),
    _family(
        "rope-attention",
        "A6",
        "causal with RoPE, against the best attention plus compiled RoPE, L 256 to 1k",
        [Target(1.25)],
        workloads.rotary,
        defaults=_shape(512, dtype="bf16"),
        quick=[{}],
        full=_sweep([256, 512, 1024]),
        tiny=[_TINY],
        odd=_odd(256, 1024, 128),
    ),
    _family(
        "long",
        "A7",
        "plain causal and full, L 1k to 16k",
        [Target(1.05, "SDPA cuDNN")],
        workloads.plain,
        defaults=_shape(4096, 128, mask="causal", level="op", dtype="bf16"),
        quick=[_shape(2048, 128)],
        full=[
            *_sweep([1024, 2048, 4096, 8192, 16384]),
            *_sweep([1024, 4096, 16384], mask="full"),
            _shape(4096, 128, dtype="fp16"),
            _shape(1024, 128, batch=1),
            _shape(1024, 128, batch=4, level="module"),
        ],
        tiny=[_TINY | {"batch": 1, "heads": 1, "length": 150, "mask": "full"}],
        odd=lambda draw: _odd(1024, 8192, 64)(draw) | {"mask": "full"},
        words=_PLAIN_WORDS,
        covers=_bare_op,
    ),
    _family(
        "decode",
        "A8",
        "decoding with GQA, a KV cache of 4k to 64k",
        [Target(0.9, "copy", "forward")],
        workloads.decode,
        defaults=_shape(16384, 128, batch=8, heads=32, kv_heads=8, dtype="bf16"),
        quick=[{"length": 4096}],
        full=[
            {"length": 4096},
            {"length": 65536},
            {"batch": 1, "length": 8192},
            {"batch": 1, "length": 65536},
            {"head_dim": 64},
        ],
        tiny=[_TINY | {"heads": 4, "kv_heads": 2, "length": 300}],
        odd=lambda draw: {
            "batch": draw.choice([3, 5, 7]),
            "heads": 28,
            "kv_heads": 4,
            "length": draw.randrange(4097, 65536, 2),
        },
    ),
    _family(
        "odd-length",
        "A9",
        "a dense padding mask whose length is no multiple of 16, as in most real batches",
        [Target(1.0)],
        workloads.padded,
        defaults=_shape(1001, mask="causal", dtype="bf16"),
        quick=[_shape(437)],
        full=[*_sweep([437, 1000, 1001, 2047]), _shape(437, mask="full")],
        tiny=[_TINY | {"length": 21, "q_length": 9, "mask": "full"}],
        words=_MASKS,
    ),
    _family(
        "gqa",
        "A10",
        "causal training with GQA at a small batch, which leaves dK/dV few programs",
        [Target(1.0)],
        workloads.plain,
        defaults=_shape(2048, batch=1, heads=14, kv_heads=2, mask="causal", dtype="bf16"),
        quick=[{}],
        full=[{"length": 8192}, {"batch": 2, "heads": 32, "kv_heads": 8, "head_dim": 128}],
        tiny=[_TINY | {"batch": 1, "heads": 4}],
        words=_MASKS,
    ),
    _family(
        "window",
        "A11",
        "a sliding window of 256 to 4k keys, L 4k to 16k",
        [Target(1.0)],
        workloads.plain,
        defaults=_shape(4096, 128, window=1024, mask="causal", dtype="bf16"),
        quick=[_shape(2048, 128, window=256)],
        full=[
            _shape(16384, 128, window=4096),
            _shape(4096, 64, window=256, mask="full"),
            _shape(8192, 128, q_length=512),
        ],
        tiny=[_TINY | {"window": 5, "q_length": 19}],
        words=_MASKS,
    ),
    _family(
        "paged",
        "A12",
        "decoding and chunked prefill on a paged KV cache of 4k to 64k",
        [Target(0.9, "copy", "forward")],
        workloads.paged,
        defaults=_shape(16384, 128, batch=8, heads=32, kv_heads=8, page_size=16, dtype="bf16"),
        quick=[{"length": 4096}],
        full=[
            {"page_size": 256},
            {"batch": 64, "length": 4001},
            {"batch": 1, "length": 65536},
            {"batch": 2, "q_length": 512},
        ],
        tiny=[_TINY | {"heads": 4, "kv_heads": 2, "length": 70}],
        covers=lambda case: "q_length" not in case.options,
    ),
]
