"""Inputs in awkward layouts, and each row op checked against its float64 formula."""

from functools import partial

import torch
from hypothesis import strategies as st

import fusedformer as ff
from fusedformer.kernels.accuracy import compare, require, row_terms
from fusedformer.kernels.activation.bias_relu import bias_relu_dropout
from fusedformer.kernels.common.dropout import draw_keys, dropout_factors
from fusedformer.kernels.reference import activation, loss, norm, rope
from fusedformer.kernels.runtime.launch import record_launches

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
KINDS = ["layer", "unbiased_std", "rms"]
LAYOUTS = ["dense", "packed", "every_other", "offset", "reversed_axes", "expanded"]
dtypes, layouts = st.sampled_from(DTYPES), st.sampled_from(LAYOUTS)


def lay_out(values, layout):
    """`values` with other strides. Whatever lies between its elements is NaN."""
    *lead, width = values.shape
    room = partial(values.new_full, fill_value=torch.nan)
    if layout == "packed":
        return room((*lead, 3 * width))[..., width : 2 * width].copy_(values)
    if layout == "every_other":
        return room((*lead, 2 * width))[..., ::2].copy_(values)
    if layout == "offset":
        return room((values.numel() + 1,))[1:].view(values.shape).copy_(values)
    if layout == "reversed_axes":
        return room(values.shape[::-1]).permute(*range(values.ndim)[::-1]).copy_(values)
    if layout == "expanded" and lead:
        return values[..., :1, :].expand(values.shape)
    return values


def leaf(device, *shape, dtype=torch.float32, layout="dense", shift=0.0, scale=1.0):
    values = (torch.randn(shape) * scale + shift).to(device, dtype)
    return lay_out(values, layout).detach().requires_grad_()


def angle_tables(device, *shape, dtype=torch.float32):
    angles = 6.3 * torch.rand(shape, device=device)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def check(fused, formula, inputs, terms, kernels):
    """Apply the accuracy rule, and prove that `kernels` ran."""
    with record_launches() as launches:
        verdicts = compare(fused, formula, inputs, terms=terms)
    assert set(kernels) <= {launch.name for launch in launches}
    require(verdicts)


def with_known_mask(fused, x, p):
    """`fused` with its dropout seeded, and the elements that it will keep."""
    if p == 0.0:
        return fused, None

    def seeded(**inputs):
        torch.manual_seed(7)
        return fused(**inputs)

    torch.manual_seed(7)
    width = x.shape[-1]
    keys = draw_keys(x.numel() // width, width, x.device)
    return seeded, (dropout_factors(keys, width, p) > 0).view(x.shape)


def _kernels(name, inputs):
    backward = any(x.requires_grad for x in inputs.values())
    return [f"{name}_forward", *[f"{name}_backward"] * backward]


def fused_norm(x, weight=None, bias=None, *, kind="layer", eps=1e-5, **options):
    if kind == "rms":
        return ff.rms_norm(x, x.shape[-1], weight, eps, **options)
    unbiased = kind == "unbiased_std"
    return ff.layer_norm(x, x.shape[-1], weight, bias, eps, unbiased_std=unbiased, **options)


def check_norm(inputs, out_dtype=None, **options):
    """A norm, or `add_norm` if `inputs` has a residual."""
    fused, formula = (
        (ff.add_norm, norm.add_norm) if "residual" in inputs else (fused_norm, norm.norm)
    )
    fused = partial(fused, out_dtype=out_dtype, **options)
    fused, keep = with_known_mask(fused, inputs["x"], options.get("dropout_p", 0.0))
    if keep is not None:
        options["keep"] = keep

    def naive(**operands):
        exact = operands["x"].dtype == torch.float64
        return formula(**operands, out_dtype=None if exact else out_dtype, **options)

    check(fused, naive, inputs, partial(row_terms.norm_terms, **options), _kernels("norm", inputs))


def naive_rope_qk(q, k, cos, sin, **options):
    return rope.rope(q, cos, sin, **options), rope.rope(k, cos, sin, **options)


def check_rope(inputs, **options):
    fused, formula = (ff.rope, rope.rope) if "x" in inputs else (ff.rope_qk, naive_rope_qk)
    pair = partial(fused, **options), partial(formula, **options)
    check(*pair, inputs, row_terms.rope_terms, ["rope"])


def check_activation(inputs, dropout_p=0.0):
    fused = partial(bias_relu_dropout, bias=None, dropout_p=dropout_p)
    fused, keep = with_known_mask(fused, inputs["x"], dropout_p)
    formula = partial(activation.bias_relu_dropout, bias=None, dropout_p=dropout_p, keep=keep)
    terms = partial(row_terms.activation_terms, dropout_p=dropout_p, keep=keep)
    check(fused, formula, inputs, terms, _kernels("activation", inputs))


def loss_pair(divergence, ignored, smoothing, reduction, chunk_rows=None):
    """The fused loss and the naive one, with the same options."""
    if divergence:
        options = {"padding_idx": ignored, "smoothing": smoothing, "reduction": reduction}
        fused, formula = ff.linear_smoothed_kl, loss.linear_smoothed_kl
    else:
        options = {"ignore_index": ignored, "label_smoothing": smoothing, "reduction": reduction}
        fused, formula = ff.linear_cross_entropy, loss.linear_cross_entropy
    return partial(fused, chunk_rows=chunk_rows, **options), partial(formula, **options)


def check_loss(
    inputs, divergence=False, ignored=0, smoothing=0.0, reduction="mean", chunk_rows=None
):
    def terms(*args):
        sizes = row_terms.loss_terms(*args, ignored=ignored, reduction=reduction)
        # The loss is returned in fp32, but its logits are rounded to the inputs' dtype.
        ratio = torch.finfo(inputs["hidden"].dtype).eps / torch.finfo(torch.float32).eps
        return sizes | {"out": sizes["out"] * ratio}

    pair = loss_pair(divergence, ignored, smoothing, reduction, chunk_rows)
    check(*pair, inputs, terms, ["softmax_loss"])
