"""Results that are made again for the backward pass: the same gradients, and less kept."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusedformer.transformer.modules.recompute import offer, sparingly


def produce(x, gain, offered=True):
    out = x.sin() * gain
    if offered:
        offer([out], lambda x, gain: [x.sin() * gain], [x], [gain])
    return out


def consume(hidden, first, second):
    """It saves the tensor, a view of it and a cast of it."""
    parts = [F.linear(hidden, first), hidden[:, 1:].square(), F.linear(hidden.double(), second)]
    return sum(part.float().cos().sum() for part in parts)


def loss_of(x, gain, *weights, offered=True):
    hidden = produce(x, gain, offered)
    return sparingly([hidden], consume, hidden, *weights)


@pytest.fixture
def inputs():
    tensors = [torch.randn(2, 3, 8), torch.randn(8), torch.randn(5, 8), torch.randn(4, 8).double()]
    return [nn.Parameter(tensor) for tensor in tensors]


@pytest.mark.parametrize("autocast", [False, True])
def test_first_and_second_derivatives(inputs, autocast):
    found = []
    for offered in (True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = loss_of(*inputs, offered=offered)
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        found.append((first, torch.autograd.grad(sum(g.sin().sum() for g in first), inputs)))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("offered", [True, False])
def test_neither_the_result_nor_its_cast_is_kept(inputs, offered):
    hidden = produce(*inputs[:2], offered)
    tensors = [hidden, hidden.double()]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    out = sparingly([hidden], lambda *pair: pair[0].square() + pair[1].square(), *tensors)
    del hidden, tensors
    assert out.requires_grad and [storage() is None for storage in storages] == [offered] * 2


def test_the_backward_pass_frees_what_an_offer_held(inputs):
    x = inputs[0] * 2
    storage, loss = weakref.ref(x.untyped_storage()), loss_of(x, *inputs[1:])
    del x
    loss.backward()
    assert storage() is None


def test_under_checkpointing(inputs):
    loss = checkpoint(loss_of, *inputs, use_reentrant=False)
    expected = torch.autograd.grad(loss_of(*inputs, offered=False), inputs)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected)


def test_a_result_that_was_modified_is_kept(inputs):
    hidden = produce(*inputs[:2])
    hidden.detach().mul_(2)
    losses = sparingly([hidden], consume, hidden, *inputs[2:]), consume(hidden, *inputs[2:])
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs[2:]) for loss in losses))


def test_the_producer_s_parameters_may_be_freed_as_sharding_does(inputs):
    expected = torch.autograd.grad(loss_of(*inputs, offered=False), inputs[2:])
    loss = loss_of(*inputs)
    inputs[1].data.fill_(torch.nan)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs[2:]), expected)


@pytest.mark.parametrize("changed", [0, 2])
def test_a_saved_tensor_that_was_modified_is_an_error(inputs, changed):
    hidden = produce(*inputs[:2])
    loss = sparingly([hidden], consume, hidden, *inputs[2:])
    inputs[changed].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, [hidden, inputs[2]])
