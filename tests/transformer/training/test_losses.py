"""Fused and packed losses against the naive ones."""

import copy
import functools
import math

import pytest
import torch
from torch import nn

from fusedformer.transformer.modules.split import split_evenly
from fusedformer.transformer.swap.api import swap
from fusedformer.transformer.training import losses
from fusedformer.transformer.training.packing import pack
from tests.transformer.reference import pasted, tiny

KERNELS = ("attention", "norm", "activation", "loss")


def on(device, batch):
    return [each.to(device) if isinstance(each, torch.Tensor) else each for each in batch]


def check(fused, naive, model, fused_batch, naive_batch, autocast=None):
    device = next(model.parameters()).device
    around = functools.partial(torch.autocast, device.type, autocast, enabled=bool(autocast))
    if autocast:
        tiny.decided(model)
    with around():
        actual = tiny.results(model, lambda m: fused(m)(*on(device, fused_batch)))
    run = lambda m: naive(m)(*on(device, naive_batch))  # noqa: E731
    tiny.require_same(actual, model, run, dtype=autocast, around=around)


@pytest.mark.parametrize(
    ("options", "autocast"),
    [({}, None), ({"positions": "rope", "scale_by": "head_size"}, None), ({}, torch.bfloat16)],
)
def test_text(options, autocast, device, launches):
    batch = tiny.text()
    model = tiny.gpt(**options).to(device)
    check(losses.FusedTextLoss, losses.NaiveTextLoss, model, batch, batch, autocast)
    assert tiny.ran(launches, *KERNELS)


def test_padded_translation_with_padding_anywhere(device, launches):
    batch = tiny.masked_pairs()[:2]
    model = tiny.encoder_decoder().to(device)
    check(losses.FusedTranslationLoss, losses.NaiveTranslationLoss, model, batch, batch)
    assert tiny.ran(launches, *KERNELS)


@pytest.mark.parametrize(
    ("options", "buckets", "autocast"),
    [
        ({"layers": 2}, False, None),
        ({"positions": "rope", "tie_embeddings": True}, True, None),
        ({}, False, torch.bfloat16),
    ],
)
def test_packed_translation(options, buckets, autocast, device, launches, poison):
    batch, model = tiny.pairs(), tiny.encoder_decoder(**options).to(device)
    packed = pack(*batch, buckets=buckets)
    check(losses.PackedTranslationLoss, losses.NaiveTranslationLoss, model, packed, batch, autocast)
    assert tiny.ran(launches, *KERNELS)


@pytest.mark.parametrize("seed", range(5))
def test_packing_random_batches_on_the_pytorch_path(seed):
    torch.manual_seed(seed)
    rows = 15 + seed
    batch = [tiny.sentences(torch.randint(1, 20, (rows,)).tolist()) for _ in range(2)]
    model = tiny.encoder_decoder().double()
    expected = tiny.results(model, lambda m: losses.NaiveTranslationLoss(m)(*batch))
    swap(model)
    actual = tiny.results(model, lambda m: losses.PackedTranslationLoss(m)(*pack(*batch)))
    torch.testing.assert_close(actual, expected)


def test_the_smoothed_loss_by_hand():
    model = tiny.encoder_decoder()
    nn.init.zeros_(model.generator.proj.weight)
    nn.init.zeros_(model.generator.proj.bias)
    loss = losses.NaiveTranslationLoss(model, smoothing=0.4)(*tiny.pairs())
    assert loss.item() == pytest.approx(0.6 * math.log(0.6 * 11) + 0.4 * math.log(0.4 / 9 * 11))


@pytest.mark.parametrize("build", [tiny.gpt, tiny.encoder_decoder])
def test_each_dropout_is_applied(build):
    model = build()
    if build is tiny.gpt:
        fused, naive, batch = losses.FusedTextLoss, losses.NaiveTextLoss, tiny.text()
        fused_batch = batch
    else:
        fused, naive, batch = (
            losses.PackedTranslationLoss,
            losses.NaiveTranslationLoss,
            tiny.pairs(),
        )
        fused_batch = pack(*batch)
    for path, module in model.named_modules():
        if isinstance(module, nn.Dropout):
            twin = copy.deepcopy(model)
            owner = path.split(".heads")[0] + ".heads" if ".heads" in path else path
            for dropout in twin.get_submodule(owner).modules():
                dropout.p = 1.0
            torch.testing.assert_close(fused(twin)(*fused_batch), naive(twin)(*batch), msg=path)


def test_a_split_joins_gradients_that_are_not_side_by_side(device):
    x = torch.randn(2, 3, 6, device=device, requires_grad=True)
    whole = torch.randn(2, 3, 6, device=device)
    for order in ((0, 1, 2), (1, 0, 2), (0, 0, 0)):
        incoming = [whole.chunk(3, dim=-1)[index] for index in order]
        (gradient,) = torch.autograd.grad(split_evenly(x, 3), x, incoming)
        assert torch.equal(gradient, torch.cat(incoming, dim=-1))
        assert (gradient.data_ptr() == whole.data_ptr()) == (order == (0, 1, 2))


def test_a_model_with_something_that_would_be_skipped_is_refused():
    model = tiny.gpt()
    handle = model.blocks[1].ffwd.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"blocks\.1\.ffwd has a hook"):
        losses.FusedTextLoss(model)(*tiny.text())
    handle.remove()
    model.blocks[0].ffwd.net[1] = nn.GELU()
    with pytest.raises(ValueError, match="GELU"):
        losses.FusedTextLoss(model)(*tiny.text())
    with pytest.raises(TypeError, match="load its state dict"):
        losses.FusedTextLoss(pasted.LanguageModel())(*tiny.text())
