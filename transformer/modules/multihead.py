"""`torch.nn.MultiheadAttention` on the fused attention kernel."""

import torch
from torch import Tensor, nn

from fusedformer.kernels.attention.routing import Backend
from fusedformer.kernels.runtime.fallback import kernels_serve, warn_fallback
from fusedformer.kernels.runtime.torch_compat import own_children, parameter_of
from fusedformer.transformer.modules.multihead_function import Layer, attend, attend_packed
from fusedformer.transformer.modules.nested import is_packed, lengths_of, nest, tokens_of
from fusedformer.transformer.modules.rotary import RotaryEmbedding


class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, with the same arguments, results and state-dict keys.

    Call it with `need_weights=False`. The weights are the `[L, S]` matrix that the kernel exists to
    avoid, so a call that asks for them runs PyTorch, and warns once.

    Args:
        rope: Rotates queries and keys, each numbered from 0. True rotates the whole head with
            `RotaryEmbedding`'s defaults. The keys of `add_bias_kv` and `add_zero_attn` have no
            position, and are not rotated.
    """

    _swap_backend: Backend = "auto"

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        rope: RotaryEmbedding | bool | None = None,
    ) -> None:
        super().__init__(
            embed_dim, num_heads, dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim,
            batch_first, device, dtype,
        )  # fmt: skip
        if rope is None or rope is False:
            return
        rotary = RotaryEmbedding(self.head_dim).to(device) if rope is True else rope
        if not isinstance(rotary, RotaryEmbedding):
            raise TypeError(
                f"rope must be a RotaryEmbedding, True or None, got {type(rope).__name__}."
            )
        if rotary.dim > self.head_dim:
            raise ValueError(
                f"rope may rotate at most the head's {self.head_dim} features, got {rotary.dim}. "
                f"Use RotaryEmbedding({self.head_dim})."
            )
        self.rope = rotary
        # In inference `nn.TransformerEncoderLayer` reads our weights and never calls us, which
        # would drop the rotation, unless it finds a hook.
        self.register_forward_pre_hook(_must_be_called)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """As in PyTorch: in a bool mask True means hidden, and a float mask is added."""
        rotary = own_children(self).get("rope")
        rotary = rotary if isinstance(rotary, RotaryEmbedding) else None
        layer = self._as_it_stands()
        packed = query.is_nested and is_packed(query) and query is key is value
        if packed:
            unmasked = key_padding_mask is None and attn_mask is None and not is_causal
            packed = unmasked and not (layer.extra_keys or need_weights)
        x = tokens_of(query) if packed else query
        fused = kernels_serve(x, key, layer.out_weight, head_dim=self.head_dim)
        if fused and need_weights:
            warn_fallback(
                "MultiheadAttention was asked for its weights; pass need_weights=False to fuse it"
            )
        if rotary is None and (need_weights or not fused):
            return super().forward(
                query, key, value, key_padding_mask, need_weights, attn_mask,
                average_attn_weights, is_causal,
            )  # fmt: skip
        if packed:
            return nest(attend_packed(x, lengths_of(query), layer, rotary), query), None
        tables = None
        if rotary is not None:
            tables = rotary.tables(max(layer.sizes(query, key, value)[1:]), query.device)
        masks = (key_padding_mask, attn_mask, is_causal)
        out, weights = attend(query, key, value, layer, tables, *masks, need_weights)
        return out, weights.mean(
            dim=-3
        ) if weights is not None and average_attn_weights else weights

    def _as_it_stands(self) -> Layer:
        # PyTorch never calls `out_proj`, and peft's adapter for this module relies on that.
        out_proj = own_children(self)["out_proj"]
        weights: tuple[Tensor, ...]
        if self._qkv_same_embed_dim:
            weights = (parameter_of(self, "in_proj_weight"),)
        else:
            weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        return Layer(
            weights,
            parameter_of(self, "in_proj_bias"),
            parameter_of(out_proj, "weight"),
            parameter_of(out_proj, "bias"),
            self.bias_k,
            self.bias_v,
            bool(self.add_zero_attn),
            self.num_heads,
            self.batch_first,
            self.dropout if self.training else 0.0,
            self._swap_backend,
        )


def _must_be_called(module: nn.Module, args: object) -> None:
    """A hook whose presence is its whole effect."""
