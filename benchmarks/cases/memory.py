"""The family that is about the peak memory of large swapped models."""

from fusedformer.benchmarks.cases import swapped_models
from fusedformer.benchmarks.cases.whole_model import MODEL_DTYPES, TINY
from fusedformer.benchmarks.core.records import Options, Target
from fusedformer.benchmarks.core.spec import LIGER, Family

_QWEN3: Options = {"model": "qwen3", "mode": "training", "layers": 16, "width": 2048, "heads": 16}
_QWEN3 |= {"kv_heads": 8, "feed_forward": 6144, "vocabulary": 151936}
_QWEN3 |= {"batch": 4, "length": 4096, "dtype": "bf16", "loss": "fused"}
_LONG_MISTRAL: Options = {"model": "mistral", "mode": "inference", "layers": 2, "width": 4096}
_LONG_MISTRAL |= {"heads": 32, "feed_forward": 14336, "vocabulary": 32000}
_LONG_MISTRAL |= {"batch": 1, "length": 65536, "window": 4096}
_TINY: Options = TINY | {"kv_heads": 1, "feed_forward": 32}

FAMILIES = [
    Family(
        "peak-memory",
        "P1",
        "peak memory: a 16-layer Qwen3 training on 16k tokens; Mistral reading 65,536",
        [Target(1 / 0.75, LIGER, metric="memory")],
        swapped_models.workload,
        defaults=_QWEN3,
        tiny=[_TINY, _LONG_MISTRAL | _TINY | {"window": 4}],
        standard=[{}, _LONG_MISTRAL],
        full=[{"layers": 2}],
        optional=swapped_models.OPTIONAL,
        words=swapped_models.WORDS | {"dtype": MODEL_DTYPES},
        covers=lambda case: case.word("mode") == "training" and case.size("layers") >= 16,
        needs="transformers",
    )
]
