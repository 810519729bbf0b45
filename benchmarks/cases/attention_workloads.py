"""The inputs of the attention cases, and our ways to run them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.benchmarks.cases import counts
from fusedformer.benchmarks.cases.attention_check import check_attention
from fusedformer.benchmarks.cases.ops import (
    Implementation,
    Inputs,
    check_whole,
    compiled_peer,
    draw_sets,
    function_and_compiled,
    op_workload,
)
from fusedformer.benchmarks.cases.whole_model import swapped
from fusedformer.benchmarks.core.device import Device
from fusedformer.benchmarks.core.records import Case
from fusedformer.benchmarks.core.spec import NAIVE, OURS, Workload, dtype_of
from fusedformer.benchmarks.peers import attention as peers
from fusedformer.benchmarks.peers.attention import Setting
from fusedformer.kernels.accuracy import Formula
from fusedformer.kernels.attention.api import attention, varlen_attention
from fusedformer.transformer.modules.multihead import MultiheadAttention
from fusedformer.transformer.modules.rotary import RotaryEmbedding

DROPOUT = 0.1

Drawn = tuple[Inputs, int]
"""A mask or a bias, and how many scores one head sees in the whole batch."""


class CallsSdpa(nn.Module):
    """Attention as most models write it, for `swap` to find."""

    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self.dropout_p, self.causal, self.grouped = (
            setting.dropout_p,
            setting.causal,
            setting.grouped,
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **others: Tensor) -> Tensor:
        mask = others.get("mask", others.get("bias"))
        return F.scaled_dot_product_attention(
            q, k, v, mask, self.dropout_p, self.causal, enable_gqa=self.grouped
        )


def draw_heads(case: Case, device: Device, *names: str) -> Inputs:
    """`[batch, heads, length, head_dim]` tensors, laid out as a projection leaves them."""
    shape = case.sizes("batch", "length", "heads", "head_dim")
    return {
        name: torch.randn(shape, device=device.torch_device, dtype=dtype_of(case))
        .transpose(1, 2)
        .requires_grad_()
        for name in names
    }


def plain(case: Case, device: Device, *, rotate: bool = True) -> Workload:
    if case.options.get("level") == "module":
        return _multihead(case, device)
    setting = _setting(case, device, causal=case.word("mask") == "causal")
    return _workload(case, device, setting, rotate=rotate)


def padded(case: Case, device: Device) -> Workload:
    batch, length = case.sizes("batch", "length")

    def mask() -> Drawn:
        positions = torch.arange(length, device=device.torch_device)
        real = torch.randint((length + 1) // 2, length + 1, (batch, 1, 1, 1))
        visible = (positions < real.to(device.torch_device)) & (positions[:, None] >= positions)
        # The real rows form a triangle, and each padding row sees all real keys.
        return {"mask": visible}, int((real * (real + 1) // 2 + (length - real) * real).sum())

    note = f"Real lengths are uniform in [L/2, L]; dropout {DROPOUT}."
    return _workload(case, device, _setting(case, device, dropout_p=DROPOUT), mask, note=note)


def packed(case: Case, device: Device) -> Workload:
    batch, length = case.sizes("batch", "length")
    shortest, longest = max(1, length // 32), max(1, length // 4)

    def documents() -> Drawn:
        ends = torch.randint(shortest, longest + 1, (batch, length)).cumsum(1)
        ids = torch.searchsorted(ends, torch.arange(length).repeat(batch, 1), right=True).int()
        starts = (ids != F.pad(ids, (1, -1), value=-1)).flatten()
        boundaries = F.pad(starts, (0, 1), value=True).nonzero().flatten().int()
        scores = sum(counts.visible_scores(n, causal=True) for n in boundaries.diff().tolist())
        ids, boundaries = ids.to(device.torch_device), boundaries.to(device.torch_device)
        mask = (ids[:, None, :, None] == ids[:, None, None]).tril()
        return {"mask": mask, "documents": ids, "boundaries": boundaries}, scores

    note = f"Causal documents of {shortest} to {longest} tokens. Every call prepares its mask anew."
    return _workload(
        case, device, _setting(case, device, longest_document=longest), documents, note=note
    )


def biased(case: Case, device: Device) -> Workload:
    batch, heads, length = case.sizes("batch", "heads", "length")

    def bias() -> Drawn:
        values = torch.randn(
            1, heads, length, length, device=device.torch_device, dtype=dtype_of(case)
        )
        return {"bias": values.requires_grad_()}, batch * length**2

    note = "The bias is [1, heads, L, L] and gets a gradient."
    return _workload(case, device, _setting(case, device), bias, note=note)


def rotary(case: Case, device: Device) -> Workload:
    length, head_dim = case.sizes("length", "head_dim")
    tables = RotaryEmbedding(head_dim).tables(length, device.torch_device)
    return _workload(case, device, _setting(case, device, causal=True, rope=tables))


def decode(case: Case, device: Device) -> Workload:
    batch, heads, kv_heads, length, head_dim = case.sizes(
        "batch", "heads", "kv_heads", "length", "head_dim"
    )
    if heads % kv_heads:
        raise ValueError(f"Expected kv_heads to divide heads={heads}, got {kv_heads}.")
    normal = functools.partial(torch.randn, device=device.torch_device, dtype=dtype_of(case))

    def draw() -> Inputs:
        return {
            "q": normal(batch, heads, 1, head_dim),
            "k": normal(batch, kv_heads, length, head_dim),
            "v": normal(batch, kv_heads, length, head_dim),
            "kv_lengths": torch.full(
                (batch,), length, device=device.torch_device, dtype=torch.int32
            ),
        }

    setting, sets = _setting(case, device, grouped=heads != kv_heads), draw_sets(device, draw)
    work = counts.attention(
        batch * heads * length, head_dim, sets[0]["q"].nbytes, sets[0]["k"].nbytes
    )
    return op_workload(
        device,
        sets,
        {"forward": work["forward"]},
        functools.partial(check_attention, setting),
        _implementations(setting, device),
        against_copy=True,
        note="One query per head against a full cache.",
    )


def _setting(case: Case, device: Device, **features: Any) -> Setting:
    return Setting(device.torch_device, case.sizes("length")[0], **features)


def _workload(
    case: Case,
    device: Device,
    setting: Setting,
    draw_others: Callable[[], Drawn] | None = None,
    *,
    rotate: bool = True,
    note: str = "",
) -> Workload:
    batch, heads, length, head_dim = case.sizes("batch", "heads", "length", "head_dim")
    counted: list[int] = []

    def draw() -> Inputs:
        unmasked = batch * counts.visible_scores(length, causal=setting.causal)
        others, scores = draw_others() if draw_others else ({}, unmasked)
        counted.append(scores)
        return draw_heads(case, device, "q", "k", "v") | others

    sets = draw_sets(device, draw, rotate=rotate)
    sizes = (sets[0][name].nbytes if name in sets[0] else 0 for name in ("q", "k", "mask", "bias"))
    work = counts.attention(heads * sum(counted) // len(counted), head_dim, *sizes)
    check = functools.partial(check_attention, setting)
    return op_workload(device, sets, work, check, _implementations(setting, device), note=note)


def _implementations(setting: Setting, device: Device) -> list[Implementation]:
    def fused(q: Tensor, k: Tensor, v: Tensor, **others: Tensor) -> Tensor:
        return attention(
            q,
            k,
            v,
            mask=others.get("mask"),
            bias=others.get("bias"),
            kv_lengths=others.get("kv_lengths"),
            causal=setting.causal,
            dropout_p=setting.dropout_p,
            rope=setting.rope,
        )

    ours = function_and_compiled(fused, device)
    if setting.rope is None:
        ours.append(Implementation(f"{OURS} swapped", lambda: swapped(CallsSdpa(setting))))
    if setting.longest_document:
        varlen = peers.over_documents(varlen_attention, setting.longest_document, causal=True)
        ours.append(Implementation(f"{OURS} varlen", lambda: varlen, note="Given the documents."))
    return ours + peers.implementations(setting)


def _multihead(case: Case, device: Device) -> Workload:
    """The same attention between its projections, through `MultiheadAttention`."""
    batch, heads, length, head_dim = case.sizes("batch", "heads", "length", "head_dim")
    width, causal = heads * head_dim, case.word("mask") == "causal"
    normal = functools.partial(torch.randn, device=device.torch_device, dtype=dtype_of(case))
    hidden = torch.ones(length, length, dtype=torch.bool, device=device.torch_device).triu(1)

    def draw() -> Inputs:
        inputs = {
            "x": normal(batch, length, width),
            "joined": normal(3 * width, width) * width**-0.5,
            "output": normal(width, width) * width**-0.5,
        }
        return {name: x.requires_grad_() for name, x in inputs.items()}

    def through(module: nn.MultiheadAttention, *, weights: bool = False) -> Formula:
        options = {"attn_mask": hidden, "is_causal": True} if causal else {}

        def call(x: Tensor, joined: Any, output: Any) -> Any:
            module._parameters["in_proj_weight"] = joined
            module.out_proj._parameters["weight"] = output
            return module(x, x, x, need_weights=weights, **options)[0]

        return call

    def layer(kind: type[nn.MultiheadAttention] = nn.MultiheadAttention) -> nn.MultiheadAttention:
        return kind(width, heads, bias=False, batch_first=True)

    sets = draw_sets(device, draw)
    implementations = [
        Implementation(OURS, lambda: through(layer(MultiheadAttention))),
        Implementation(f"{OURS} swapped", lambda: through(swapped(layer()))),
        Implementation("ATen", lambda: through(layer())),
        compiled_peer(through(layer()), device.torch_device),
        Implementation(NAIVE, lambda: through(layer(), weights=True)),
    ]
    scores = batch * heads * counts.visible_scores(length, causal=causal)
    size = sets[0]["x"].nbytes
    work = counts.attention(scores, head_dim, size, size)
    projections = 2 * batch * length * 4 * width**2
    for stage, passes in zip(work, (1, 3), strict=True):
        work[stage] = dataclasses.replace(
            work[stage], flops=work[stage].flops + passes * projections
        )
    check = check_whole(through(layer(), weights=True))
    return op_workload(
        device, sets, work, check, implementations, note="With the four projections."
    )
