"""The GPT's wiring on the fused kernels: all heads are one projection and one attention call.

Modules are read, not called, so the caller has made sure that none of them has a hook.
"""

from collections.abc import Callable, Iterable
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fusedformer.kernels.attention.api import attention
from fusedformer.kernels.runtime.torch_compat import own_buffers, own_children, version_of
from fusedformer.transformer.fused.linears import Group, Linears
from fusedformer.transformer.fused.residual import Residual, dropout_rate
from fusedformer.transformer.models.gpt import GPT, Block, Head, MultiHeadAttention, check_context
from fusedformer.transformer.modules.split import split_evenly

# From a block's index, its attention module and the normed stream to the heads' outputs.
Attend = Callable[[int, MultiHeadAttention, Tensor], Tensor]


def heads_of(module: nn.Module) -> list[Head]:
    """The heads of a block's `sa`."""
    return cast(list[Head], list(cast(MultiHeadAttention, module).heads))


def are_alike(heads: list[Head]) -> bool:
    """Whether the heads drop out and rotate alike, so that one call can serve them all."""
    first = _settings(heads[0])
    return all(_settings(head) == first for head in heads[1:])


def _settings(head: Head) -> tuple[object, ...]:
    children = own_children(head)
    rotary = children.get("rotary")
    rotation = None if rotary is None else (rotary.dim, rotary.base, rotary.interleaved)
    return dropout_rate(children["dropout"]), rotation


_triangles = WeakIdKeyDictionary()  # The version of each `tril` that was seen to be one.


def are_causal(heads: list[Head]) -> bool:
    """Whether each head's `tril` is a lower triangle. Looking waits for the device, once."""
    return all(_is_triangle(cast(Tensor, own_buffers(head)["tril"])) for head in heads)


def _is_triangle(tril: Tensor) -> bool:
    if tril.is_meta or type(tril) is not Tensor:  # It has no values to look at.
        return True
    version = 0 if tril.is_inference() else version_of(tril)
    if _triangles.get(tril) != version:
        if ((tril != 0) != torch.ones_like(tril, dtype=torch.bool).tril()).any():
            return False
        _triangles[tril] = version
    return True


def projections(module: nn.Module) -> Group:
    """Every head's query layer, then every key layer, then every value layer."""
    heads = heads_of(module)
    names = ("query", "key", "value")
    return tuple(own_children(head)[name] for name in names for head in heads)


def linear_groups(model: GPT) -> list[Group]:
    """The layers that this wiring applies together, for `PreparedLinears`."""
    groups: list[Group] = []
    for block in cast(Iterable[Block], model.blocks):
        widen, _, narrow, _ = block.ffwd.net
        groups += [projections(block.sa), (block.sa.proj,), (widen,), (narrow,)]
    return groups


def causal_attention(
    module: nn.Module, qkv: Tensor, scale: float, mask: Tensor | None = None
) -> Tensor:
    """From the joined `projections`, `[B, T, 3 * C]`, to the heads' outputs, `[B, T, C]`.

    Attention is causal, unless there is a `mask`.
    """
    heads = heads_of(module)
    first, length = heads[0], qkv.size(1)
    check_context(length, first.tril.size(0))
    q, k, v = split_evenly(qkv, 3, len(heads))
    rotary = getattr(first, "rotary", None)  # Pasted classes have no such attribute.
    out = attention(
        q,
        k,
        v,
        mask=mask,
        causal=mask is None,
        scale=scale,
        dropout_p=dropout_rate(first.dropout),
        rope=None if rotary is None else rotary.tables(length, qkv.device),
    )
    return out.transpose(1, 2).flatten(2)


def self_attention(linears: Linears) -> Attend:
    """Causal attention for `GPT`'s own heads, which know their scale."""

    def attend(_: int, module: MultiHeadAttention, x: Tensor) -> Tensor:
        qkv = linears.joined(x, projections(module))
        return causal_attention(module, qkv, heads_of(module)[0].scale)

    return attend


def run_blocks(
    blocks: Iterable[nn.Module], x: Tensor, attend: Attend, linears: Linears
) -> Residual:
    """The blocks in turn, on `[B, T, C]`."""
    stream = Residual(x)
    for index, each in enumerate(blocks):
        block = cast(Block, each)
        normed, skip = stream.normalize_for_linear(block.ln1)
        update, bias = linears.without_bias(attend(index, block.sa, normed), block.sa.proj)
        stream = Residual(skip, update, bias, dropout_rate(block.sa.dropout))

        normed, skip = stream.normalize_for_linear(block.ln2)
        widen, _, narrow, dropout = block.ffwd.net
        update, bias = linears.without_bias(linears.rectified(normed, widen, 0.0), narrow)
        stream = Residual(skip, update, bias, dropout_rate(dropout))
    return stream


def states(
    model: GPT, tokens: Tensor, attend: Attend, linears: Linears, positions: Tensor | None = None
) -> Tensor:
    """From tokens `[B, T]`, at `positions` `[T]` or 0 on, to the states that `lm_head` takes."""
    check_context(tokens.size(1), model.config.block_size)
    x = model.token_embedding_table(tokens)
    if (table := model.position_embedding_table) is not None:
        x = x + (table.weight[: tokens.size(1)] if positions is None else table(positions))
    return run_blocks(model.blocks, x, attend, linears).normalize_for_linear(model.ln_f)[0]
