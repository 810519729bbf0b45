"""The families of the ops that work row by row: norms, RoPE, activations and the loss."""

import random

from fusedformer.benchmarks.cases import row_workloads as workloads
from fusedformer.benchmarks.core.records import Options, Target
from fusedformer.benchmarks.core.spec import Family
from fusedformer.benchmarks.peers.rows import ATEN

_TINY: Options = {"rows": 9, "width": 80}
_NO_PEER_AHEAD = [Target(1.0, None, "forward"), Target(1.0)]


def _filling(width: int, megabytes: int = 64, **others: int | str) -> Options:
    """A shape whose 16-bit input is at least that large."""
    return {"rows": -(-megabytes * 2**19 // width), "width": width, **others}


def _odd(draw: random.Random) -> Options:
    return _filling(8 * draw.randrange(25, 750, 2), draw.randint(65, 99))


FAMILIES = [
    Family(
        "norm",
        "N1",
        "LayerNorm and RMSNorm, widths 64 to 16k, 64 MB and up",
        [Target(0.95, "copy", "forward"), Target(0.85, "copy", "backward"), *_NO_PEER_AHEAD],
        workloads.norm,
        defaults=_filling(1024, kind="layer", dtype="bf16"),
        tiny=[_TINY, _TINY | {"kind": "rms", "dtype": "fp32"}],
        quick=[{}, _filling(4096, kind="rms")],
        standard=[_filling(4096, kind="rms")],
        full=[
            *(_filling(2**n, kind=kind) for n in range(6, 15, 2) for kind in ("layer", "rms")),
            _filling(4096, 256),
            _filling(1024, dtype="fp32"),
            _filling(1024, dtype="fp16"),
            _filling(1001),
            _filling(512, 1),
        ],
        odd=_odd,
        words={"kind": workloads.NORM_KINDS},
        covers=lambda case: case.size("rows") * case.size("width") >= 2**25,
    ),
    Family(
        "add-norm",
        "N2",
        "dropout + residual + norm",
        [Target(2.0, ATEN), Target(1.0)],
        workloads.dropout_add_norm,
        defaults=_filling(512, kind="layer", dtype="bf16"),
        tiny=[_TINY | {"dtype": "fp16"}, _TINY | {"kind": "unbiased_std", "residual": "fp32"}],
        quick=[{}],
        full=[
            _filling(4096),
            _filling(4096, kind="rms"),
            _filling(64),
            _filling(512, dtype="fp32"),
            _filling(512, kind="unbiased_std", residual="fp32"),
        ],
        odd=_odd,
        optional=["residual"],
        words={"kind": workloads.NORM_KINDS, "residual": ["fp32"]},
    ),
    Family(
        "rope",
        "R1",
        "RoPE of q and k, both pairings",
        [Target(0.9, "copy", "forward"), Target(0.9, "copy")],
        workloads.rope,
        defaults={"batch": 8, "heads": 16, "length": 2048, "head_dim": 128}
        | {"pairing": "half", "dtype": "bf16"},
        tiny=[
            {"batch": 2, "heads": 2, "length": 9, "head_dim": 16, "pairing": pairing}
            for pairing in ("half", "interleaved")
        ],
        quick=[{}],
        full=[
            {"pairing": "interleaved"},
            {"head_dim": 64},
            {"head_dim": 64, "pairing": "interleaved"},
            {"batch": 256, "length": 64},
            {"dtype": "fp32"},
        ],
        odd=lambda draw: {
            "heads": draw.choice([12, 20, 28]),
            "length": draw.randrange(1501, 3000, 2),
            "head_dim": draw.choice([64, 80, 96]),
            "pairing": "interleaved",
        },
        optional=["kv_heads"],
        words={"pairing": ("half", "interleaved")},
    ),
    Family(
        "norm-rope",
        "R2",
        "RMSNorm of each head of q and k, then RoPE, as in Qwen3",
        _NO_PEER_AHEAD,
        workloads.norm_rope,
        defaults={"batch": 8, "heads": 16, "length": 2048, "head_dim": 128}
        | {"pairing": "half", "dtype": "bf16"},
        tiny=[{"batch": 2, "heads": 2, "length": 9, "head_dim": 16, "kv_heads": 1}],
        quick=[{"kv_heads": 8}],
        standard=[{"kv_heads": 8}],
        full=[{"head_dim": 64}, {"head_dim": 256, "heads": 8}],
        optional=["kv_heads"],
        words={"pairing": ("half", "interleaved")},
    ),
    Family(
        "swiglu",
        "F1",
        "the gate of a feed-forward block",
        _NO_PEER_AHEAD,
        workloads.gate,
        defaults=_filling(5632, dtype="bf16"),
        tiny=[_TINY],
        quick=[{}],
        full=[_filling(2048), _filling(14336), _filling(5632, dtype="fp32")],
        odd=_odd,
    ),
    Family(
        "bias-relu",
        "F2",
        "bias + ReLU + dropout",
        _NO_PEER_AHEAD,
        workloads.bias_relu,
        defaults=_filling(2048, dtype="bf16"),
        tiny=[_TINY],
        quick=[{}],
        full=[_filling(256), _filling(1536), _filling(2048, dtype="fp32")],
        odd=_odd,
    ),
    Family(
        "loss",
        "L1",
        "the output projection with its loss, vocabularies of 37k to 128k",
        [Target(1.0), Target(2.0, ATEN, metric="memory")],
        workloads.loss,
        defaults={"rows": 8192, "width": 768, "vocabulary": 50257}
        | {"kind": "cross_entropy", "dtype": "bf16"},
        tiny=[
            {"rows": 9, "width": 16, "vocabulary": 70, "kind": kind}
            for kind in ("cross_entropy", "smoothed_kl")
        ],
        quick=[{}],
        full=[
            {"width": 512, "vocabulary": 37000, "kind": "smoothed_kl"},
            {"rows": 4096, "width": 2048, "vocabulary": 128256},
        ],
        words={"kind": ("cross_entropy", "smoothed_kl")},
    ),
]
