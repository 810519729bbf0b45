"""The GPT of "Let's build GPT": ours, or a copy in the user's file."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.kernels.runtime.backend import MAX_HEAD_DIM
from fusedformer.kernels.runtime.torch_compat import own_buffers, own_children
from fusedformer.transformer.fused import gpt as wiring
from fusedformer.transformer.fused.guard import form_of, original_class
from fusedformer.transformer.fused.linears import Linears
from fusedformer.transformer.swap.formula import FormulaRule
from fusedformer.transformer.swap.plan import Plan
from fusedformer.transformer.swap.reader.reading import Reader
from fusedformer.transformer.swap.report import LeftAlone
from fusedformer.transformer.swap.rules.mlp import ReluFeedForward
from fusedformer.transformer.swap.rules.reference import (
    Rotation,
    has_children,
    read_rotation,
    require_swapped,
)

_LINEARS = Linears()


def _is_head(module: nn.Module) -> bool:
    return has_children(module, "query", "key", "value") and "tril" in own_buffers(module)


def _check_input(x: Tensor) -> None:
    if x.dim() != 3:
        raise ValueError("expected an input of shape [batch, length, features]")


def _input(reader: Reader, width: Any, longest: int = 3) -> Any:
    trace = reader.trace
    return trace.tensor("x", trace.size("B", 2), trace.size("T", min(3, longest)), width)


class Heads(NamedTuple):
    """The loop over heads as one projection and one attention kernel."""

    module: Any
    rotations: tuple[Rotation, ...]
    scale: float

    def formula(self, x: Tensor) -> Any:
        module, length, outputs = self.module, x.size(1), []
        for head, rotation in zip(module.heads, self.rotations, strict=True):
            q, k = rotation.formula(head.query(x)), rotation.formula(head.key(x))
            hidden = head.tril[:length, :length] == 0
            scores = (q @ k.mT * self.scale).masked_fill(hidden, -math.inf)
            outputs.append(head.dropout(scores.softmax(-1)) @ head.value(x))
        return module.dropout(module.proj(torch.cat(outputs, dim=-1)))

    def fused(self, x: Tensor) -> Any:
        _check_input(x)
        return self.module.dropout(self.module.proj(self.attend(x)))

    def attend(self, x: Tensor) -> Tensor:
        """The heads' outputs side by side."""
        heads, length, mask = wiring.heads_of(self.module), x.size(1), None
        if not wiring.are_alike(heads):
            raise ValueError("the heads drop out or rotate differently")
        # A compiled graph cannot notice that a buffer was edited, so it reads the buffers.
        if torch.compiler.is_compiling() or not wiring.are_causal(heads):
            mask = torch.stack([head.tril[:length, :length] for head in heads]) != 0
        qkv = _LINEARS.joined(x, wiring.projections(self.module))
        return wiring.causal_attention(self.module, qkv, self.scale, mask)


class HeadsRule(FormulaRule):
    name, part, label = "gpt heads", "attention", "fused attention, all heads at once"
    every_device = True

    def examine(self, module: Any, plan: Plan) -> str | None:
        if _is_head(module):
            raise LeftAlone("a single head is swapped only inside a module with `heads` and `proj`")
        heads = own_children(module).get("heads")
        if type(heads) is not nn.ModuleList or not heads or not all(map(_is_head, heads)):
            return None
        for head in heads:
            plan.reasons.pop((head, "attention"), None)  # One reason for all of them is enough.
        return self.confirm(module, plan)

    def covers(self, module: Any) -> Iterable[nn.Module]:
        return list(module.heads)

    def read(self, reader: Reader) -> Heads:
        module, heads = reader.root, list(reader.root.heads)
        layers = [getattr(head, name) for head in heads for name in ("query", "key", "value")]
        if len({layer.out_features for layer in layers}) > 1:
            raise LeftAlone("the queries, keys and values of its heads differ in width")
        if (size := layers[0].out_features) > MAX_HEAD_DIM:
            raise LeftAlone(f"its head dim is {size}; the kernels take up to {MAX_HEAD_DIM}")
        for each in (module, *heads):
            reader.skip_dropout(each.dropout)
        reader.inlined += reader.subject.heads
        rotations = tuple(read_rotation(reader, head) for head in heads)
        x = _input(reader, layers[0].in_features, heads[0].tril.size(0))
        forms = (Heads(module, rotations, scale) for scale in _scales(reader, x.size(2), size))
        return reader.find(reader.forward(1), [(x,)], forms, "the reference's causal heads")


def _scales(reader: Reader, n_embd: int, head_size: int) -> Iterator[float]:
    yield from (n_embd**-0.5, head_size**-0.5)
    yield from [number for number in reader.trace.numbers if 0 < number < math.inf]


class Block(NamedTuple):
    """A block with bias, dropout, residual and norm in one kernel."""

    module: Any

    def formula(self, x: Tensor) -> Any:
        block = self.module
        x = x + block.sa(block.ln1(x))
        return x + block.ffwd(block.ln2(x))

    def fused(self, x: Tensor) -> Tensor | None:
        return _run([self], x)

    def heads(self) -> Heads | None:
        """The attention's form, if it and the network are still what the wiring computes."""
        children = own_children(self.module)
        heads = form_of(children["sa"])
        return (
            heads if isinstance(heads, Heads) and _is_reference_network(children["ffwd"]) else None
        )


def _is_reference_network(network: nn.Module) -> bool:
    form, net = form_of(network), own_children(network).get("net")
    if not isinstance(form, ReluFeedForward) or type(net) is not nn.Sequential or len(net) != 4:
        return False
    first, _, second, dropout = net
    is_plain = form.inside is None and not form.casts
    return is_plain and form.first is first and form.second is second and form.after is dropout


class Blocks(NamedTuple):
    """An `nn.Sequential` of blocks that also fuses from each block into the next."""

    blocks: tuple[nn.Module, ...]

    def formula(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x

    def fused(self, x: Tensor) -> Tensor | None:
        forms = [form_of(block) for block in self.blocks]
        return _run(forms, x) if all(isinstance(form, Block) for form in forms) else None


def _run(blocks: list[Block], x: Tensor) -> Tensor | None:
    _check_input(x)
    attentions: list[Any] = [block.heads() for block in blocks]
    if any(heads is None for heads in attentions):
        return None
    modules = [block.module for block in blocks]
    return wiring.run_blocks(modules, x, lambda i, _, h: attentions[i].attend(h), _LINEARS).total()


class BlockRule(FormulaRule):
    name, part, label = "gpt block", "blocks", "fused dropout + residual + norm"
    every_device = True

    def examine(self, module: Any, plan: Plan) -> str | None:
        if not has_children(module, "sa", "ffwd", "ln1", "ln2"):
            return None
        label = self.confirm(module, plan)
        require_swapped(plan, [module.sa], "attention")
        require_swapped(plan, [module.ffwd], "blocks")
        require_swapped(plan, [module.ln1, module.ln2], "norm")
        return label

    def read(self, reader: Reader) -> Block:
        reader.opaque += reader.subject.children()
        x = _input(reader, reader.trace.size("width", 8))
        return reader.find(reader.forward(1), [(x,)], [Block(reader.root)], "the reference's block")


class BlocksRule(FormulaRule):
    name, part, label = "gpt blocks", "blocks", "fused across layers"
    every_device = True

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        rules = [plan.rule_for(child, "blocks") for child in module.children()]
        of_blocks = len(rules) > 1 and all(isinstance(rule, BlockRule) for rule in rules)
        is_sequence = original_class(module) is nn.Sequential
        return self.confirm(module, plan) if is_sequence and of_blocks else None

    def read(self, reader: Reader) -> Blocks:
        x = _input(reader, reader.trace.size("width", 8))
        forms = [Blocks(tuple(reader.root))]
        return reader.find(reader.forward(1), [(x,)], forms, "its blocks in turn")
