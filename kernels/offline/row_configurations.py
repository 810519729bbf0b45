"""The main configurations of the norm, RoPE, activation and loss kernels, on meta tensors."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fusedformer.kernels.activation.bias_relu import bias_relu_dropout
from fusedformer.kernels.activation.gated import swiglu
from fusedformer.kernels.loss.api import linear_cross_entropy, linear_smoothed_kl
from fusedformer.kernels.norm.api import add_norm, layer_norm, rms_norm
from fusedformer.kernels.rope.api import rope_qk

_TOKENS = 8192
_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32


def _leaf(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def _backward(*outputs: Tensor) -> None:
    torch.autograd.backward(outputs, [torch.empty_like(out) for out in outputs])


def _layer_norm(dtype: torch.dtype, width: int, unbiased_std: bool = False) -> None:
    x, weight, bias = _leaf(dtype, _TOKENS, width), _leaf(dtype, width), _leaf(dtype, width)
    _backward(layer_norm(x, width, weight, bias, unbiased_std=unbiased_std))


def _rms_norm(dtype: torch.dtype, width: int) -> None:
    _backward(rms_norm(_leaf(dtype, _TOKENS, width), width, _leaf(dtype, width)))


def _add_norm(stream: torch.dtype, width: int, kind: str, with_x_bias: bool = False) -> None:
    """A bf16 sublayer joins a residual stream; under autocast that and the parameters are fp32."""
    x, residual = _leaf(_BF16, _TOKENS, width), _leaf(stream, _TOKENS, width)
    weight, bias = _leaf(stream, width), None if kind == "rms" else _leaf(stream, width)
    x_bias = _leaf(stream, width) if with_x_bias else None
    _backward(
        *add_norm(
            x, residual, weight, bias, dropout_p=0.1, kind=kind, x_bias=x_bias, out_dtype=_BF16
        )
    )


def _rope(dtype: torch.dtype, head_dim: int, interleaved: bool) -> None:
    q, k = (_leaf(dtype, 4, 2048, heads, head_dim).transpose(1, 2) for heads in (32, 8))
    table = torch.empty(2048, head_dim // 2, device="meta")
    _backward(*rope_qk(q, k, table, table, interleaved=interleaved))


def _activation() -> None:
    _backward(bias_relu_dropout(_leaf(_BF16, _TOKENS, 2048), _leaf(_FP32, 2048), 0.1))


def _swiglu() -> None:
    _backward(swiglu(*(_leaf(_BF16, _TOKENS, 5632) for _ in range(2))))


def _loss(classes: int, divergence: bool) -> None:
    hidden, weight = _leaf(_BF16, _TOKENS, 512), _leaf(_BF16, classes, 512)
    target = torch.empty(_TOKENS, dtype=torch.int64, device="meta")
    if divergence:
        bias = _leaf(_BF16, classes)
        _backward(linear_smoothed_kl(hidden, weight, target, bias, padding_idx=0, smoothing=0.1))
    else:
        _backward(linear_cross_entropy(hidden, weight, target))


CONFIGURATIONS: dict[str, Callable[[], object]] = {
    "layer_norm bf16 64": partial(_layer_norm, _BF16, 64),
    "layer_norm fp16 768": partial(_layer_norm, _FP16, 768),
    "layer_norm fp32 512 unbiased_std": partial(_layer_norm, _FP32, 512, unbiased_std=True),
    "layer_norm bf16 16384": partial(_layer_norm, _BF16, 16384),
    "rms_norm bf16 4096": partial(_rms_norm, _BF16, 4096),
    "add_norm bf16 4096 rms dropout": partial(_add_norm, _BF16, 4096, "rms"),
    "add_norm bf16+fp32 512 dropout": partial(_add_norm, _FP32, 512, "unbiased_std", True),
    "rope bf16 128": partial(_rope, _BF16, 128, False),
    "rope fp32 64 interleaved": partial(_rope, _FP32, 64, True),
    "bias_relu_dropout bf16 2048": _activation,
    "swiglu bf16 5632": _swiglu,
    "linear_cross_entropy bf16 50257": partial(_loss, 50257, False),
    "linear_smoothed_kl bf16 37000": partial(_loss, 37000, True),
}
