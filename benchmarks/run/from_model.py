"""Cases with the shapes and options of a model's own calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from fusedformer.benchmarks.cases.suite import FAMILIES, users_case
from fusedformer.benchmarks.core.device import Call, Device
from fusedformer.benchmarks.core.records import DTYPES, Case, Options
from fusedformer.benchmarks.core.spec import Family
from fusedformer.benchmarks.model.interpreter import kernels_run_by
from fusedformer.benchmarks.model.loading import load
from fusedformer.benchmarks.model.passes import eagerly
from fusedformer.benchmarks.model.sides import both_sides, gpu_of
from fusedformer.benchmarks.model.state import State
from fusedformer.kernels.attention.heuristics import FEW_QUERIES, SHORT
from fusedformer.kernels.offline import interpret
from fusedformer.kernels.runtime.backend import autocast_dtype
from fusedformer.kernels.runtime.plans.cache import observe_calls

ModelSource = str | tuple[nn.Module, Call]
"""A model as the commands name it, or a model and its step."""
Arguments = Mapping[str, Any]
Shape = tuple[str, Options]
"""A family, and the changes to its defaults."""

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def model_and_step(source: ModelSource, device: Device, sizes: Options) -> tuple[nn.Module, Call]:
    takes = ("batch", "length", "dtype") if isinstance(source, str) else ()
    if others := [name for name in sizes if name not in takes]:
        raise ValueError(f"The shapes come from the model's calls. Leave out {', '.join(others)}.")
    match source:
        case str():
            return load(source, device, **cast(Any, sizes))
        case (nn.Module() as model, step) if callable(step):
            return model, step
    raise TypeError(f"Expected from_model to be (model, step), got {type(source).__name__}.")


def plan_for(
    model: nn.Module, step: Call, families: Sequence[Family], swap_options: Mapping[str, object]
) -> list[Case]:
    """The cases of `families` that `step` runs once `model` is swapped. It is left as it was."""
    on_cpu = gpu_of(model) is None
    with both_sides(model, swap_options) as sides:
        sides.after()
        # Off the GPU a swapped module calls our ops only under `interpret`. They need not run.
        skipped = kernels_run_by(lambda launch: None)
        with State(model).preserved(), eagerly(), interpret(on_cpu), skipped:
            cases = cases_of(step)
    names = [family.name for family in families]
    chosen = {case.key: case for case in cases if case.family in names}
    if not chosen:
        found = ", ".join(sorted({case.family for case in cases}))
        raise ValueError(
            f"The model's calls belong to other families: {found}."
            if found
            else "The step called none of fusedformer's ops. `fusedformer check` says why."
        )
    return list(chosen.values())


def cases_of(step: Call) -> list[Case]:
    """A case for each distinct call that `step` makes to one of our ops. Values are not kept."""
    shapes: dict[str, Shape] = {}

    def note(op: str, arguments: Arguments) -> None:
        first = next(iter(arguments.values()))
        if op in _READERS and first.numel() and first.dtype in _DTYPE_NAMES:
            family, options = shape = _READERS[op](arguments)
            # A KV cache grows with each token, and its last length stands for all.
            growing = {"length": 0} if family in ("decode", "paged") else {}
            shapes[repr((family, options | growing))] = shape

    with observe_calls(note):
        step()
    return [users_case(FAMILIES[family], options) for family, options in shapes.values()]


def _attention(arguments: Arguments) -> Shape:
    call = {**arguments, **arguments.get("options", {})}
    (batch, heads, q_length, head_dim), (_, kv_heads, length, _) = call["q"].shape, call["k"].shape
    paging: Options = {}
    if call.get("block_table") is not None:
        paging, length = {"page_size": length}, length * call["block_table"].shape[1]
    mask, bias = call.get("mask"), call.get("bias")
    left, right = call.get("window") or (None, None)
    causal = q_length <= length and bool(call.get("causal") or right == 0 or _is_causal(mask))
    options: Options = {"batch": batch, "heads": heads, "length": length, "head_dim": head_dim}
    options |= {"dtype": _dtype(call["q"], autocast=True)}
    unusual = {
        "kv_heads": kv_heads if kv_heads != heads else 0,
        "q_length": q_length if q_length != length else 0,
        "window": (left or 0) * (q_length <= length),
        "dropout": _percent(call.get("dropout_p", 0.0)),
    }
    options |= {name: value for name, value in unusual.items() if value}
    masking: Options = {"mask": "causal" if causal else "full"}

    # A bias that all heads share and that is not learnt is a mask in floats.
    if bias is not None and (bias.requires_grad or bias.shape[-3:-2] not in ((), (1,))):
        return "bias", options | masking
    if call.get("rope") is not None and causal:
        return "rope-attention", options
    if paging or (q_length <= FEW_QUERIES and q_length < length and (causal or q_length == 1)):
        options |= {"kv_heads": kv_heads, "q_length": q_length, "dropout": 0}
        return "paged" if paging else "decode", options | paging
    if mask is not None or bias is not None or call.get("kv_lengths") is not None:
        return "padded", options | masking | {"dropout": unusual["dropout"]}
    if "window" in options:
        return "window", options | masking
    if options["dtype"] == "fp32":
        return "fp32", options | masking
    return "short" if length <= SHORT else "long", options | masking


def _is_causal(mask: object) -> bool:
    """Whether no query sees a key after its own, with the last query at the last key."""
    if not isinstance(mask, Tensor) or mask.ndim < 2 or mask.shape[-2] == 1:
        return False
    return not mask.triu(mask.shape[-1] - mask.shape[-2] + 1).any()


def _packed(call: Arguments) -> Shape:
    tokens, heads, head_dim = call["q"].shape
    length = min(tokens, 4 * call["max_seqlen_q"])  # The family's longest document is a quarter.
    options: Options = {"batch": tokens // length, "heads": heads, "length": length}
    options |= {"head_dim": head_dim, "kv_heads": call["k"].shape[1]}
    options |= {"dropout": _percent(call["dropout_p"]), "dtype": _dtype(call["q"], autocast=True)}
    return "packed", options


def _norm(call: Arguments, kind: str) -> Shape:
    x, shape = call["input"], call["normalized_shape"]
    width = shape if isinstance(shape, int) else torch.Size(shape).numel()
    return "norm", {"rows": x.numel() // width, "width": width, "kind": kind, "dtype": _dtype(x)}


def _add_norm(call: Arguments) -> Shape:
    options = _rows(call["x"]) | {"kind": call["kind"]}
    wider = call["residual"].dtype == torch.float32 != call["x"].dtype
    return "add-norm", options | ({"residual": "fp32"} if wider else {})


def _rope(call: Arguments) -> Shape:
    q = call.get("q", call.get("x"))
    k = call.get("k", q)
    batch, (length, head_dim) = len(q) if q.ndim > 2 else 1, q.shape[-2:]
    heads, kv_heads = (x.numel() // (batch * x.shape[-2] * head_dim) for x in (q, k))
    options: Options = {"batch": batch, "heads": heads, "length": length, "head_dim": head_dim}
    options |= {"pairing": "interleaved" if call["interleaved"] else "half", "dtype": _dtype(q)}
    return "rope", options | ({"kv_heads": kv_heads} if kv_heads != heads else {})


def _normed_rope(call: Arguments) -> Shape:
    return "norm-rope", _rope(call)[1]


def _gate(call: Arguments) -> Shape:
    gate = call["gate"]
    return "swiglu", _rows(gate if call["up"] is not None else gate.chunk(2, -1)[0])


def _loss(call: Arguments, kind: str) -> Shape:
    options: Options = {"vocabulary": len(call["weight"]), "kind": kind}
    return "loss", _rows(call["hidden"]) | options | {
        "dtype": _dtype(call["hidden"], autocast=True)
    }


def _rows(x: Tensor) -> Options:
    return {"rows": x.shape[:-1].numel(), "width": x.shape[-1], "dtype": _dtype(x)}


def _dtype(x: Tensor, *, autocast: bool = False) -> str:
    return _DTYPE_NAMES[(autocast_dtype(x) if autocast else None) or x.dtype]


def _percent(probability: float) -> int:
    return min(round(100 * probability), 99)


_READERS: dict[str, Callable[[Arguments], Shape]] = {
    "attention": _attention,
    "attention_with_lse": _attention,
    "routed_attention": _attention,
    "varlen_attention": _packed,
    "varlen_attention_with_lse": _packed,
    "layer_norm": lambda call: _norm(call, "unbiased_std" if call["unbiased_std"] else "layer"),
    "rms_norm": lambda call: _norm(call, "rms"),
    "add_norm": _add_norm,
    "rope": _rope,
    "rope_qk": _rope,
    "rms_norm_rope_qk": _normed_rope,
    "gated": _gate,
    "bias_relu_dropout": lambda call: ("bias-relu", _rows(call["x"])),
    "linear_cross_entropy": lambda call: _loss(call, "cross_entropy"),
    "linear_smoothed_kl": lambda call: _loss(call, "smoothed_kl"),
}
