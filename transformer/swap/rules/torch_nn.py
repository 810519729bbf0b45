"""`nn.MultiheadAttention` and the `nn.Transformer*` layers and stacks.

Their formula is PyTorch's own code, which is known by identity.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.torch_compat import has_hooks, own_children
from fusedformer.transformer.fused.guard import ROOT, form_of, is_stock, original_class
from fusedformer.transformer.fused.linears import Linears
from fusedformer.transformer.fused.residual import Residual, can_fuse, dropout_rate
from fusedformer.transformer.modules.multihead import MultiheadAttention
from fusedformer.transformer.modules.nested import is_packed, nest, tokens_of
from fusedformer.transformer.swap.formula import FormulaRule
from fusedformer.transformer.swap.plan import Plan, Rule
from fusedformer.transformer.swap.reader.reading import Reader
from fusedformer.transformer.swap.report import LeftAlone
from fusedformer.transformer.swap.rules.sdpa import require_stock_sdpa

_LINEARS = Linears()


def _require_stock(reader: Reader, stock: type[nn.Module], *methods: str) -> None:
    cls = original_class(reader.subject)
    for name in methods:
        if name != "forward":  # Accelerate's hooks are there, and call the class's.
            on_instance = name in vars(reader.subject)
            reader.guard.require(f"({name!r} in {ROOT}.__dict__) is {on_instance}")
            if on_instance:
                raise LeftAlone(f"it has its own `{name}`")
        if not is_stock(reader.guard.keep(cls, name), f"{stock.__name__}.{name}"):
            raise LeftAlone(f"its `{name}` is not that of nn.{stock.__name__}")


class Multihead(NamedTuple):
    module: MultiheadAttention

    def fused(self, *args: Any, **kwargs: Any) -> Any:
        return MultiheadAttention.forward(self.module, *args, **kwargs)


class MultiheadRule(FormulaRule):
    name, part, label = "multihead", "attention", "attention"
    mixin = MultiheadAttention
    any_tensor = True

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        if not isinstance(module, nn.MultiheadAttention):
            return None
        return self.confirm(module, plan)

    def read(self, reader: Reader) -> Multihead:
        _require_stock(reader, nn.MultiheadAttention, "forward")
        reader.require_stock(F, "multi_head_attention_forward")
        require_stock_sdpa(reader.guard)
        if hasattr(reader.root, "rope"):
            raise LeftAlone("it has a `rope` submodule that its forward does not use")
        return Multihead(reader.root)


class CallsSublayers(nn.TransformerEncoderLayer):
    """Turns off the inference fast path, which reads its sublayers' weights and calls none."""

    @property
    def activation_relu_or_gelu(self) -> int:
        """PyTorch takes the fast path only if this is not 0. It is kept where no kernel runs."""
        weights = (*self.norm1.parameters(), *self.self_attn.parameters())
        if any(uses_kernels(weight) for weight in weights):
            return 0
        return int(vars(self).get("activation_relu_or_gelu", 0))

    @activation_relu_or_gelu.setter
    def activation_relu_or_gelu(self, value: int) -> None:
        vars(self)["activation_relu_or_gelu"] = value


class NoFastPathRule(Rule):
    """An encoder layer has to call whatever was swapped inside it."""

    name, part, mixin = "no fast path", None, CallsSublayers

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        is_layer = isinstance(module, nn.TransformerEncoderLayer)
        if is_layer and any(plan.labels.get(child) for child in module.children()):
            return "calls its sublayers in inference too"
        return None


def _attend(
    module: nn.Module, x: Tensor, memory: Tensor, mask: Any, padding: Any, is_causal: bool
) -> Any:
    if isinstance(form_of(module), Multihead):
        forward: Any = MultiheadAttention.forward
        return forward(module, x, memory, memory, padding, False, mask, True, is_causal)[0]
    options = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": is_causal}
    return module(x, memory, memory, need_weights=False, **options)[0]


class _Layer(NamedTuple):
    """`dropouts` and `norms` have one entry for each sublayer."""

    module: Any
    dropouts: tuple[nn.Module, ...]
    norms: tuple[nn.Module, ...]
    rectifies: bool

    def run(self, x: Tensor, attentions: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
        """The attentions and then the feed-forward, each with its dropout, residual and norm."""
        stream, norm_first = Residual(x), self.module.norm_first
        narrow = own_children(self.module)["linear2"]
        for index, (dropout, norm) in enumerate(zip(self.dropouts, self.norms, strict=True)):
            normed, x = stream.normalize(norm) if norm_first else (x, x)
            if index < len(attentions):
                update, bias = attentions[index](normed), None
            else:
                update, bias = _LINEARS.without_bias(self._hidden(normed), narrow)
            stream = Residual(x, update, bias, dropout_rate(dropout))
            if not norm_first:
                x = stream.normalize(norm)[0]
        return stream.total() if norm_first else x

    def _hidden(self, x: Tensor) -> Any:
        layer = self.module
        if self.rectifies:
            children = own_children(layer)
            return _LINEARS.rectified(x, children["linear1"], dropout_rate(children["dropout"]))
        return layer.dropout(layer.activation(layer.linear1(x)))


class EncoderLayer(_Layer):
    """Fuses across sublayers, and keeps bool masks bool."""

    def fused(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor | None:
        # The stack drops padding in inference by nesting. Hooks must see what they always saw.
        attention = own_children(self.module)["self_attn"]
        packed = (
            src.is_nested and is_packed(src) and not any(map(has_hooks, self.module.children()))
        )
        x = tokens_of(src) if packed else src
        takes_bool_masks = isinstance(attention, nn.MultiheadAttention) and not has_hooks(attention)
        if not (can_fuse(x) and takes_bool_masks):
            return None

        def attend(h: Tensor) -> Any:
            h = nest(h, src) if packed else h
            out = _attend(attention, h, h, src_mask, src_key_padding_mask, is_causal)
            return tokens_of(out) if packed else out

        x = self.run(x, [attend])
        return nest(x, src) if packed else x


class DecoderLayer(_Layer):
    """Fuses across sublayers."""

    def fused(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor | None:
        own = (tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        cross = (memory_mask, memory_key_padding_mask, memory_is_causal)
        attentions = [
            lambda h: _attend(self.module.self_attn, h, h, *own),
            lambda h: _attend(self.module.multihead_attn, h, memory, *cross),
        ]
        return self.run(tgt, attentions) if can_fuse(tgt) else None


class LayerRule(FormulaRule):
    name, part, label = "torch.nn layer", "blocks", "fused block"
    any_tensor = True

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        is_layer = isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
        return self.confirm(module, plan) if is_layer else None

    def read(self, reader: Reader) -> _Layer:
        layer, methods = reader.root, ("forward", "_sa_block", "_ff_block")
        if decodes := isinstance(reader.subject, nn.TransformerDecoderLayer):
            _require_stock(reader, nn.TransformerDecoderLayer, *methods, "_mha_block")
        else:
            _require_stock(reader, nn.TransformerEncoderLayer, *methods)
        places = (1, 2, 3) if decodes else (1, 2)
        dropouts = tuple(getattr(layer, f"dropout{place}") for place in places)
        for dropout in (layer.dropout, *dropouts):
            reader.skip_dropout(dropout)
        norms = tuple(getattr(layer, f"norm{place}") for place in places)
        form = DecoderLayer if decodes else EncoderLayer
        return form(layer, dropouts, norms, _is_relu(reader, layer.activation))


class _Relu:
    formula = staticmethod(F.relu)


def _is_relu(reader: Reader, activation: Any) -> bool:
    try:
        return reader.computes(activation, reader.of_any_rank("x", 8)[:1], _Relu)
    except LeftAlone:
        return False


class Encoder(NamedTuple):
    """Keeps bool masks bool. As floats, two of them would be summed to `[B, L, S]` per layer."""

    module: Any

    def fused(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Any:
        children = own_children(self.module)
        layers, norm = children["layers"], children.get("norm")
        may_nest = mask is None and src_key_padding_mask is not None and not layers[0].training
        if may_nest or not can_fuse(src):
            return None
        forms = [form_of(layer) for layer in layers]
        if not all(isinstance(form, EncoderLayer) for form in forms):
            return None
        # PyTorch would wait for the device here, to see whether the mask is causal. The kernel
        # skips a mask's empty tiles without being told.
        masks = (mask, src_key_padding_mask, bool(is_causal))
        for form in forms:
            out = form.fused(src, *masks)
            src = form.module(src, *masks) if out is None else out
        return src if norm is None else norm(src)


class StackRule(FormulaRule):
    name, part, label = "torch.nn stack", "blocks", "encoder stack"
    any_tensor = True

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        if not isinstance(module, nn.TransformerEncoder):
            return None
        are_swapped = all(plan.rule_for(layer, "blocks") for layer in module.layers)
        return self.confirm(module, plan) if are_swapped else None

    def read(self, reader: Reader) -> Encoder:
        _require_stock(reader, nn.TransformerEncoder, "forward")
        return Encoder(reader.root)
