"""Rules for `nn.MultiheadAttention` and the `nn.Transformer*` layers and stacks.

These need no probe: a module is taken only if the methods that it runs are PyTorch's own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.transformer.modules.multihead import MultiheadAttention
from fusedformer.transformer.modules.nested import is_packed, nest, tokens_of
from fusedformer.transformer.modules.projection import has_hooks
from fusedformer.transformer.swap.mechanism import original_class
from fusedformer.transformer.swap.plan import Change, LeftAlone, Plan
from fusedformer.transformer.swap.sublayers import add_then_norm, can_fuse, linear_relu_dropout

_LAYER_METHODS = ("forward", "_sa_block", "_mha_block", "_ff_block")


class CallsSublayers(nn.TransformerEncoderLayer):
    """Turns off the inference fast path, which reads its sublayers' weights and calls none."""

    @property
    def activation_relu_or_gelu(self) -> int:
        """PyTorch takes the fast path only if this is not 0. It is kept where no kernel runs."""
        if any(uses_kernels(weight) for weight in self.norm1.parameters()) or any(
            uses_kernels(weight) for weight in self.self_attn.parameters()
        ):
            return 0
        return int(vars(self).get("activation_relu_or_gelu", 0))

    @activation_relu_or_gelu.setter
    def activation_relu_or_gelu(self, value: int) -> None:
        vars(self)["activation_relu_or_gelu"] = value


def _run_layer(
    layer: Any,
    x: Tensor,
    attentions: Sequence[Callable[[Tensor], Tensor]],
    dropouts: Sequence[nn.Module],
    norms: Sequence[nn.Module],
) -> Tensor:
    """The attentions and then the feed-forward, each with its dropout, residual and norm."""

    def hidden(h: Tensor) -> Tensor:
        activation = layer.activation
        if activation is F.relu or (type(activation) is nn.ReLU and not has_hooks(activation)):
            return linear_relu_dropout(h, layer.linear1, layer.dropout)
        out: Tensor = layer.dropout(activation(layer.linear1(h)))
        return out

    if layer.norm_first:
        normed = norms[0](x)
        for index, attend in enumerate(attentions):
            normed, x = add_then_norm(attend(normed), x, dropouts[index], norms[index + 1])
        out: Tensor = x + dropouts[-1](layer.linear2(hidden(normed)))
        return out
    for index, attend in enumerate(attentions):
        x, _ = add_then_norm(attend(x), x, dropouts[index], norms[index])
    return add_then_norm(hidden(x), x, dropouts[-1], norms[-1], layer.linear2)[0]


def _attend(
    module: nn.Module,
    x: Tensor,
    memory: Tensor,
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
) -> Tensor:
    out: Tensor = module(
        x, memory, memory, attn_mask=mask, key_padding_mask=padding, need_weights=False,
        is_causal=is_causal,
    )[0]  # fmt: skip
    return out


def _takes_bool_masks(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) and not has_hooks(module)


class FusedEncoderLayer(nn.TransformerEncoderLayer):
    """Fuses across sublayers, and keeps bool masks bool."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        # The stack drops padding in inference by nesting. Hooks must see what they always saw.
        packed = is_packed(src) and not any(has_hooks(child) for child in self.children())
        x = tokens_of(src) if packed else src
        if not (can_fuse(x) and _takes_bool_masks(self.self_attn)):
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)

        def attend(h: Tensor) -> Tensor:
            h = nest(h, src) if packed else h
            out = _attend(self.self_attn, h, h, src_mask, src_key_padding_mask, is_causal)
            return tokens_of(out) if packed else out

        x = _run_layer(self, x, [attend], [self.dropout1, self.dropout2], [self.norm1, self.norm2])
        return nest(x, src) if packed else x


class FusedDecoderLayer(nn.TransformerDecoderLayer):
    """Fuses across sublayers."""

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        own = (tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        cross = (memory_mask, memory_key_padding_mask, memory_is_causal)
        return _run_layer(
            self,
            tgt,
            [
                lambda h: _attend(self.self_attn, h, h, *own),
                lambda h: _attend(self.multihead_attn, h, memory, *cross),
            ],
            [self.dropout1, self.dropout2, self.dropout3],
            [self.norm1, self.norm2, self.norm3],
        )


class FusedEncoder(nn.TransformerEncoder):
    """Keeps bool masks bool. As floats, two of them would be summed to `[B, L, S]` per layer."""

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        may_nest = mask is None and not self.layers[0].training
        ours = all(
            isinstance(each, FusedEncoderLayer) and not has_hooks(each) for each in self.layers
        )
        if may_nest or not ours or not can_fuse(src):
            return super().forward(src, mask, src_key_padding_mask, is_causal)
        # PyTorch would wait for the device here, to see whether the mask is causal. The kernel
        # skips a mask's empty tiles without being told.
        for layer in self.layers:
            src = layer(src, mask, src_key_padding_mask, bool(is_causal))
        out: Tensor = src if self.norm is None else self.norm(src)
        return out


def examine_multihead(module: nn.Module, plan: Plan) -> Change | None:
    """`nn.MultiheadAttention` becomes ours."""
    if not isinstance(module, nn.MultiheadAttention):
        return None
    cls = original_class(module)
    if cls.forward is MultiheadAttention.forward:
        return Change("attention (fused already)")
    _require_stock(module, nn.MultiheadAttention, ["forward"])
    if "rope" in module._modules:
        raise LeftAlone("it has a `rope` submodule that its forward does not use")
    return Change("attention", MultiheadAttention)


def examine_fast_path(module: nn.Module, plan: Plan) -> Change | None:
    """An encoder layer has to call whatever was swapped inside it."""
    if not isinstance(module, nn.TransformerEncoderLayer):
        return None
    if any(change.mixin is CallsSublayers for _, change in plan.changes_of(module)):
        return None
    if any(any(plan.changes_of(child)) for child in module.children()):
        return Change("calls its sublayers in inference too", CallsSublayers)
    return None


def examine_block(module: nn.Module, plan: Plan) -> Change | None:
    """Layers fuse across their sublayers, and the encoder stack passes masks on as they are."""
    if isinstance(module, nn.TransformerEncoder):
        if not all(plan.change_for(layer, "blocks") for layer in module.layers):
            return None
        _require_stock(module, nn.TransformerEncoder, ["forward"])
        return Change("encoder stack", FusedEncoder)
    for stock, mixin in (
        (nn.TransformerEncoderLayer, FusedEncoderLayer),
        (nn.TransformerDecoderLayer, FusedDecoderLayer),
    ):
        if isinstance(module, stock):
            _require_stock(module, stock, _LAYER_METHODS)
            return Change("fused block", mixin)
    return None


def _require_stock(module: nn.Module, stock: type[nn.Module], methods: Sequence[str]) -> None:
    cls = original_class(module)
    for name in methods:
        patched = name != "forward" and name in vars(module)
        if patched or getattr(cls, name, None) is not getattr(stock, name, None):
            raise LeftAlone(f"it overrides `{name}` of nn.{stock.__name__}")
