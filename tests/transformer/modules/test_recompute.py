"""Projections that recompute the norm before them: the same gradients, and less kept."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from fusedformer.transformer.modules import recompute
from fusedformer.transformer.modules.recompute import linears
from tests.kernels.rows.support import leaf

NORMS = {
    "rms": lambda x, w: ff.rms_norm(x, 8, w),
    "layer": lambda x, w: ff.layer_norm(x, 8, w, w.cos()),
    "add_norm": lambda x, w: ff.add_norm(x, x.sin(), w, kind="rms", dropout_p=0.3)[0],
    "its residual": lambda x, w: ff.add_norm(x, x.sin(), w)[1] * w,
}


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr(recompute, "SMALLEST_BYTES", 0)


def plain(x, weights, biases):
    return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


def operands(device):
    return [leaf(device, *shape) for shape in ((2, 3, 8), (8,), (5, 8), (4, 8), (3, 8), (5,))]


def block(project, norm, x, gain, *parameters):
    """The third projection goes unused, and the first is modified in place."""
    torch.manual_seed(1)
    first, second, _ = project(norm(x, gain), parameters[:3], [parameters[3], None, None])
    return first.mul_(2).float().sin().sum() + second.float().square().sum()


def gradients(loss, inputs, **options):
    return torch.autograd.grad(loss, inputs, materialize_grads=True, **options)


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_first_and_second_derivatives(device, triton_ran, norm):
    inputs = operands(device)
    first, second = [], []
    for project in (linears, plain):
        first.append(gradients(block(project, norm, *inputs), inputs))
        again = gradients(block(project, norm, *inputs), inputs, create_graph=True)
        second.append(gradients(sum(g.sin().sum() for g in again), inputs))
    torch.testing.assert_close(*first, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(*second, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("name", ["rms", "add_norm"])
def test_the_norm_s_output_is_freed(device, name):
    x, gain, weight, *_ = operands(device)
    for project, kept in ((linears, False), (plain, True)):
        normed = NORMS[name](x, gain)
        storage = weakref.ref(normed.untyped_storage())
        outputs = project(normed, [weight], [None])
        del normed
        assert outputs[0].requires_grad and (storage() is not None) == kept


def test_under_autocast(device, triton_ran):
    inputs, found = operands(device), []
    for project in (linears, plain):
        with torch.autocast(device.type, torch.bfloat16):
            loss = block(project, NORMS["rms"], *inputs)
        found.append(gradients(loss, inputs))
    for ours, stock in zip(*found, strict=True):
        assert ours.dtype == stock.dtype and (ours - stock).norm() <= 0.01 * stock.norm()


def test_under_checkpointing(device, triton_ran):
    inputs = operands(device)
    loss = checkpoint(block, linears, NORMS["rms"], *inputs, use_reentrant=False)
    expected = gradients(block(plain, NORMS["rms"], *inputs), inputs)
    torch.testing.assert_close(gradients(loss, inputs), expected)


def test_an_output_that_was_modified_is_kept(device, triton_ran):
    def doubled(x, gain):
        normed = NORMS["rms"](x, gain)
        normed.detach().mul_(2)
        return normed

    inputs = operands(device)
    torch.testing.assert_close(
        *(gradients(block(project, doubled, *inputs), inputs) for project in (linears, plain))
    )
