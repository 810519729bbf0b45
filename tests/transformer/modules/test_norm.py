"""`LayerNorm` and `RMSNorm` stand in for `torch.nn`'s."""

import pytest
import torch
from torch import nn

import fusedformer as ff


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LayerNorm", {}),
        ("LayerNorm", {"bias": False, "eps": 0.1}),
        ("LayerNorm", {"elementwise_affine": False}),
        ("RMSNorm", {}),
        ("RMSNorm", {"elementwise_affine": False, "eps": 0.1}),
    ],
)
@pytest.mark.parametrize("shape", [12, (3, 12)])
def test_same_keys_outputs_and_gradients(device, launches, name, options, shape):
    stock, fused = (getattr(home, name)(shape, **options, device=device) for home in (nn, ff))
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    fused.load_state_dict(stock.state_dict())
    assert isinstance(fused, type(stock))
    assert repr(fused) == repr(stock)
    x = torch.randn(2, 3, 12, device=device, requires_grad=True)
    found, expected = (
        (module(x), *torch.autograd.grad(module(x).sin().sum(), [x, *module.parameters()]))
        for module in (fused, stock)
    )
    torch.testing.assert_close(found, expected)
    assert {launch.name for launch in launches} == {"norm_forward", "norm_backward"}


def test_unbiased_std(device):
    module = ff.LayerNorm(4, eps=1e-6, unbiased_std=True, device=device)
    out = module(torch.tensor([1.0, 0.0, 0.0, 0.0], device=device))
    assert out.tolist() == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert "unbiased_std=True" in repr(module)
