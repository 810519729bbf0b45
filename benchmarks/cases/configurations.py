"""The main configurations of every kernel: cases that `inspect` and the tests compile."""

from collections.abc import Callable

import torch

from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.benchmarks.core.spec import OURS
from fusedformer.kernels import tiles

Configurations = dict[str, Callable[[], object]]

_HEAD_DIMS = (64, 128)
_ROWS = 8192


def _run(
    family: str, *, candidate: str = OURS, kernels: str | None = None, **changes: int | str
) -> Callable[[], object]:
    def run() -> None:
        case = FAMILIES[family].case(changes)
        workload = FAMILIES[family].build(case, torch.device("meta"))
        with tiles.forced(family=kernels):
            workload.start(workload.candidate(candidate), workload.last_stage)()

    return run


def _by_head_dim(label: str, family: str, **changes: int | str) -> Configurations:
    kernels = "hopper" if label.startswith("hopper") else None
    shape: dict[str, int | str] = {"batch": 4, "heads": 16} | changes
    return {
        f"{label} d{dim}": _run(family, candidate=OURS, kernels=kernels, head_dim=dim, **shape)
        for dim in _HEAD_DIMS
    }


ATTENTION: Configurations = {
    **_by_head_dim("attention causal bf16", "long"),
    **_by_head_dim("attention full fp16", "long", mask="full", dtype="fp16"),
    **_by_head_dim("attention causal fp32", "fp32", length=4096),
    **_by_head_dim("attention mask dropout bf16", "padded"),
    **_by_head_dim("attention odd mask bf16", "odd-length"),
    **_by_head_dim("attention bias bf16", "bias"),
    **_by_head_dim("attention rope bf16", "rope-attention", length=1024),
    **_by_head_dim("attention window bf16", "window"),
    **_by_head_dim("attention decode bf16", "decode", heads=32),
    "attention odd bias bf16 d64": _run("bias", batch=4, length=1001),
    "attention paged bf16 d128": _run("paged", batch=4),
    "attention gqa bf16 d64": _run("gqa"),
    "attention length 32 bf16 d16": _run("short", batch=4, length=32, head_dim=16),
    "attention length 128 bf16 d64": _run("short", batch=4, length=128),
    "attention packed bf16 d64": _run(
        "packed", candidate=f"{OURS} varlen", batch=136, heads=8, length=184, dropout=10
    ),
}
HOPPER: Configurations = {
    **_by_head_dim("hopper full fp16", "long", mask="full", dtype="fp16"),
    **_by_head_dim("hopper causal bf16", "long"),
    **_by_head_dim("hopper causal grouped bf16", "long", kv_heads=4),
    **_by_head_dim("hopper mask bf16", "packed"),
    **_by_head_dim("hopper mask dropout bf16", "padded", length=4096),
}
ROWS: Configurations = {
    "layer_norm bf16 64": _run("norm", rows=_ROWS, width=64),
    "layer_norm fp16 768": _run("norm", rows=_ROWS, width=768, dtype="fp16"),
    "layer_norm fp32 512 unbiased_std": _run(
        "norm", rows=_ROWS, width=512, kind="unbiased_std", dtype="fp32"
    ),
    "layer_norm bf16 16384": _run("norm", rows=_ROWS, width=16384),
    "rms_norm bf16 4096": _run("norm", rows=_ROWS, width=4096, kind="rms"),
    "add_norm bf16 4096 rms dropout": _run("add-norm", rows=_ROWS, width=4096, kind="rms"),
    "add_norm bf16+fp32 512 dropout": _run(
        "add-norm", rows=_ROWS, kind="unbiased_std", residual="fp32"
    ),
    "rope bf16 128": _run("rope", batch=4, heads=32, kv_heads=8),
    "rope fp32 64 interleaved": _run(
        "rope", batch=4, heads=32, kv_heads=8, head_dim=64, pairing="interleaved", dtype="fp32"
    ),
    "bias_relu_dropout bf16 2048": _run("bias-relu", rows=_ROWS),
    "swiglu bf16 5632": _run("swiglu", rows=_ROWS),
    "linear_cross_entropy bf16 50257": _run("loss", width=512),
    "linear_smoothed_kl bf16 37000": _run("loss", width=512, vocabulary=37000, kind="smoothed_kl"),
}


def main_configurations(architecture: int) -> Configurations:
    """By label, functions that run an op on meta tensors. Call them inside a dry run."""
    return ATTENTION | ROWS | (HOPPER if architecture == 90 else {})
