"""The families that the host bounds: tiny calls of each op, and small batches of whole models."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fusedformer.benchmarks.cases import attention_workloads, row_workloads, swapped_models
from fusedformer.benchmarks.cases.reference import TINY_GPT
from fusedformer.benchmarks.cases.swapped_models import STOCK
from fusedformer.benchmarks.cases.whole_model import MODEL_DTYPES, TINY
from fusedformer.benchmarks.core.device import Call
from fusedformer.benchmarks.core.records import Case, Options, Stage, Target
from fusedformer.benchmarks.core.spec import LIGER, Accuracy, Candidate, Family, Workload
from fusedformer.benchmarks.core.timing import in_turn
from fusedformer.benchmarks.peers.rows import ATEN

_OPS: dict[str, tuple[Callable[[Case, torch.device], Workload], Options]] = {
    "layer_norm": (row_workloads.norm, {"kind": "layer"}),
    "rms_norm": (row_workloads.norm, {"kind": "rms"}),
    "add_norm": (row_workloads.dropout_add_norm, {"kind": "layer"}),
    "rope": (row_workloads.rope, {"pairing": "half"}),
    "norm_rope": (row_workloads.norm_rope, {"pairing": "half"}),
    "swiglu": (row_workloads.gate, {}),
    "bias_relu": (row_workloads.bias_relu, {}),
    "loss": (row_workloads.loss, {"vocabulary": 1000}),
    "attention": (attention_workloads.plain, {"mask": "causal"}),
    "masked": (attention_workloads.padded, {}),
    "packed": (attention_workloads.packed, {}),
    "decode": (attention_workloads.decode, {"kv_heads": 1}),
    "paged": (attention_workloads.paged, {"kv_heads": 1, "page_size": 16}),
    "multihead": (attention_workloads.plain, {"mask": "causal", "level": "module"}),
}
_OP_SHAPES: list[Options] = [{}, {"rows": 200, "inputs": "changing"}]
_CHANGING_SHAPES = 16
_HEAD_DIM = 64


@dataclass(kw_only=True)
class _OnEachShape(Workload):
    """One op on each of several shapes in turn."""

    shapes: list[Workload]

    def start(self, candidate: Candidate, stage: Stage) -> Call:
        steps = [shape.start(shape.candidate(candidate.name), stage) for shape in self.shapes]
        return in_turn(steps) if len(steps) > 1 else steps[0]

    def check(self, candidate: Candidate, stage: Stage) -> Accuracy | None:
        return self.shapes[0].check(candidate, stage)


def _op(case: Case, device: torch.device) -> Workload:
    build, options = _OPS[case.word("op")]
    heads = max(1, case.size("width") // _HEAD_DIM)
    case = case.changed(batch=1, heads=heads, head_dim=_HEAD_DIM, **options)
    count = _CHANGING_SHAPES if case.word("inputs") == "changing" else 1
    lengths = [case.size("rows") + 3 * index for index in range(count)]
    shapes = [build(case.changed(rows=length, length=length), device) for length in lengths]
    for shape in shapes:
        shape.rotation = 1  # The device's caches have no part in host time.
    # This leaves out the compiled calls, whose host time is mostly the compiler's guards.
    candidates = shapes[0].candidates
    rivals = {LIGER, *(candidate.replaces for candidate in candidates)}
    chosen = [each for each in candidates if each.replaces or each.name in rivals]
    return _OnEachShape(shapes[0].work, chosen, rotation=count, shapes=shapes)


_BERT: Options = {"model": "bert", "mode": "inference", "layers": 12, "width": 512, "heads": 8}
_BERT |= {"feed_forward": 1024, "vocabulary": 1000, "batch": 8, "length": 128, "dtype": "bf16"}
_LLAMA: Options = {"model": "llama", "kv_heads": 2}
_DECODING: Options = _LLAMA | {"mode": "decoding", "batch": 1, "length": 160}
_MODELS: list[Options] = [
    {"model": "bert"},
    {"model": "gpt2"},
    {"model": "vit"},
    _LLAMA,
    {"model": "t5", "layers": 6},
    {"model": "nn.Transformer", "layers": 6},
    {"model": "encoder-decoder", "layers": 6},
    TINY_GPT,
]
_IN_BOTH_MODES = [model | {"mode": mode} for model in _MODELS for mode in ("inference", "training")]

_MODEL_FAMILY = Family(
    "model-host-time",
    "H2",
    "host time of swapped models on small batches, in inference and training",
    [Target(1.0, STOCK, "forward", "host")],
    swapped_models.workload,
    defaults=_BERT,
    tiny=[
        TINY | {"model": model, "mode": mode, "feed_forward": 32, "inputs": "changing"}
        for model, mode in (("bert", "inference"), ("vit", "training"), ("gpt", "training"))
    ],
    standard=[{}, {"inputs": "padded"}],
    full=[*_IN_BOTH_MODES, *(model | {"inputs": "changing"} for model in _IN_BOTH_MODES)],
    optional=swapped_models.OPTIONAL,
    words=swapped_models.WORDS | {"dtype": MODEL_DTYPES},
    covers=lambda case: case.word("mode") == "inference",
    needs="transformers",
)

FAMILIES = [
    Family(
        "host-time",
        "H1",
        "host time of a tiny call of each op",
        [Target(3.0, LIGER, metric="host"), Target(1 / 1.5, ATEN, metric="host")],
        _op,
        defaults={"op": "layer_norm", "rows": 32, "width": 256, "dtype": "bf16"},
        tiny=[{"rows": 4, "width": 64, "op": op} for op in ("layer_norm", "rope", "attention")],
        full=[shape | {"op": op} for shape in _OP_SHAPES for op in _OPS],
        optional=["inputs"],
        words={"op": tuple(_OPS), "inputs": ["changing"]},
        covers=lambda case: case.word("op") in ("layer_norm", "rms_norm"),
        parity=1 / 1.5,
    ),
    _MODEL_FAMILY,
    dataclasses.replace(
        _MODEL_FAMILY,
        name="decode-host-time",
        id="H3",
        summary="host time of a swapped Llama's decoding step, on a growing KV cache",
        targets=[Target(1 / 0.7, STOCK, "forward", "host")],
        defaults=_BERT | _DECODING,
        tiny=[TINY | {"feed_forward": 32}],
        standard=[{}],
        full=[{"batch": 8}, {"model": "qwen3"}],
        covers=lambda case: True,
    ),
]
