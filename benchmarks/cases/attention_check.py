"""Checking attention at full size against an oracle that only has room for a slice of it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusedformer.benchmarks.cases.ops import Inputs, needs_terms, seeded, with_drop_rate
from fusedformer.benchmarks.core.spec import Accuracy
from fusedformer.benchmarks.peers.setting import Setting
from fusedformer.kernels.accuracy import Formula, compare
from fusedformer.kernels.accuracy.attention_terms import attention_terms
from fusedformer.kernels.reference import attention as reference
from fusedformer.kernels.reference.rope import rope

MOST_SCORES = 2**24
"""The oracle holds several float64 tensors of this many elements."""

Index = tuple[slice, ...]


def check_attention(setting: Setting, function: Formula, inputs: Inputs) -> Accuracy:
    """Run `function` on the whole of `inputs`, and judge a slice of its outputs and gradients.

    Only the slice gets an incoming gradient, so the rest adds nothing to dK, dV or the bias's.
    """
    index = _choose_slice(inputs["q"], inputs["k"])
    queries = index["q"][2]
    parts: Inputs = {
        name: inputs[name].detach()[index[name]].requires_grad_(inputs[name].requires_grad)
        for name in ("q", "k", "v", "bias")
        if name in inputs
    }
    visible = inputs["mask"][index["mask"]] if setting.masked else setting.band(queries)
    function = seeded(function)
    keep = _kept(function, inputs, index["q"]) if setting.dropout_p else None

    def on_whole(**parts: Tensor) -> Tensor:
        whole = {name: inputs[name].detach().clone() for name in parts}
        for name, part in parts.items():
            whole[name][index[name]] = part
        return cast(Tensor, function(**inputs | whole))[index["q"]]

    def rotated(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if setting.rope is None:
            return q, k
        cos, sin, interleaved = setting.rope
        q_cos, q_sin = (table[setting.q_offset :][queries] for table in (cos, sin))
        q = rope(q, q_cos, q_sin, interleaved=interleaved)
        return q, rope(k, cos, sin, interleaved=interleaved)

    factors = None if keep is None else keep.double() / (1 - setting.dropout_p)
    options: dict[str, Any] = {"mask": visible} | (
        {} if factors is None else {"dropout_factors": factors}
    )

    def formula(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        return reference.attention(*rotated(q, k), v, bias=bias, **options)

    def terms(exact: Mapping[str, Tensor], gradients: Sequence[Tensor]) -> dict[str, Tensor]:
        q, k = rotated(exact["q"], exact["k"])
        return attention_terms({**exact, "q": q, "k": k}, gradients, **options)

    def efficient(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return functional.scaled_dot_product_attention(
                *rotated(q, k), v, visible, enable_gqa=setting.gqa
            )

    # On tensor cores, fp32 is held to the error of the one peer that uses them too.
    on_tensor_cores = parts["q"].is_cuda and parts["q"].dtype == torch.float32
    yardstick = efficient if on_tensor_cores and keep is None and "bias" not in parts else None
    floor = terms if needs_terms(parts["q"].dtype, setting.length) else None
    accuracy = Accuracy.worst(compare(on_whole, formula, parts, terms=floor, yardstick=yardstick))
    if keep is None:
        return accuracy
    drawn = keep.flatten() if visible is None else keep[visible.expand_as(keep)]
    return with_drop_rate(accuracy, drawn, setting.dropout_p)


def _choose_slice(q: Tensor, k: Tensor) -> dict[str, Index]:
    """Everything if it fits. Else the last group of heads, then every nth sample and query."""
    (batch, heads, rows, _), (_, kv_heads, keys, width) = q.shape, k.shape
    everything = slice(None)
    q_heads = key_heads = everything
    per_head = max(rows, width) * keys  # In decoding, K and V outgrow the scores.
    if batch * heads * per_head > MOST_SCORES:
        heads //= kv_heads
        q_heads, key_heads = slice(-heads, None), slice(-1, None)
    samples = _spread(batch, MOST_SCORES // (heads * per_head))
    queries = _spread(rows, MOST_SCORES // (heads * keys))
    return {
        "q": (samples, q_heads, queries),
        "k": (samples, key_heads),
        "v": (samples, key_heads),
        "mask": (samples, everything, queries),
        "bias": (everything, q_heads, queries),
    }


def _spread(size: int, most: int) -> slice:
    """At most `most` indices, ending with the last. An odd step visits every row of a tile."""
    step = math.ceil(size / max(1, most)) | 1
    return slice((size - 1) % step, None, step)


def _kept(function: Formula, inputs: Inputs, index: Index) -> Tensor:
    """Which probabilities a seeded `function` keeps, read from its outputs.

    With q = 0 every visible probability is positive, and a one-hot V copies `head_dim` of them to
    each row of the output. This needs nothing from the implementation, so it serves peers too.
    """
    q, v = inputs["q"], inputs["v"]
    flat = torch.zeros_like(q).requires_grad_(q.requires_grad)
    keys, width = v.shape[2:]
    blocks = []
    for start in range(0, keys, width):
        picker = torch.zeros_like(v)
        picker[:, :, start : start + width].diagonal(dim1=2, dim2=3).fill_(1)
        out: Any = function(**inputs | {"q": flat, "v": picker.requires_grad_(v.requires_grad)})
        blocks.append(out.detach()[index] != 0)
    return torch.cat(blocks, dim=-1)[..., :keys]
