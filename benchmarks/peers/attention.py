"""PyTorch's attention, in each of its forms."""

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusedformer.benchmarks.core.spec import NAIVE, Candidate, RefusedError
from fusedformer.benchmarks.peers.compiler import compiled, compiled_peer
from fusedformer.benchmarks.peers.optional import require_gpu
from fusedformer.benchmarks.peers.rows import naive_rope
from fusedformer.benchmarks.peers.setting import Setting
from fusedformer.kernels.accuracy import Formula

SDPA = "SDPA"
DOCUMENTS = "Given the documents, not the dense mask."

_BACKENDS = {
    "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION,
    "SDPA flash": SDPBackend.FLASH_ATTENTION,
    "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# Past this length a compiler cannot make up for storing the scores.
_LONGEST_COMPILED_NAIVE = 512
_LONGEST_GRAPHED_NAIVE = 1024


def naive(setting: Setting) -> Formula:
    """The textbook formula, with no care for fully masked rows: the cases have none."""
    band = setting.band()
    outside = None if band is None else ~band

    def attend(q: Tensor, k: Tensor, v: Tensor, **others: Tensor) -> Tensor:
        if setting.gqa:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        scores = q * q.shape[-1] ** -0.5 @ k.mT
        if "bias" in others:
            scores = scores + others["bias"]
        hidden = ~others["mask"] if "mask" in others else outside
        if hidden is not None:
            scores = scores.masked_fill(hidden, -torch.inf)
        return functional.dropout(scores.softmax(-1), setting.dropout_p) @ v

    return after_rope(attend, setting)


def sdpa(
    setting: Setting, function: Callable[..., Tensor] = functional.scaled_dot_product_attention
) -> Formula:
    """Through `function`, which has SDPA's signature. What `is_causal` cannot say is a mask."""
    is_causal = _is_only_causal(setting) and not setting.q_offset
    band = None if is_causal else setting.band()

    def attend(
        q: Tensor, k: Tensor, v: Tensor, mask: Any = band, bias: Any = None, **_: Tensor
    ) -> Tensor:
        if bias is not None:
            mask = bias if mask is None else bias.masked_fill(~mask, -torch.inf)
        return function(q, k, v, mask, setting.dropout_p, is_causal, enable_gqa=setting.gqa)

    return attend


def _is_only_causal(setting: Setting) -> bool:
    return setting.banded and not (setting.window or setting.biased)


def _best_sdpa(setting: Setting) -> Formula:
    """Bottom-right causal attention has a form that needs no mask."""
    if not (_is_only_causal(setting) and setting.q_offset):
        return sdpa(setting)
    from torch.nn.attention.bias import causal_lower_right

    mask = causal_lower_right(setting.q_length, setting.length)
    return functools.partial(sdpa(setting), mask=mask)


def _packed_gqa(setting: Setting) -> Formula:
    """Decoding with each group's query heads as the rows of one head, which any backend takes."""
    keys = slice(int(setting.key_range()[0]), None)

    def attend(q: Tensor, k: Tensor, v: Tensor, **_: Tensor) -> Tensor:
        rows = q.reshape(*k.shape[:2], -1, q.shape[-1])
        out = functional.scaled_dot_product_attention(rows, k[:, :, keys], v[:, :, keys])
        return out.reshape(q.shape)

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


def after_rope(attend: Formula, setting: Setting, *, compile_rope: bool = False) -> Formula:
    """`attend` on rotated queries and keys, if the case has RoPE."""
    if setting.rope is None:
        return attend
    eager = naive_rope(setting.rope, setting.q_offset)
    rotate = compiled(eager, setting.device) if compile_rope else eager

    def call(q: Tensor, k: Tensor, v: Tensor) -> Any:
        q, k = rotate(q, k)
        return attend(q=q, k=k, v=v)

    return call


def kernel_peer(
    name: str, form: Callable[[Setting], Formula], setting: Setting, **traits: Any
) -> Candidate:
    """An attention kernel that has no RoPE of its own, and so gets a compiled one."""
    if setting.rope:
        traits |= {"compiles": True, "note": "After compiled RoPE."}
    return Candidate(name, lambda: after_rope(form(setting), setting, compile_rope=True), **traits)


def _flex(setting: Setting) -> Formula:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if setting.dropout_p:
        raise RefusedError("Has no dropout.")
    device, offset = setting.device, setting.q_offset
    left, right = setting.window_sides

    def in_band(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        visible = j <= i + offset + (right or 0)
        return visible if left is None else visible & (j >= i + offset - left)

    def block_mask(rule: Callable[..., Tensor], batch: int | None = None) -> Any:
        return create_block_mask(rule, batch, None, setting.q_length, setting.length, device)

    def of_inputs(documents: Tensor | None, mask: Tensor) -> Any:
        def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            if documents is None:
                return mask[b, 0, i, j]
            return in_band(b, h, i, j) & (documents[b, i + offset] == documents[b, j])

        return block_mask(visible, len(mask))

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, blocks: Any) -> Any:
        if setting.rope:
            q, k = naive_rope(setting.rope, offset)(q, k)
        score_mod = None if bias is None else lambda score, b, h, i, j: score + bias[0, h, i, j]
        return flex_attention(q, k, v, score_mod, blocks, enable_gqa=setting.gqa)

    fixed = block_mask(in_band) if setting.banded else None
    build, run = compiled(of_inputs, device), compiled(attend, device)

    def call(q: Tensor, k: Tensor, v: Tensor, **others: Tensor) -> Any:
        if device.type != "cuda" and q.requires_grad:
            raise RefusedError("Has no backward pass on the CPU.")
        blocks = build(others.get("documents"), others["mask"]) if setting.masked else fixed
        return run(q, k, v, others.get("bias"), blocks)

    return call


def over_documents(varlen: Callable[..., Any], setting: Setting, **options: Any) -> Formula:
    """A function of packed `[tokens, heads, head_dim]` tensors, as one of the usual inputs."""
    longest = setting.longest_document

    def attend(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, **_: Tensor) -> Tensor:
        packed = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        out: Tensor = varlen(*packed, cu_seqlens, cu_seqlens, longest, longest, **options)
        return torch.unflatten(out, 0, (len(q), -1)).transpose(1, 2)

    return attend


def _varlen(setting: Setting) -> Formula:
    from torch.nn.attention.varlen import varlen_attn

    if setting.dropout_p:
        raise RefusedError("Has no dropout.")
    require_gpu(setting.device)
    gqa = {"enable_gqa": True} if setting.gqa else {}
    return over_documents(varlen_attn, setting, window_size=(setting.window or -1, 0), **gqa)


def candidates(setting: Setting) -> list[Candidate]:
    def backends(form: Callable[[Setting], Formula], suffix: str = "") -> list[Candidate]:
        return [
            kernel_peer(
                name + suffix,
                lambda setting: _with_reason(form(setting)),
                setting,
                context=functools.partial(sdpa_kernel, backend),
            )
            for name, backend in _BACKENDS.items()
        ]

    found = [
        Candidate(SDPA, lambda: after_rope(sdpa(setting), setting)),
        *backends(_best_sdpa),
    ]
    if setting.gqa and setting.q_length == 1 and not (setting.masked or setting.biased):
        found += backends(_packed_gqa, ", heads folded")
    given = DOCUMENTS if setting.longest_document else ""
    found.append(Candidate("Flex", lambda: _flex(setting), compiles=True, note=given))
    if setting.longest_document and not setting.q_offset:
        found.append(Candidate("varlen_attn", lambda: _varlen(setting), note=given))
    if setting.length <= _LONGEST_COMPILED_NAIVE:
        found.append(compiled_peer(naive(setting), setting.device))
    # A graph would hold a second copy of its scores, and its launches are too long to leave gaps.
    graphed = setting.length <= _LONGEST_GRAPHED_NAIVE
    return [*found, Candidate(NAIVE, lambda: naive(setting), graphed=graphed)]
