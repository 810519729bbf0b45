"""Other people's attention."""

import functools
import re
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusedformer.benchmarks.cases.ops import Implementation, compiled, compiled_peer
from fusedformer.benchmarks.core.spec import NAIVE, RefusedError
from fusedformer.benchmarks.peers.rows import naive_rope, require_gpu
from fusedformer.kernels.accuracy import Formula
from fusedformer.kernels.rope.tables import RopeTables

BACKENDS = {
    "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION,
    "SDPA flash": SDPBackend.FLASH_ATTENTION,
    "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
}

# Past this length a compiler cannot make up for storing the scores.
_LONGEST_COMPILED_NAIVE = 512
_LONGEST_CAPTURED_NAIVE = 1024


@dataclass(frozen=True)
class Setting:
    """What an attention case asks for, apart from its tensors.

    Those are `q`, `k` and `v`, and perhaps `mask` or `bias`. Packed documents also come as
    `documents`, an id per token, and as `boundaries`, for the peers that can use them.
    """

    device: torch.device
    length: int
    causal: bool = False
    dropout_p: float = 0.0
    rope: RopeTables | None = None
    grouped: bool = False
    longest_document: int = 0
    """Nonzero if documents are packed."""


def naive(setting: Setting) -> Formula:
    """The textbook formula, with no care for rows that see nothing: the cases have none."""
    future = None
    if setting.causal:
        positions = torch.arange(setting.length, device=setting.device)
        future = positions[:, None] < positions

    def attend(q: Tensor, k: Tensor, v: Tensor, **others: Tensor) -> Tensor:
        if setting.rope:
            q, k = naive_rope(setting.rope)(q, k)
        if setting.grouped:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        scores = q * q.shape[-1] ** -0.5 @ k.mT
        if "bias" in others:
            scores = scores + others["bias"]
        hidden = ~others["mask"] if "mask" in others else future
        if hidden is not None:
            scores = scores.masked_fill(hidden, -torch.inf)
        return functional.dropout(scores.softmax(-1), setting.dropout_p) @ v

    return attend


def sdpa(setting: Setting) -> Formula:
    """With whichever backends are enabled."""

    def attend(q: Tensor, k: Tensor, v: Tensor, **others: Tensor) -> Tensor:
        mask = others.get("mask", others.get("bias"))
        return functional.scaled_dot_product_attention(
            q, k, v, mask, setting.dropout_p, setting.causal, enable_gqa=setting.grouped
        )

    return attend


def _folded(setting: Setting) -> Formula:
    """Decoding with each group's query heads as the rows of one head, which any backend takes."""

    def attend(q: Tensor, k: Tensor, v: Tensor, **_: Tensor) -> Tensor:
        rows = q.reshape(*k.shape[:2], -1, q.shape[-1])
        return functional.scaled_dot_product_attention(rows, k, v).reshape(q.shape)

    return attend


def _with_reason(attend: Formula) -> Formula:
    """SDPA says why a backend refuses only in warnings, so the first call listens to them."""
    accepted: set[bool] = set()

    def call(**inputs: Tensor) -> Any:
        if inputs["q"].requires_grad in accepted:
            return attend(**inputs)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                out = attend(**inputs)
            except RuntimeError as error:
                if not re.search("No (available kernel|viable backend)", str(error)):
                    raise
                texts = (str(warning.message).split(" (Triggered")[0] for warning in caught)
                reasons = [text for text in texts if not re.search("because:|disabled", text)]
                raise RefusedError(" ".join(reasons) or "Has no kernel for this input.") from error
        accepted.add(inputs["q"].requires_grad)
        return out

    return call


def _after_compiled_rope(attend: Formula, setting: Setting) -> Formula:
    if setting.rope is None:
        return attend
    rotate = compiled(naive_rope(setting.rope), setting.device)

    def call(q: Tensor, k: Tensor, v: Tensor) -> Any:
        q, k = rotate(q, k)
        return attend(q=q, k=k, v=v)

    return call


def _flex(setting: Setting) -> Formula:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if setting.dropout_p:
        raise RefusedError("Has no dropout.")
    length, device = setting.length, setting.device
    fixed = None
    if setting.causal:
        fixed = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, device)

    def document_mask(documents: Tensor) -> Any:
        def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (i >= j) & (documents[b, i] == documents[b, j])

        return create_block_mask(visible, len(documents), None, length, length, device)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, block_mask: Any) -> Any:
        if setting.rope:
            q, k = naive_rope(setting.rope)(q, k)
        score_mod = None if bias is None else lambda score, b, h, i, j: score + bias[0, h, i, j]
        return flex_attention(q, k, v, score_mod, block_mask, enable_gqa=setting.grouped)

    build, run = compiled(document_mask, device), compiled(attend, device)

    def call(q: Tensor, k: Tensor, v: Tensor, **others: Tensor) -> Any:
        if device.type != "cuda" and q.requires_grad:
            raise RefusedError("Has no backward pass on the CPU.")
        block_mask = build(others["documents"]) if setting.longest_document else fixed
        return run(q, k, v, others.get("bias"), block_mask)

    return call


def over_documents(varlen: Any, longest: int, **causal: Any) -> Formula:
    """A function of packed `[tokens, heads, head_dim]` tensors, as one of the usual inputs."""

    def attend(q: Tensor, k: Tensor, v: Tensor, boundaries: Tensor, **_: Tensor) -> Tensor:
        packed = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        out: Tensor = varlen(*packed, boundaries, boundaries, longest, longest, **causal)
        return torch.unflatten(out, 0, (len(q), -1)).transpose(1, 2)

    return attend


def _varlen(setting: Setting) -> Formula:
    from torch.nn.attention.varlen import varlen_attn

    if setting.dropout_p:
        raise RefusedError("Has no dropout.")
    require_gpu(setting.device)
    return over_documents(varlen_attn, setting.longest_document, window_size=(-1, 0))


def implementations(setting: Setting) -> list[Implementation]:
    rope, packed = setting.rope, setting.longest_document > 0

    def backend(name: str, form: Any = sdpa, suffix: str = "") -> Implementation:
        return Implementation(
            name + suffix,
            lambda: _after_compiled_rope(_with_reason(form(setting)), setting),
            compiles=rope is not None,
            context=functools.partial(sdpa_kernel, BACKENDS[name]),
            note="After compiled RoPE." if rope else "",
        )

    found = [backend(name) for name in BACKENDS]
    if rope:

        def after_eager_rope(q: Tensor, k: Tensor, v: Tensor) -> Any:
            return attend(*rotate(q, k), v)

        rotate, attend = naive_rope(rope), sdpa(setting)
        found.append(Implementation("SDPA, eager RoPE", lambda: after_eager_rope))
    if setting.grouped:
        found += [backend(name, _folded, ", heads folded") for name in BACKENDS]
    given = "Given the documents, not the dense mask." if packed else ""
    found.append(Implementation("Flex", lambda: _flex(setting), compiles=True, note=given))
    if packed or setting.dropout_p:
        found.append(Implementation("varlen_attn", lambda: _varlen(setting), note=given))
    if setting.length <= _LONGEST_COMPILED_NAIVE:
        found.append(compiled_peer(naive(setting), setting.device))
    # A graph would hold a second copy of its scores, and its launches are too long to leave gaps.
    capturable = setting.length <= _LONGEST_CAPTURED_NAIVE
    return [*found, Implementation(NAIVE, lambda: naive(setting), capturable=capturable)]
