"""Calls of `scaled_dot_product_attention` in processors and other helper objects."""

import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from fusedformer import FallbackWarning
from tests.transformer.swap.helpers import assert_same, assert_same_step, ran, twins


def attend(module, x, dropout=0.0):
    q, k, v = module.qkv(x).chunk(3, -1)
    return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)


class Registry:
    functions = {"native": attend}  # noqa: RUF012


class Processor:
    def __call__(self, module, x):
        return Registry.functions["native"](module, x)


class Derived(Processor):
    def __call__(self, module, x):
        return 2 * super().__call__(module, x)


class Wrapper:
    def __init__(self):
        self.inner = Processor()

    def __call__(self, module, x):
        return self.inner(module, x)


class Direct:
    def __call__(self, module, x):
        return F.scaled_dot_product_attention(x, x, module.qkv(x)) + attend(module, x).sum()


class DirectWrapper(Wrapper):
    def __call__(self, module, x):
        return F.scaled_dot_product_attention(x, x, x) + self.inner(module, x)


class DirectDerived(Processor):
    def __call__(self, module, x):
        return F.scaled_dot_product_attention(x, x, x) + super().__call__(module, x)


class DirectAndRegistered:
    def __call__(self, module, x):
        return F.scaled_dot_product_attention(x, x, x) + Registry.functions["native"](module, x)


class Adapter(nn.Module):
    def __call__(self, module, x):
        return attend(module, x)


class Delegates(nn.Module):
    def __init__(self, processor):
        super().__init__()
        self.qkv, self.processor = nn.Linear(8, 24), processor

    def forward(self, x):
        return self.processor(self, x)


@pytest.mark.filterwarnings("error::fusedformer.FallbackWarning")
@pytest.mark.parametrize(
    "processor", [Processor(), Derived(), Wrapper(), Adapter(), attend, functools.partial(attend)]
)
def test_every_kind_of_processor_is_reached(processor, device, launches):
    original, swapped, report = twins(Delegates(processor).to(device), strict=True)
    assert list(report.swapped) == [""] and "call of its `processor`" in report.swapped[""]
    swapped, x = pickle.loads(pickle.dumps(swapped)), torch.randn(2, 5, 8, device=device)
    original(x)
    assert not launches
    assert_same_step(swapped, original, lambda model: model(x))
    assert ran(launches) == {"attention"}


@pytest.mark.filterwarnings("error::fusedformer.FallbackWarning")
@pytest.mark.parametrize("cls", [Direct, DirectWrapper, DirectDerived, DirectAndRegistered])
def test_a_processor_that_is_set_later_loses_neither_of_two_calls(cls, device, launches):
    original, swapped, _ = twins(Delegates(Processor()).to(device))
    original.processor = swapped.processor = cls()
    x = torch.randn(2, 5, 8, device=device)
    assert_same(swapped(x), original(x))
    assert sum("attention_forward" in launch.name for launch in launches) == 2


def test_a_processor_without_the_call_is_reported(device):
    def by_hand(module, x):
        return (x @ x.mT).softmax(-1) @ x

    assert not ff.swap(Delegates(by_hand)).swapped
    swapped = twins(Delegates(Processor()).to(device))[1]
    swapped.processor = by_hand
    with pytest.warns(FallbackWarning, match="made no call"):
        swapped(torch.randn(2, 5, 8, device=device))


def test_an_error_leaves_no_mode_behind(device, launches):
    original, swapped, _ = twins(Delegates(Processor()).to(device))
    with pytest.raises(RuntimeError):
        swapped(torch.randn(2, 5, 7, device=device))
    original(torch.randn(2, 5, 8, device=device))
    assert not launches


def checkpointed(function, reentrant):
    if reentrant is None:
        return function
    return functools.partial(checkpoint, function, use_reentrant=reentrant)


@pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:.*a checkpoint starts")
@pytest.mark.parametrize("inner", [None, False, True])
@pytest.mark.parametrize("outer", [None, False, True])
def test_backward_has_the_dropout_mask_of_forward(outer, inner, device, launches):
    def processor(module, v):
        q = torch.ones_like(v)
        run = functools.partial(F.scaled_dot_product_attention, q, q, dropout_p=0.5)
        return checkpointed(run, inner)(v)

    swapped = twins(Delegates(processor), strict=True)[1]
    # For the identity as values, the output is the matrix that backward has to apply.
    v = torch.eye(8, device=device)[None, None].requires_grad_()
    out, incoming = checkpointed(swapped, outer)(v), torch.randn_like(v)
    out.backward(incoming)
    assert (out == 0).any()
    assert_same(v.grad, out.detach().mT @ incoming)
    assert bool(launches) == (inner is None)


@pytest.mark.parametrize("reentrant", [None, False])
def test_compiled(reentrant, device, launches):
    torch.compiler.reset()
    original, swapped, _ = twins(Delegates(Derived()).to(device))
    x = torch.randn(2, 5, 8, device=device)
    run = torch.compile(
        lambda x: checkpoint(swapped, x, use_reentrant=False) if reentrant is False else swapped(x),
        backend="aot_eager",
        fullgraph=True,
    )
    assert_same_step(swapped, original, lambda model: run(x) if model is swapped else model(x))
    assert ran(launches) == {"attention"}


class CallsItself(Delegates):
    def forward(self, x):
        with sdpa_kernel(SDPBackend.MATH):
            return attend(self, x)


class InABlock(Processor):
    def __call__(self, module, x):
        with sdpa_kernel(SDPBackend.MATH):
            return super().__call__(module, x)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("cls", [CallsItself, Delegates])
def test_an_sdpa_kernel_block_is_respected_unless_triton_is_forced(cls, backend, device, launches):
    original, swapped, _ = twins(cls(InABlock()).to(device), backend=backend, strict=True)
    x = torch.randn(2, 5, 8, device=device)
    assert_same_step(swapped, original, lambda model: model(x))
    assert bool(launches) == (backend == "triton")
