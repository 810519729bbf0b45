"""flash-attn 2 to 4 and xFormers, where they are installed. All take `[B, L, H, D]` tensors."""

import functools
from typing import Any

import torch
from torch import Tensor

from fusedformer.benchmarks.core.spec import Candidate, RefusedError
from fusedformer.benchmarks.peers.attention import DOCUMENTS, kernel_peer, over_documents
from fusedformer.benchmarks.peers.optional import gpu_function, is_installed
from fusedformer.benchmarks.peers.setting import Setting
from fusedformer.kernels.accuracy import Formula

_FLASH_ATTN = {
    2: "flash_attn.flash_attn_interface",
    3: "flash_attn_interface",
    4: "flash_attn.cute",
}
_VARLEN_ARGUMENTS = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")


def candidates(setting: Setting) -> list[Candidate]:
    note = DOCUMENTS if setting.longest_document else ""
    found = [
        kernel_peer(
            f"flash-attn {version}", functools.partial(_flash_attn, version), setting, note=note
        )
        for version, module in _FLASH_ATTN.items()
        if is_installed(module)
    ]
    if is_installed("xformers"):
        found.append(kernel_peer("xFormers", _xformers, setting))
    return found


def _flash_attn(version: int, setting: Setting) -> Formula:
    packed = setting.longest_document > 0 and not setting.q_offset
    if setting.biased or (setting.masked and not packed):
        raise RefusedError("Takes no mask or bias.")
    if setting.dropout_p and version > 2:
        raise RefusedError("Has no dropout.")
    name = "flash_attn_varlen_func" if packed else "flash_attn_func"
    function = gpu_function(_FLASH_ATTN[version], name, setting.device)
    options: dict[str, Any] = {"causal": setting.causal}
    if setting.window:
        options["window_size"] = setting.window_sides
    if setting.dropout_p:
        options["dropout_p"] = setting.dropout_p

    def call(q: Tensor, k: Tensor, v: Tensor, *documents: Any) -> Any:
        if q.dtype == torch.float32:
            raise RefusedError("Has no fp32.")
        out = function(q, k, v, **dict(zip(_VARLEN_ARGUMENTS, documents, strict=False)), **options)
        return out[0] if isinstance(out, tuple) else out  # Some versions add the log-sum-exp.

    def attend(q: Tensor, k: Tensor, v: Tensor, **_: Tensor) -> Any:
        return call(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)

    return over_documents(call, setting) if packed else attend


def _xformers(setting: Setting) -> Formula:
    function = gpu_function("xformers.ops", "memory_efficient_attention", setting.device)
    structured, band = None, None
    if setting.banded and setting.causal and not setting.biased:
        masks = "xformers.ops.fmha.attn_bias"
        structured = gpu_function(masks, "LowerTriangularFromBottomRightMask", setting.device)()
        if setting.window:
            structured = structured.make_local_attention(setting.window + 1)
    else:
        band = setting.band()

    def attend(
        q: Tensor, k: Tensor, v: Tensor, mask: Any = band, bias: Any = None, **_: Tensor
    ) -> Any:
        if mask is not None:
            bias = torch.where(mask, q.new_zeros(()) if bias is None else bias, -torch.inf)
        bias = structured if bias is None else bias.expand(*q.shape[:3], setting.length)
        if setting.gqa:  # Its own form of GQA has no backward pass.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        out = function(*(x.transpose(1, 2) for x in (q, k, v)), bias, setting.dropout_p)
        return out.transpose(1, 2)

    return attend
