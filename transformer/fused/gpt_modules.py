"""What `swap` turns the GPT's modules into, be they ours or pasted copies."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

from fusedformer.transformer.fused import gpt as wiring
from fusedformer.transformer.fused.form import (
    Confirmed,
    FusedForm,
    fuses_into_parent,
    plain_dropout,
    unchanged,
)
from fusedformer.transformer.fused.linears import Linears
from fusedformer.transformer.fused.stream import dropout_rate, settle
from fusedformer.transformer.models.gpt import Block, FeedForward, MultiHeadAttention
from fusedformer.transformer.modules.projection import has_hooks

_LINEARS = Linears()


def is_causal_table(tril: Tensor) -> bool:
    """Whether `tril` is nonzero on and below the diagonal of a square, and nowhere else."""
    square = tril.dim() == 2 and tril.size(0) == tril.size(1)
    return square and torch.equal(tril != 0, torch.ones_like(tril, dtype=torch.bool).tril())


class SwappedHeads(FusedForm):
    """The loop over heads as one projection and one attention kernel."""

    warns = True
    probed_head: Confirmed
    probed_scale: float

    def is_intact(self) -> bool:
        heads = wiring.heads_of(self)
        return (
            super().is_intact()
            and plain_dropout(cast(MultiHeadAttention, self).dropout)
            and all(unchanged(h, self.probed_head) and plain_dropout(h.dropout) for h in heads)
            and all(dropout_rate(h.dropout) == dropout_rate(heads[0].dropout) for h in heads)
        )

    def fused(self, *arguments: Any) -> Tensor:
        module = cast(MultiHeadAttention, self)
        return cast(Tensor, module.dropout(module.proj(_attend(0, module, arguments[0]))))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # The kernel never reads `tril`, and a model swapped on `meta` gets its values only now.
        for key, value in state_dict.items():
            is_table = key.startswith(prefix) and key.endswith(".tril")
            readable = type(value) is Tensor and not value.is_meta
            if is_table and readable and not is_causal_table(value):
                raise ValueError(
                    f"Expected {key} to be a lower triangle, as the swapped attention is causal, "
                    "but it is not. Call unswap(model) before loading this state."
                )
        super()._load_from_state_dict(state_dict, prefix, *rest)


class SwappedFeedForward(FusedForm):
    """Bias and ReLU in one kernel."""

    def is_intact(self) -> bool:
        net = cast(FeedForward, self).net
        layers = list(net)
        return (
            super().is_intact()
            and type(net) is nn.Sequential
            and not has_hooks(net)
            and len(layers) == 4
            and unchanged(layers[1], Confirmed(nn.ReLU))
            and plain_dropout(layers[3])
        )

    def takes(self, *arguments: Any) -> bool:
        return True

    def fused(self, *arguments: Any) -> Tensor:
        widen, _, narrow, dropout = cast(FeedForward, self).net
        return cast(Tensor, dropout(narrow(_LINEARS.rectified(arguments[0], widen, 0.0))))


class SwappedBlock(FusedForm):
    """A block with bias, dropout, residual and norm in one kernel."""

    def is_intact(self) -> bool:
        block = cast(Block, self)
        return (
            super().is_intact()
            and fuses_into_parent(block.sa, SwappedHeads)
            and fuses_into_parent(block.ffwd, SwappedFeedForward)
        )

    def fused(self, *arguments: Any) -> Tensor:
        return settle(wiring.run_blocks([self], arguments[0], _attend, _LINEARS))


class SwappedBlocks(FusedForm):
    """An `nn.Sequential` of blocks that also fuses from each block into the next."""

    argument_names = ("input",)

    def is_intact(self) -> bool:
        return all(fuses_into_parent(block, SwappedBlock) for block in self._blocks())

    def fused(self, *arguments: Any) -> Tensor:
        return settle(wiring.run_blocks(self._blocks(), arguments[0], _attend, _LINEARS))

    def _blocks(self) -> list[SwappedBlock]:
        return list(cast(Iterable[SwappedBlock], self))


def _attend(_: int, module: MultiHeadAttention, x: Tensor) -> Tensor:
    qkv = _LINEARS.joined(x, wiring.projections(module))
    return wiring.causal_attention(module, qkv, cast(SwappedHeads, module).probed_scale)
