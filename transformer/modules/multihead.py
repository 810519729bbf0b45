"""`torch.nn.MultiheadAttention` on the fused attention kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.attention.api import varlen_attention
from fusedformer.kernels.attention.routing import Backend, routed_attention
from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.fallback import kernels_serve, warn_fallback
from fusedformer.kernels.runtime.torch_compat import own_children
from fusedformer.transformer.modules.nested import is_packed, lengths_of, nest, tokens_of
from fusedformer.transformer.modules.rotary import RotaryEmbedding
from fusedformer.transformer.modules.split import split_evenly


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
        unmasked = key_padding_mask is None and attn_mask is None and not is_causal
        extra_keys = self.bias_k is not None or self.add_zero_attn
        packed = is_packed(query) and query is key is value and unmasked
        packed = packed and not (extra_keys or need_weights)
        x = tokens_of(query) if packed else query
        fused = kernels_serve(x, key, self.out_proj.weight, head_dim=self.head_dim)
        if fused and need_weights:
            warn_fallback(
                "MultiheadAttention was asked for its weights; pass need_weights=False to fuse it"
            )
        if self._rotary() is None and (need_weights or not fused):
            return super().forward(
                query, key, value, key_padding_mask, need_weights, attn_mask,
                average_attn_weights, is_causal,
            )  # fmt: skip
        if packed:
            return nest(self._attend_packed(tokens_of(query), lengths_of(query)), query), None

        self._check_inputs(query, key, value)
        batched = query.dim() == 3
        sequence_first = batched and not self.batch_first
        q, k, v = (
            (x.transpose(0, 1) if sequence_first else x if batched else x[None]).transpose(1, 2)
            for x in self._project(query, key, value)
        )
        pair_mask, key_mask = self._shape_masks(attn_mask, key_padding_mask, q, k, batched)
        if is_causal and attn_mask is None:
            raise RuntimeError(
                "is_causal is a hint about attn_mask, and no attn_mask was given. Pass one, such "
                "as nn.Transformer.generate_square_subsequent_mask(length)."
            )
        # PyTorch acts on the hint in just this case.
        causal = is_causal and key_mask is None and not need_weights
        masks = [mask for mask in (pair_mask, key_mask) if mask is not None and not causal]
        out, weights = self._attend(q, k, v, masks, causal, need_weights)

        out = (out.permute(2, 0, 1, 3) if sequence_first else out.transpose(1, 2)).flatten(2)
        # PyTorch never calls `out_proj`, and peft's adapter for this module relies on that.
        out = F.linear(out, self.out_proj.weight, self.out_proj.bias)
        if weights is not None and average_attn_weights:
            weights = weights.mean(dim=1)
        if batched:
            return out, weights
        return out[0], None if weights is None else weights[0]

    def _rotary(self) -> RotaryEmbedding | None:
        rotary = own_children(self).get("rope")
        return rotary if isinstance(rotary, RotaryEmbedding) else None

    def _dropout_now(self) -> float:
        return self.dropout if self.training else 0.0

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        batch = 0 if self.batch_first else 1
        if (
            query.dim() not in (2, 3)
            or key.dim() != query.dim()
            or key.shape[:-1] != value.shape[:-1]
            or (query.dim() == 3 and query.shape[batch] != key.shape[batch])
            or (query.shape[-1], key.shape[-1], value.shape[-1])
            != (self.embed_dim, self.kdim, self.vdim)
        ):
            q_dims, k_dims = ("B, L", "B, S") if self.batch_first else ("L, B", "S, B")
            raise RuntimeError(
                f"expected query [{q_dims}, {self.embed_dim}], key [{k_dims}, {self.kdim}] and "
                f"value [{k_dims}, {self.vdim}], or all three without B; got {list(query.shape)}, "
                f"{list(key.shape)} and {list(value.shape)}. Check batch_first={self.batch_first}."
            )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Q, K and V as `[..., heads, head_dim]`, with one GEMM for each distinct input."""
        if not self._qkv_same_embed_dim:
            inputs, sizes = [query, key, value], [1, 1, 1]
        elif query is key and key is value:
            inputs, sizes = [query], [3]
        elif key is value:
            inputs, sizes = [query, key], [1, 2]
        else:
            inputs, sizes = [query, key, value], [1, 1, 1]

        def pieces(joined: Tensor | None) -> list[Tensor | None]:
            if joined is None or len(sizes) == 1:
                return [joined] * len(sizes)
            return list(joined.split([size * self.embed_dim for size in sizes]))

        weights = pieces(self.in_proj_weight)
        if not self._qkv_same_embed_dim:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        heads: list[Tensor] = []
        for x, weight, bias in zip(inputs, weights, pieces(self.in_proj_bias), strict=True):
            assert weight is not None
            out = F.linear(x, weight, bias)
            count = weight.shape[0] // self.embed_dim
            parts = split_evenly(out, count) if count > 1 else (out,)
            heads += [part.unflatten(-1, (self.num_heads, self.head_dim)) for part in parts]
        return heads

    def _shape_masks(
        self, pairs: Tensor | None, keys: Tensor | None, q: Tensor, k: Tensor, batched: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Check `attn_mask` and `key_padding_mask`, and view them to broadcast to the scores."""
        batch, heads, length, _ = q.shape
        source = k.shape[2]
        if pairs is not None:
            shape = (length, source) if pairs.dim() == 2 else (batch * heads, length, source)
            _check_mask("attn_mask", pairs, shape)
            pairs = pairs[None, None] if pairs.dim() == 2 else pairs.unflatten(0, (batch, heads))
        if keys is not None:
            _check_mask("key_padding_mask", keys, (batch, source) if batched else (source,))
            keys = keys.reshape(batch, 1, 1, source)
        return pairs, keys

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, masks: list[Tensor], causal: bool, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Attention on `[B, H, L, D]` tensors, under masks in PyTorch's convention."""
        extra = (self.bias_k is not None) + bool(self.add_zero_attn)
        tables = None
        if (rotary := self._rotary()) is not None:
            if extra or need_weights or not uses_kernels(q):
                q, k = rotary(q, k)
            else:
                tables = rotary.tables(max(q.shape[2], k.shape[2]), q.device)
        if extra:
            k, v = self._append_keys(k, self.bias_k), self._append_keys(v, self.bias_v)
            masks = [F.pad(mask, (0, extra)) for mask in masks]
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.mT
            for mask in masks:
                scores = scores + _additive(mask, scores.dtype).to(scores.dtype)
            weights = F.dropout(scores.softmax(dim=-1), self._dropout_now())
            return weights @ v, weights
        # The kernel takes one bool and one float operand, so two masks need not be merged.
        first_bool = next((mask for mask in masks if mask.dtype == torch.bool), None)
        added = [_additive(mask, q.dtype) for mask in masks if mask is not first_bool]
        out = routed_attention(
            q,
            k,
            v,
            backend=self._swap_backend,
            mask=None if first_bool is None else ~first_bool,
            bias=sum(added[1:], added[0]) if added else None,
            causal=causal,
            q_offset=0 if causal or tables is not None else None,
            dropout_p=self._dropout_now(),
            rope=tables,
        )
        return out, None

    def _append_keys(self, x: Tensor, learned: Tensor | None) -> Tensor:
        if learned is not None:
            row = learned.to(x.dtype).view(1, self.num_heads, 1, self.head_dim)
            x = torch.cat([x, row.expand(x.shape[0], -1, -1, -1)], dim=2)
        return F.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

    def _attend_packed(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """Self-attention within each sample of `[tokens, embed_dim]`; `lengths` is on the CPU."""
        q, k, v = self._project(tokens, tokens, tokens)
        longest = int(lengths.max())
        bounds = F.pad(lengths.cumsum(0), (1, 0)).int().to(tokens.device, non_blocking=True)
        rotary = self._rotary()
        out = varlen_attention(
            q, k, v, bounds, bounds, longest, longest, dropout_p=self._dropout_now(),
            rope=None if rotary is None else rotary.tables(longest, tokens.device),
        )  # fmt: skip
        return F.linear(out.flatten(1), self.out_proj.weight, self.out_proj.bias)


def _must_be_called(module: nn.Module, args: object) -> None:
    """A hook whose presence is its whole effect."""


def _check_mask(name: str, mask: Tensor, shape: tuple[int, ...]) -> None:
    if mask.shape != shape or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise RuntimeError(
            f"{name} must be bool (True hides) or float (added), of shape {list(shape)}; "
            f"got {mask.dtype} of shape {list(mask.shape)}."
        )


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, float("-inf"))
