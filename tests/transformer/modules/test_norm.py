"""`LayerNorm` and `RMSNorm` stand in for `torch.nn`'s."""

import pytest
import torch
from torch import nn

import fusedformer as ff
from fusedformer.kernels.runtime.fallback import observe_routes
from fusedformer.kernels.runtime.launch import record_launches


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


def passes_over_memory(norm, caplog):
    """Inductor's count for a residual add and `norm`, in units of the input's size."""
    from torch._inductor import metrics
    from torch._inductor.compile_fx import inductor_metrics_log

    def add_and_norm(x, residual):
        h = x + residual
        return norm(h), h

    x, residual = torch.empty(2, 512, 256, device="cuda").unbind()
    torch.compiler.reset()
    metrics.reset()
    with caplog.at_level("INFO", inductor_metrics_log.name), torch.no_grad():
        torch.compile(add_and_norm, fullgraph=True, options={"fx_graph_cache": False})(x, residual)
    return round(metrics.num_bytes_accessed / x.nbytes)


@pytest.mark.gpu
@pytest.mark.slow
def test_compiled_modules_take_no_more_passes_over_memory_than_inductor(caplog):
    norms = [nn.RMSNorm(256).cuda(), ff.RMSNorm(256).cuda(), lambda h: ff.rms_norm(h, 256)]
    assert [passes_over_memory(norm, caplog) for norm in norms] == [4, 4, 5]


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("interpreted", [False, True])
def test_compiled_modules_are_left_to_the_compiler_unless_interpreted(name, interpreted):
    module, x, routes = getattr(ff, name)(8), torch.randn(2, 8), []
    torch.compiler.reset()
    with ff.interpret(interpreted), observe_routes(routes.append), record_launches() as launches:
        out = torch.compile(module, backend="eager", fullgraph=True)(x)
    torch.testing.assert_close(out, getattr(nn, name)(8)(x))
    assert (bool(launches), bool(routes)) == (interpreted, not interpreted)
