"""The GPT's wiring on the fused kernels: all heads are one projection and one attention call.

Modules are read, not called, so the caller has made sure that none of them has a hook.
"""

from collections.abc import Callable, Iterable
from typing import cast

from torch import Tensor, nn

from fusedformer.kernels.attention.api import attention
from fusedformer.transformer.fused.linears import Group, Linears
from fusedformer.transformer.fused.stream import Stream, dropout_rate, normalize
from fusedformer.transformer.models.gpt import GPT, Block, Head, MultiHeadAttention, check_context
from fusedformer.transformer.modules.split import split_evenly

# From a block's index, its attention module and the normed stream to the heads' outputs.
Attend = Callable[[int, MultiHeadAttention, Tensor], Tensor]


def heads_of(module: nn.Module) -> list[Head]:
    """The heads of a block's `sa`."""
    return cast(list[Head], list(cast(MultiHeadAttention, module).heads))


def projections(module: nn.Module) -> Group:
    """Every head's query layer, then every key layer, then every value layer."""
    heads = heads_of(module)
    names = ("query", "key", "value")
    return tuple(cast(nn.Module, head._modules[name]) for name in names for head in heads)


def linear_groups(model: GPT) -> list[Group]:
    """The layers that this wiring applies together, for `PreparedLinears`."""
    groups: list[Group] = []
    for block in cast(Iterable[Block], model.blocks):
        widen, _, narrow, _ = block.ffwd.net
        groups += [projections(block.sa), (block.sa.proj,), (widen,), (narrow,)]
    return groups


def causal_attention(module: nn.Module, qkv: Tensor, scale: float) -> Tensor:
    """From the joined `projections`, `[B, T, 3 * C]`, to the heads' outputs, `[B, T, C]`."""
    heads = heads_of(module)
    first, length = heads[0], qkv.size(1)
    check_context(length, first.tril.size(0))
    q, k, v = (x.unflatten(-1, (len(heads), -1)).transpose(1, 2) for x in split_evenly(qkv, 3))
    rotary = getattr(first, "rotary", None)  # Pasted classes have no such attribute.
    out = attention(
        q,
        k,
        v,
        causal=True,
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


def run_blocks(blocks: Iterable[nn.Module], x: Tensor, attend: Attend, linears: Linears) -> Stream:
    """The blocks in turn, on `[B, T, C]`."""
    stream = Stream(x)
    for index, each in enumerate(blocks):
        block = cast(Block, each)
        normed, residual = normalize(stream, block.ln1)
        update, bias = linears.without_bias(attend(index, block.sa, normed), block.sa.proj)
        stream = Stream(residual, update, bias, dropout_rate(block.sa.dropout))

        normed, residual = normalize(stream, block.ln2)
        widen, _, narrow, dropout = block.ffwd.net
        update, bias = linears.without_bias(linears.rectified(normed, widen, 0.0), narrow)
        stream = Stream(residual, update, bias, dropout_rate(dropout))
    return stream


def states(
    model: GPT, tokens: Tensor, attend: Attend, linears: Linears, positions: Tensor | None = None
) -> Tensor:
    """From tokens `[B, T]`, at `positions` `[T]` or 0 on, to the states that `lm_head` takes."""
    check_context(tokens.size(1), model.config.block_size)
    x = model.token_embedding_table(tokens)
    if (table := model.position_embedding_table) is not None:
        x = x + (table.weight[: tokens.size(1)] if positions is None else table(positions))
    return normalize(run_blocks(model.blocks, x, attend, linears), model.ln_f)[0]
