"""The inputs of the attention cases, and our ways to run them."""

import dataclasses
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.benchmarks.cases import counts
from fusedformer.benchmarks.cases.attention_check import check_attention
from fusedformer.benchmarks.cases.ops import (
    COPY_CEILINGS,
    Inputs,
    OpWorkload,
    check_whole,
    function_and_compiled,
    trained,
)
from fusedformer.benchmarks.cases.whole_model import swapped
from fusedformer.benchmarks.core.records import Case
from fusedformer.benchmarks.core.spec import NAIVE, Candidate, dtype_of, ours
from fusedformer.benchmarks.peers import attention as peers
from fusedformer.benchmarks.peers import attention_libraries
from fusedformer.benchmarks.peers.compiler import compiled_peer
from fusedformer.benchmarks.peers.rows import ATEN
from fusedformer.benchmarks.peers.setting import Setting
from fusedformer.kernels.accuracy import Formula
from fusedformer.kernels.attention.api import attention, varlen_attention
from fusedformer.kernels.attention.sdpa import scaled_dot_product_attention
from fusedformer.kernels.runtime.torch_compat import own_parameters
from fusedformer.transformer.modules.multihead import MultiheadAttention
from fusedformer.transformer.modules.rotary import RotaryEmbedding

OPTIONAL = ("kv_heads", "q_length", "window", "dropout")
"""Of every attention family. `dropout` is in percent."""

DROP_IN = "sdpa"
"""The interface that may hand a call to PyTorch."""

_SDPA_MODULE = "SDPA in a module"
_TENSOR_OPTIONS = ("mask", "bias", "kv_lengths")


class CallsSdpa(nn.Module):
    """Attention as most models write it, for `swap` to find."""

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        dropout_p: float,
        is_causal: bool,
        enable_gqa: bool,
    ) -> Tensor:
        return F.scaled_dot_product_attention(
            q, k, v, mask, dropout_p, is_causal, enable_gqa=enable_gqa
        )


def draw_heads(case: Case, device: torch.device, heads: int, length: int) -> Tensor:
    """`[batch, heads, length, head_dim]`, laid out as a projection leaves it."""
    batch, head_dim = case.sizes("batch", "head_dim")
    x = torch.randn(batch, length, heads, head_dim, device=device, dtype=dtype_of(case))
    return x.transpose(1, 2).requires_grad_()


def plain(case: Case, device: torch.device) -> OpWorkload:
    if case.word("level") == "module":
        return _multihead(case, device)
    setting = _setting(case, device, causal=case.word("mask") == "causal")
    return _workload(case, setting, *setting.key_range())


def padded(case: Case, device: torch.device, dropout: int = 0) -> OpWorkload:
    batch, length = case.sizes("batch", "length")
    causal = case.word("mask", "causal") == "causal"
    setting = _setting(case, device, causal=causal, masked=True, dropout=dropout)
    first, last = setting.key_range()
    real = torch.randint((length + 1) // 2, length + 1, (batch, 1))
    last = torch.minimum(last, real - 1)
    # A padding row whose window holds no real key gets the last real row's.
    first = torch.where(first > last, (last - setting.window).clamp(min=0), first)
    note = "Real lengths are uniform in [L/2, L]."
    note += f" Dropout {setting.dropout_p}." if setting.dropout_p else ""
    return _workload(case, setting, first, last, note=note)


def packed(case: Case, device: torch.device) -> OpWorkload:
    batch, length = case.sizes("batch", "length")
    shortest, longest = max(1, length // 32), max(1, length // 4)
    setting = _setting(case, device, causal=True, masked=True, longest_document=longest)
    ends = torch.randint(shortest, longest + 1, (batch, length)).cumsum(1)
    ids = torch.searchsorted(ends, torch.arange(length).repeat(batch, 1), right=True)
    begins = (ids != F.pad(ids, (1, -1), value=-1)).flatten()
    cu_seqlens = F.pad(begins, (0, 1), value=True).nonzero().flatten()
    document_starts = F.pad(ends, (1, 0)).gather(1, ids)

    first, last = setting.key_range()
    first = torch.maximum(first, document_starts[:, setting.q_offset :])
    others = {"documents": ids.int().to(device), "cu_seqlens": cu_seqlens.int().to(device)}
    note = f"Causal documents of {shortest} to {longest} tokens. Every call prepares its mask anew."
    return _workload(case, setting, first, last, others, note)


def biased(case: Case, device: torch.device) -> OpWorkload:
    setting = _setting(case, device, causal=case.word("mask") == "causal", biased=True)
    shape = 1, case.size("heads"), setting.q_length, setting.length
    bias = torch.randn(shape, device=device, dtype=dtype_of(case), requires_grad=True)
    note = "The bias is [1, heads, L, L] and gets a gradient."
    return _workload(case, setting, *setting.key_range(), {"bias": bias}, note)


def rotary(case: Case, device: torch.device) -> OpWorkload:
    tables = RotaryEmbedding(case.size("head_dim")).tables(case.size("length"), device)
    setting = _setting(case, device, causal=True, rope=tables)
    return _workload(case, setting, *setting.key_range())


def decode(case: Case, device: torch.device) -> OpWorkload:
    batch, length = case.sizes("batch", "length")
    setting = _decoding(case, device)
    kv_lengths = torch.full((batch,), length, device=device, dtype=torch.int32)
    note = "The newest queries against a full KV cache."
    workload = _workload(case, setting, *setting.key_range(), {"kv_lengths": kv_lengths}, note)
    del workload.work["training"]
    workload.inputs |= {name: workload.inputs[name].detach().contiguous() for name in "kv"}
    workload.candidates += COPY_CEILINGS
    return workload


def paged(case: Case, device: torch.device) -> OpWorkload:
    """`decode`, with the cache's pages scattered over one pool. The built-in peers get it whole."""
    workload, page_size = decode(case, device), case.size("page_size")
    inputs, setting = workload.inputs, _decoding(case, device)
    batch, pages = case.size("batch"), -(-setting.length // page_size)
    places = torch.randperm(batch * pages, device=device)
    for name in "kv":
        rows = F.pad(inputs[name], (0, 0, 0, pages * page_size - setting.length))
        in_order = rows.unflatten(2, (pages, page_size)).movedim(1, 3).flatten(0, 1)
        inputs[f"{name}_pages"] = in_order[places.argsort()].contiguous().transpose(1, 2)
    inputs["block_table"] = places.view(batch, pages).int()
    options = setting.options

    def adapter(function: Formula) -> Formula:
        def call(q: Tensor, k_pages: Tensor, v_pages: Tensor, **x: Tensor) -> Any:
            table = {"block_table": x["block_table"], "kv_lengths": x["kv_lengths"]}
            return function(q, k_pages, v_pages, **table, **options)

        return call

    others = [candidate for candidate in workload.candidates if candidate.role != "ours"]
    candidates = [*function_and_compiled(adapter(attention), device, peers.SDPA), *others]
    note = f"Pages of {page_size} keys, in random order. The peers get a contiguous KV cache."
    return dataclasses.replace(workload, candidates=candidates, adapter=adapter, note=note)


def _decoding(case: Case, device: torch.device) -> Setting:
    if case.size("dropout"):
        raise ValueError("Decoding has no dropout. Leave the option out.")
    q_length = case.size("q_length", 1)
    return _setting(case.changed(q_length=q_length), device, causal=q_length > 1)


def _setting(case: Case, device: torch.device, dropout: int = 0, **features: Any) -> Setting:
    heads, length = case.sizes("heads", "length")
    kv_heads, dropout = case.size("kv_heads", heads), case.size("dropout", dropout)
    if heads % kv_heads:
        raise ValueError(f"Expected kv_heads to divide heads={heads}, got {kv_heads}.")
    if dropout >= 100:
        raise ValueError(f"Expected dropout in percent, below 100, got {dropout}.")
    setting = Setting(
        device,
        case.size("q_length", length),
        length,
        window=case.size("window"),
        dropout_p=dropout / 100,
        gqa=kv_heads != heads,
        **features,
    )
    if setting.q_offset < 0 and (setting.causal or setting.window):
        raise ValueError(
            f"Causal or windowed queries are the last of length={length} positions, so expected "
            f"q_length to be at most that, got {setting.q_length}."
        )
    return setting


def _workload(
    case: Case,
    setting: Setting,
    first: Tensor,
    last: Tensor,
    others: Inputs | None = None,
    note: str = "",
) -> OpWorkload:
    """Each query sees the keys from its `first` to its `last`: `[Lq]`, or `[batch, Lq]`."""
    batch, heads, head_dim = case.sizes("batch", "heads", "head_dim")
    kv_heads = case.size("kv_heads", heads)
    first, last = torch.broadcast_tensors(first, last)
    inputs = {
        "q": draw_heads(case, setting.device, heads, setting.q_length),
        "k": draw_heads(case, setting.device, kv_heads, setting.length),
        "v": draw_heads(case, setting.device, kv_heads, setting.length),
        **(others or {}),
    }
    if setting.masked:
        inputs["mask"] = setting.between(first[:, None], last[:, None])
    work = counts.attention(
        heads * int((last - first + 1).expand(batch, -1).sum()),
        head_dim,
        inputs["q"].nbytes,
        inputs["k"][:, :, int(first.min()) :].nbytes,
        *(inputs[name].nbytes if name in inputs else 0 for name in ("mask", "bias")),
    )
    options, tensors = setting.options, [name for name in _TENSOR_OPTIONS if name in inputs]

    def adapter(function: Formula) -> Formula:
        return lambda q, k, v, **x: function(q, k, v, **options, **{n: x[n] for n in tensors})

    candidates = [
        *function_and_compiled(adapter(attention), setting.device, replaces=peers.SDPA),
        *_other_interfaces(setting),
        *attention_libraries.candidates(setting),
        *peers.candidates(setting),
    ]
    checker = functools.partial(check_attention, setting)
    return OpWorkload(work, candidates, note, inputs=inputs, checker=checker, adapter=adapter)


def _other_interfaces(setting: Setting) -> list[Candidate]:
    if setting.rope:
        return []
    found = [
        ours(
            DROP_IN, lambda: peers.sdpa(setting, scaled_dot_product_attention), replaces=peers.SDPA
        ),
        ours("swapped", lambda: peers.sdpa(setting, swapped(CallsSdpa())), replaces=_SDPA_MODULE),
        Candidate(_SDPA_MODULE, lambda: peers.sdpa(setting, CallsSdpa())),
    ]
    if setting.longest_document and not setting.q_offset:
        options = dataclasses.replace(setting, masked=False).options
        varlen = peers.over_documents(varlen_attention, setting, **options)
        found.append(ours("varlen", lambda: varlen, replaces="varlen_attn", note=peers.DOCUMENTS))
    return found


def _multihead(case: Case, device: torch.device) -> OpWorkload:
    """The same attention between its projections, through `MultiheadAttention`."""
    if given := [name for name in OPTIONAL if name in case.options]:
        raise ValueError(f"level=module takes no {', '.join(given)}. Use level=op.")
    batch, heads, length, head_dim = case.sizes("batch", "heads", "length", "head_dim")
    width, setting = heads * head_dim, _setting(case, device, causal=case.word("mask") == "causal")
    band = setting.band()
    options = {} if band is None else {"attn_mask": ~band, "is_causal": True}

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype_of(case))

    def through(module: nn.MultiheadAttention, *, weights: bool = False) -> Formula:
        def call(x: Tensor, joined: Any, output: Any) -> Any:
            own_parameters(module)["in_proj_weight"] = joined
            own_parameters(module.out_proj)["weight"] = output
            return module(x, x, x, need_weights=weights, **options)[0]

        return call

    def layer(kind: type[nn.MultiheadAttention] = nn.MultiheadAttention) -> nn.MultiheadAttention:
        return kind(width, heads, bias=False, batch_first=True)

    inputs = {
        "x": normal(batch, length, width),
        "joined": normal(3 * width, width) * width**-0.5,
        "output": normal(width, width) * width**-0.5,
    }
    candidates = [
        ours("", lambda: through(layer(MultiheadAttention)), replaces=ATEN),
        ours("swapped", lambda: through(swapped(layer())), replaces=ATEN),
        Candidate(ATEN, lambda: through(layer())),
        compiled_peer(through(layer()), device),
        Candidate(NAIVE, lambda: through(layer(), weights=True)),
    ]
    first, last = setting.key_range()
    scores = batch * heads * int((last - first + 1).sum())
    work = counts.multihead(scores, head_dim, inputs["x"].nbytes, batch * length, width)
    checker = check_whole(through(layer(), weights=True))
    note = "With the four projections."
    return OpWorkload(work, candidates, note, inputs=trained(inputs), checker=checker)
