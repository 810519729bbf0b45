"""CPU code for the ATen ops that exist only for CUDA, or that return something else there.

A twin returns None for an output that it leaves unwritten, and may leave out the last ones.
"""

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


def _in_float32(op):
    """The CUDA op keeps its statistics, or its products, in fp32."""

    def widen(x):
        return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x

    def twin(*args, **kwargs):
        return op(*tree_map_only(torch.Tensor, widen, args), **kwargs)

    return twin


def _with_output_dtype(product):
    return _in_float32(lambda *args, **kwargs: product(*args[:-1], **kwargs))


def _softmax(op):
    return lambda x, dim, half_to_float: op(x.float() if half_to_float else x, dim, False)


def _softmax_backward(op):
    return lambda gradient, y, dim, input_dtype: op(gradient, y, dim, y.dtype)


def _with_float_rate(step):
    return lambda *args, lr, **kwargs: step(*args, lr=float(lr), **kwargs)


def _mean_over(x, shape):
    return x.mean(list(range(-len(shape), 0)), keepdim=True)


def _rms_norm(x, shape, weight, eps):
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    rstd = (_mean_over(x.square(), shape) + eps).rsqrt()
    return x * rstd * (1 if weight is None else weight), rstd


def _rms_norm_backward(d_out, x, shape, rstd, weight, wanted):
    d_out, normed = d_out.to(rstd.dtype), x.to(rstd.dtype) * rstd
    d_normed = d_out * (1 if weight is None else weight)
    dx = (d_normed - normed * _mean_over(d_normed * normed, shape)) * rstd
    return dx, (d_out * normed).sum_to_size(shape)


class _Attention:
    """Both passes of SDPA in fp32. `seed` is the op's own output, so both draw the same dropout."""

    def __init__(self, q, k, v, bias, p, causal, scale, seed):
        self.kv_heads = k.shape[1]
        self.scale = q.shape[-1] ** -0.5 if scale is None else scale
        self.q = q.float()
        self.k, self.v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = self.q @ self.k.mT * self.scale + (0 if bias is None else bias)
        if causal:
            future = torch.ones_like(scores, dtype=torch.bool).triu(1)
            scores = scores.masked_fill(future, -torch.inf)
        self.weights = aten._safe_softmax(scores, -1)
        self.dropout = 1
        if p:
            generator = torch.Generator().manual_seed(seed.flatten()[0].item())
            self.dropout = (torch.rand(scores.shape, generator=generator) >= p) / (1 - p)

    def output(self):
        return (self.weights * self.dropout) @ self.v

    def gradients(self, d_out):
        """Of q, k, v and the bias."""
        d_out = d_out.float()
        d_weights = d_out @ self.v.mT * self.dropout
        d_scores = self.weights * (d_weights - (self.weights * d_weights).sum(-1, keepdim=True))
        dq = d_scores @ (self.k * self.scale)
        dk = d_scores.mT @ (self.q * self.scale)
        dv = (self.weights * self.dropout).mT @ d_out
        dk, dv = (x.unflatten(1, (self.kv_heads, -1)).sum(2) for x in (dk, dv))
        return dq, dk, dv, d_scores


def _flash(q, k, v, p=0.0, causal=False, return_debug_mask=False, *, scale=None):
    seed = torch.randint(2**31, (2,)) if p else None
    out = _Attention(q, k, v, None, p, causal, scale, seed).output()
    return out, None, None, None, None, None, seed


def _flash_backward(d_out, q, k, v, *saved, scale=None):
    *_, p, causal, seed, _offset = saved
    return _Attention(q, k, v, None, p, causal, scale, seed).gradients(d_out)


def _efficient(q, k, v, bias, compute_lse, p=0.0, causal=False, *, scale=None):
    seed = torch.randint(2**31, ()) if p else None
    return _Attention(q, k, v, bias, p, causal, scale, seed).output(), None, seed


def _efficient_backward(
    d_out, q, k, v, bias, out, lse, seed, offset, p, wanted, causal=False, *, scale=None
):
    return _Attention(q, k, v, bias, p, causal, scale, seed).gradients(d_out)


TWINS = {
    "mm.dtype": _with_output_dtype(torch.mm),
    "mm.dtype_out": _with_output_dtype(torch.mm),
    "addmm.dtype": _with_output_dtype(torch.addmm),
    "addmm.dtype_out": _with_output_dtype(torch.addmm),
    "_softmax": _softmax(aten._softmax),
    "_log_softmax": _softmax(aten._log_softmax),
    "_softmax_backward_data": _softmax_backward(aten._softmax_backward_data),
    "_log_softmax_backward_data": _softmax_backward(aten._log_softmax_backward_data),
    "native_layer_norm": _in_float32(aten.native_layer_norm),
    "native_layer_norm_backward": _in_float32(aten.native_layer_norm_backward),
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "histc": lambda x, *args, **kwargs: aten.histc(x.double(), *args, **kwargs),
    "_fused_adam_.tensor_lr": _with_float_rate(aten._fused_adam_.default),
    "_fused_adamw_.tensor_lr": _with_float_rate(aten._fused_adamw_.default),
}
