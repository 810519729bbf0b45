"""Compare a swapped model with its untouched twin."""

import copy

import torch
from torch.utils._pytree import tree_leaves

import fusedformer as ff


def ran(launches):
    """Which of the kernel families were launched."""
    families = ("attention", "norm", "rope", "activation")
    return {family for family in families for launch in launches if family in launch.name}


def randomise(model):
    """Move vectors off their initial ones and zeros, which hide a dropped weight or bias."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def twins(model, **options):
    """`model`, a swapped copy of it, and the report."""
    swapped = copy.deepcopy(model)
    return model, swapped, ff.swap(swapped, **options)


def assert_same(actual, expected, tolerance=2e-5):
    """Equal structure and dtypes, and values within `tolerance` of the largest."""
    pairs = list(zip(tree_leaves(actual), tree_leaves(expected), strict=True))
    floats = [e for _, e in pairs if e is not None and e.is_floating_point() and e.numel()]
    largest = max((float(e.detach().abs().max()) for e in floats), default=0.0)
    for got, wanted in pairs:
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * largest)


def step(model, run):
    """`run(model)`, and every parameter's gradient for a fixed random gradient of that."""
    model.zero_grad()
    out = run(model)
    incoming = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    out.backward(incoming.to(out))
    return out.detach(), {name: p.grad for name, p in model.named_parameters()}


def assert_same_step(swapped, original, run, tolerance=2e-5):
    """The same output and gradients."""
    (out, gradients), (wanted, wanted_gradients) = step(swapped, run), step(original, run)
    assert_same(out, wanted, tolerance)
    assert list(gradients) == list(wanted_gradients)
    assert_same(gradients, wanted_gradients, tolerance)


def snapshot(model):
    """Everything about a model that a swap could change, by identity."""
    return [
        (name, type(module), {key: id(value) for key, value in vars(module).items()})
        for name, module in model.named_modules()
    ]


def pair_of(module):
    """`module` in eval mode, and a swapped copy."""
    return twins(module.eval())[:2]


def same(pair, run, tolerance=1e-3):
    """`run` gives the same on both of a pair, the second in the interpreter."""
    expected = run(pair[0])
    with ff.interpret():
        actual = run(pair[1])
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()
