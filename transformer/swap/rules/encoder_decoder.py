"""The Annotated Transformer's encoder-decoder: ours, or a copy in the user's file."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedformer.kernels.runtime.backend import MAX_HEAD_DIM
from fusedformer.kernels.runtime.torch_compat import has_hooks, own_children
from fusedformer.transformer.fused import encoder_decoder as wiring
from fusedformer.transformer.fused.encoder_decoder_modules import (
    FusedMultiHeadedAttention,
    KeepsAttnOnRequest,
)
from fusedformer.transformer.fused.guard import form_of, original_class
from fusedformer.transformer.fused.linears import Linears
from fusedformer.transformer.fused.residual import Residual
from fusedformer.transformer.models.encoder_decoder import HIDDEN_SCORE
from fusedformer.transformer.swap.formula import FormulaRule
from fusedformer.transformer.swap.plan import Plan
from fusedformer.transformer.swap.reader.reading import Case, Reader
from fusedformer.transformer.swap.report import LeftAlone
from fusedformer.transformer.swap.rules.mlp import ReluFeedForward
from fusedformer.transformer.swap.rules.reference import (
    Rotation,
    has_children,
    read_rotation,
    require_swapped,
)

_LINEARS = Linears()


def _check_shapes(inputs: Sequence[Any], masks: Sequence[Any]) -> None:
    """The modules are read for batches of sequences, and for masks of three dimensions."""
    if not all(isinstance(x, Tensor) and x.dim() == 3 for x in inputs):
        raise ValueError("expected inputs of shape [batch, length, features]")
    if not all(mask is None or (isinstance(mask, Tensor) and mask.dim() == 3) for mask in masks):
        raise ValueError("expected masks of three dimensions")


class Attention(NamedTuple):
    module: Any
    rotation: Rotation

    def formula(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Any:
        module = self.module
        q, k, v = (
            linear(x).unflatten(-1, (module.h, module.d_k)).transpose(1, 2)
            for linear, x in zip(module.linears, (query, key, value), strict=False)
        )
        scores = self.rotation.formula(q) @ self.rotation.formula(k).mT * module.d_k**-0.5
        if mask is not None:
            scores = scores.masked_fill(mask[:, None] == 0, HIDDEN_SCORE)
        heads = module.dropout(scores.softmax(-1)) @ v
        return module.linears[3](heads.transpose(1, 2).flatten(2))

    def fused(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Any:
        if self.module.keep_attn:
            return None
        _check_shapes((query, key, value), [mask])
        return wiring.attend(self.module, query, key, value, mask)


class AttentionRule(FormulaRule):
    name, part, label = "annotated attention", "attention", "fused attention"
    mixin = KeepsAttnOnRequest
    every_device = True

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        sizes = [getattr(module, name, None) for name in ("h", "d_k")]
        if not has_children(module, "linears") or not all(type(size) is int for size in sizes):
            return None
        return self.confirm(module, plan)

    def read(self, reader: Reader) -> Attention:
        module, trace = reader.root, reader.trace
        if len(module.linears) != 4:
            raise LeftAlone(f"it has {len(module.linears)} linears, where the reference has 4")
        if module.d_k > MAX_HEAD_DIM:
            raise LeftAlone(f"its head dim is {module.d_k}; the kernels take up to {MAX_HEAD_DIM}")
        reader.skip_dropout(module.dropout)
        reader.scratch.add("attn")
        batch, length, source = trace.size("B", 2), trace.size("L", 3), trace.size("S", 5)
        inputs = [
            trace.tensor(name, batch, source if index else length, trace.size(name, 8))
            for index, name in enumerate(("query", "key", "value"))
        ]
        mask = trace.tensor("mask", trace.size("B or 1", 2), trace.size("L or 1", 3), source)
        forms = [Attention(module, read_rotation(reader, module))]
        cases = [(*inputs, mask), (*inputs, None)]
        return reader.find(reader.forward(4), cases, forms, "the reference's attention")


class Layer(NamedTuple):
    """An encoder or decoder layer, with bias, dropout, residual and norm in one kernel."""

    module: Any
    decodes: bool

    def formula(self, x: Tensor, *others: Tensor | None) -> Tensor:
        layer = self.module
        sublayers = [lambda h: layer.self_attn(h, h, h, others[-1]), layer.feed_forward]
        if self.decodes:
            memory, memory_mask, _ = others
            sublayers.insert(1, lambda h: layer.src_attn(h, memory, memory, memory_mask))
        for sublayer, connection in zip(sublayers, layer.sublayer, strict=True):
            x = x + connection.dropout(sublayer(connection.norm(x)))
        return x

    def fused(self, *arguments: Any) -> Tensor | None:
        return _run([self.module], arguments).total() if self.takes_over_its_parts() else None

    def takes_over_its_parts(self) -> bool:
        """Whether the attention and the feed-forward network are still what the wiring computes."""
        children = own_children(self.module)
        names = ("self_attn", "src_attn") if self.decodes else ("self_attn",)
        attends = all(_is_fused_attention(children[name]) for name in names)
        return attends and _is_reference_network(children["feed_forward"])


def _is_fused_attention(module: Any) -> bool:
    if original_class(module) is FusedMultiHeadedAttention:
        return module.is_fusable() and not has_hooks(module)
    return isinstance(form_of(module), Attention) and not module.keep_attn


def _is_reference_network(network: nn.Module) -> bool:
    form, children = form_of(network), own_children(network)
    return (
        isinstance(form, ReluFeedForward)
        and form.first is children.get("w_1")
        and form.second is children.get("w_2")
        and form.inside is children.get("dropout")
        and form.after is None
        and not form.casts
    )


class Stack(NamedTuple):
    """An encoder or decoder that also fuses from each layer into the next, and into its norm."""

    layers: tuple[nn.Module, ...]
    norm: nn.Module

    def formula(self, x: Tensor, *others: Tensor | None) -> Any:
        for layer in self.layers:
            x = layer(x, *others)
        return self.norm(x)

    def fused(self, *arguments: Any) -> Tensor | None:
        for layer in self.layers:
            form = form_of(layer)
            is_layer = isinstance(form, Layer) and form.decodes == (len(arguments) == 4)
            if not (is_layer and form.takes_over_its_parts()):
                return None
        return _run(self.layers, arguments).normalize(self.norm)[0]


def _run(layers: Sequence[nn.Module], arguments: Sequence[Any]) -> Residual:
    """`arguments` are `(x, mask)` or `(x, memory, source_mask, target_mask)`."""
    half = len(arguments) // 2
    _check_shapes(arguments[:half], arguments[half:])
    attends = [wiring.self_attention(wiring.Padded(arguments[-1]).prepared(), _LINEARS)]
    if len(arguments) == 4:
        memory = _LINEARS.split(arguments[1], wiring.memory_projections(layers))
        attends.append(
            wiring.cross_attention(memory, wiring.Padded(arguments[2]).prepared(), _LINEARS)
        )
    return wiring.run_layers(layers, arguments[0], attends, _LINEARS)


def _cases(reader: Reader, decodes: bool) -> list[Case]:
    trace = reader.trace
    batch, length, source = trace.size("B", 2), trace.size("L", 3), trace.size("S", 3)
    width = trace.size("width", 8)
    x, memory = (
        trace.tensor("x", batch, length, width),
        trace.tensor("memory", batch, source, width),
    )
    own, cross = (
        trace.tensor(name, trace.size(f"{name} batch", 2), trace.size(f"{name} rows", 3), keys)
        for name, keys in (("mask", length), ("source mask", source))
    )
    if decodes:
        return [(x, memory, first, second) for first in (cross, None) for second in (own, None)]
    return [(x, own), (x, None)]


def _read_wiring(reader: Reader, form: Any, decodes: bool, parts: Iterable[nn.Module]) -> Any:
    reader.opaque += parts
    forward = reader.forward(4 if decodes else 2)
    return reader.find(forward, _cases(reader, decodes), [form], "the reference's wiring")


class LayerRule(FormulaRule):
    name, part, label = "annotated layer", "blocks", "fused dropout + residual + norm"
    every_device = True

    def examine(self, module: Any, plan: Plan) -> str | None:
        if not has_children(module, "self_attn", "feed_forward", "sublayer"):
            return None
        label = self.confirm(module, plan)
        attentions = [module.self_attn, own_children(module).get("src_attn", module.self_attn)]
        require_swapped(plan, attentions, "attention")
        require_swapped(plan, [module.feed_forward], "blocks")
        require_swapped(plan, [connection.norm for connection in module.sublayer], "norm")
        return label

    def read(self, reader: Reader) -> Any:
        decodes = hasattr(reader.root, "src_attn")
        for connection in reader.root.sublayer:
            reader.skip_dropout(connection.dropout)
        norms = [connection.norm for connection in reader.subject.sublayer]
        return _read_wiring(reader, Layer(reader.root, decodes), decodes, norms)


class StackRule(FormulaRule):
    name, part, label = "annotated stack", "blocks", "fused across layers"
    every_device = True

    def examine(self, module: Any, plan: Plan) -> str | None:
        if not has_children(module, "layers", "norm") or type(module.layers) is not nn.ModuleList:
            return None
        if not any(has_children(layer, "feed_forward", "sublayer") for layer in module.layers):
            return None
        label = self.confirm(module, plan)
        require_swapped(plan, module.layers, "blocks")
        require_swapped(plan, [module.norm], "norm")
        return label

    def read(self, reader: Reader) -> Any:
        layers = tuple(reader.root.layers)
        if not layers:
            raise LeftAlone("it has no layers")
        decodes = hasattr(layers[0], "src_attn")
        return _read_wiring(reader, Stack(layers, reader.root.norm), decodes, [reader.subject.norm])
