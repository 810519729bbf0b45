"""Compare a model whose loss is fused with its untouched twin."""

import copy

import torch

import fusedformer as ff
from tests.transformer.swap.helpers import assert_same

ONLY_LOSS = {"attention": False, "norm": False, "rope": False, "blocks": False, "loss": True}


def loss_twins(model):
    """`model`, a copy of which only the loss is swapped, and the report."""
    fused = copy.deepcopy(model)
    return model, fused, ff.swap(fused, **ONLY_LOSS)


def labelled(device, classes=40):
    """Two samples of six tokens, three of whose labels are to be ignored."""
    tokens = torch.randint(3, classes, (2, 6), device=device)
    labels = tokens.clone()
    labels[0, 3:] = -100
    return {"input_ids": tokens, "labels": labels}


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same_training(fused, original, loss_of, tolerance=2e-5):
    """`loss_of(model)` and its gradients are the same for both."""
    losses = []
    for model in (fused, original):
        model.zero_grad()
        torch.manual_seed(3)
        losses.append(loss_of(model))
        losses[-1].backward()
    assert_same(*losses, tolerance)
    assert_same(gradients(fused), gradients(original), tolerance)


def fused_losses(launches):
    return sum(launch.name == "softmax_loss" for launch in launches)
