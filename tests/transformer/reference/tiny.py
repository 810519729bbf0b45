"""Tiny models and batches, and the accuracy rule applied to a whole model."""

import copy

import torch
from torch import nn

from fusedformer.kernels.accuracy import judge, require
from fusedformer.transformer import GPT, GPTConfig, make_model, subsequent_mask

VOCAB = 11


def shaken(model):
    """No dropout, and no parameter left at a value, such as 0 or 1, that would hide a mistake."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def decided(model):
    """Move every ReLU's input away from 0.

    There, rounding to 16 bits decides whether a unit passes its whole gradient or none of it.
    """
    with torch.no_grad():
        for name, bias in model.named_parameters():
            if name.endswith(("w_1.bias", "net.0.bias")):
                bias.copy_(6 * bias.sign())
    return model


def gpt(**options):
    shape = {"block_size": 12, "n_embd": 16, "n_head": 2, "n_layer": 2, **options}
    return shaken(GPT(GPTConfig(VOCAB, **shape)))


def encoder_decoder(layers=1, **options):
    return shaken(make_model(VOCAB, VOCAB, layers, 16, 32, 2, **options))


def text(device="cpu", length=9):
    return tuple(torch.randint(VOCAB, (2, 2, length)).to(device))


def sentences(lengths, device="cpu"):
    tokens = torch.randint(1, VOCAB, (len(lengths), max(lengths)))
    return (tokens * (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None])).to(device)


def pairs(device="cpu"):
    return sentences([7, 2, 4], device), sentences([3, 6, 1], device)


def masked_pairs(device="cpu"):
    """The model's four arguments. One source is all padding, and one target starts with some."""
    source, target = sentences([7, 0, 4], device), sentences([3, 6, 5], device)
    target[2, :2] = 0
    target_mask = (target != 0)[:, None] & subsequent_mask(6, device)
    return source, target, (source != 0)[:, None], target_mask


def first(result):
    return result[0] if isinstance(result, tuple) else result


def results(model, run):
    """The output of `run(model)`, and every parameter's gradient."""
    out = first(run(model))
    incoming = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    parameters = dict(model.named_parameters())
    gradients = torch.autograd.grad(out, [*parameters.values()], incoming, materialize_grads=True)
    return {"out": out, **dict(zip(parameters, gradients, strict=True))}


def require_same(actual, naive_model, run, *, dtype=None, around=torch.enable_grad):
    """Judge `results` against those of `naive_model` under `around()`, and in float64.

    Gradients are sums over all tokens and may cancel to zero, as the key bias's does, so the size
    of their terms is taken from the largest of them.
    """
    exact = results(copy.deepcopy(naive_model).double(), run)
    with around():
        naive = results(naive_model, run)
    assert actual.keys() == exact.keys()
    terms = torch.stack([exact[name].abs().max() for name in exact if name != "out"])
    require(
        [
            judge(
                name,
                actual[name],
                naive[name],
                exact[name],
                gradient=True,
                terms=terms,
                dtype=dtype,
            )
            if name != "out"
            else judge(name, actual[name], naive[name], exact[name], dtype=dtype)
            for name in exact
        ]
    )


def ran(launches, *kinds):
    """Whether each of these words is in the name of a Triton kernel that was launched."""
    return all(any(kind in launch.name for launch in launches) for kind in kinds)
