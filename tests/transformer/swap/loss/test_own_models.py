"""Losses that users write: each is fused with the same result, or left with the reason."""

import copy
import functools
import io
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from fusedformer.transformer.training import losses
from tests.transformer.reference import tiny
from tests.transformer.swap.loss.support import (
    ONLY_LOSS,
    assert_same_training,
    fused_losses,
    loss_twins,
)

pytestmark = pytest.mark.filterwarnings("error::fusedformer.FallbackWarning")
CLASSES = 11


def plain(model, logits, labels):
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1))


class Model(nn.Module):
    """A head, and any function from its logits to a loss."""

    def __init__(self, loss=plain):
        super().__init__()
        self.embed, self.lm_head = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES)
        self.offset = nn.Parameter(torch.randn(1, CLASSES))
        self.criterion = nn.CrossEntropyLoss(torch.rand(CLASSES), ignore_index=2)
        self.loss = loss

    def forward(self, tokens, labels=None):
        logits = self.lm_head(self.embed(tokens))
        return {
            "loss": None if labels is None else self.loss(self, logits, labels),
            "logits": logits,
        }


def loss_of(batch):
    return lambda model: model(*batch)["loss"]


def shifted_and_smoothed(model, logits, labels):
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1, reduction="sum")
    return criterion(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()) / 7


def selected_and_weighted(model, logits, labels):
    chosen = labels > 1
    return F.cross_entropy(logits[chosen], labels[chosen], model.criterion.weight)


def per_token(model, logits, labels):
    rows = logits[..., 1:, :].contiguous().reshape((labels[:, 1:].numel(), -1))
    return F.cross_entropy(rows, labels[:, 1:].flatten(), reduction="none").square().mean()


def scaled_offset_and_capped(model, logits, labels):
    logits = 0.5 * torch.tanh((logits * 3 + model.offset) / 2).float() * 4
    return plain(model, logits.to(labels.device), labels)


@pytest.mark.parametrize(
    "loss",
    [plain, shifted_and_smoothed, selected_and_weighted, per_token, scaled_offset_and_capped],
)
def test_spellings_of_cross_entropy_are_fused(loss, device, launches):
    original, fused, report = loss_twins(Model(loss).to(device))
    assert report.swapped == {"": "output projection and cross-entropy"}
    assert_same_training(fused, original, loss_of(tiny.text(device, 4)))
    assert fused_losses(launches)


def with_z_loss(model, logits, labels):
    return plain(model, logits, labels) + logits.logsumexp(-1).square().mean()


def stored(model, logits, labels):
    model.last = logits
    return plain(model, logits, labels)


def in_place(model, logits, labels):
    logits /= 2
    return plain(model, logits, labels)


def by_log_softmax(model, logits, labels):
    return F.nll_loss(F.log_softmax(logits, -1).flatten(0, 1), labels.flatten())


def by_type(model, logits, labels):
    return plain(model, logits, labels) * (2 if isinstance(logits, torch.Tensor) else 1)


def in_the_next_pass(model, logits, labels):
    last = model.offset
    for _ in range(2):
        loss = last.exp().mean()
        last = logits
    return plain(model, logits, labels) + loss


def chosen_at_each_call(model, logits, labels):
    if model.training:  # noqa: SIM108
        criterion = nn.MultiMarginLoss()
    else:
        criterion = nn.CrossEntropyLoss()
    return criterion(logits.flatten(0, 1), labels.flatten())


def halving(function):
    @functools.wraps(function)
    def halved(model, logits, labels):
        return function(model, logits.mul_(0.5), labels)

    return halved


def in_a_closure(model, logits, labels):
    return sum(each.mean() for each in logits) + plain(model, logits, labels)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def through_a_function(model, logits, labels):
    return plain(model, Doubled.apply(logits), labels)


def of_something_else(model, logits, labels):
    return model.offset.square().sum()


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (with_z_loss, "logits.logsumexp(-1)"),
        (stored, "model.last = logits"),
        (in_place, "logits /= 2"),
        (by_log_softmax, "log_softmax"),
        (by_type, "isinstance"),
        (in_a_closure, "for each in logits"),
        (in_the_next_pass, "last.exp()"),
        (chosen_at_each_call, "criterion("),
        (halving(plain), "halving.<locals>.halved"),
        (through_a_function, "apply"),
        (of_something_else, "lead to a cross-entropy"),
        (eval("lambda model, logits, labels: logits.sum()"), "source"),
    ],
)
def test_any_other_use_of_the_logits_is_left_and_named(loss, reason):
    original, left, report = loss_twins(Model(loss))
    assert not report.swapped
    assert reason in report.skipped[""]
    assert_same_training(left, original, loss_of(tiny.text()), tolerance=0)


class WithAuxiliaryLoss(Model):
    def forward(self, tokens, labels):
        out = super().forward(tokens, labels)
        return {"loss": out["loss"].exp() + self.offset.square().sum()}


class WithAnotherName(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.output = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES)

    def project(self, hidden):
        return self.output(hidden)

    def forward(self, tokens, targets):
        logits: torch.Tensor = self.project(self.embed(tokens))
        return {"loss": plain(self, logits, targets)}


class WithTwoLosses(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Model()

    def forward(self, tokens, labels):
        out = self.inner(tokens, labels)
        return {"loss": out["loss"] + F.cross_entropy(out["logits"][:, 0], tokens[:, 0])}


@pytest.mark.parametrize("cls", [WithAuxiliaryLoss, WithAnotherName, WithTwoLosses])
def test_the_logits_are_followed_through_methods_and_outputs(cls, device, launches):
    original, fused, report = loss_twins(cls().to(device))
    assert not report.skipped
    assert_same_training(fused, original, loss_of(tiny.text(device, 4)))
    assert fused_losses(launches) == 1 + (cls is WithTwoLosses)


def test_a_head_that_is_also_called_from_unread_code_is_left():
    class Checkpointed(Model):
        def forward(self, tokens, labels):
            again = checkpoint(self.lm_head, self.embed(labels), use_reentrant=False)
            return super().forward(tokens, labels)["loss"] - again.mean()

    assert "passes on `self.lm_head`" in ff.swap(Checkpointed(), **ONLY_LOSS).skipped[""]


def fewer_classes(model, logits, labels):
    return plain(model, logits[..., :5].contiguous(), labels % 5)


def negated(model, logits, labels):
    return plain(model, logits * -1, labels)


def capped_twice(model, logits, labels):
    return plain(model, logits.tanh().tanh() + model.offset, labels)


def learned_scale(model, logits, labels):
    return plain(model, logits / model.offset.exp(), labels)


def soft_labels(model, logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), F.one_hot(labels.flatten(), CLASSES) * 0.9)


def in_float64(model, logits, labels):
    return plain(model, logits.to(torch.float64), labels)


@pytest.mark.parametrize(
    "loss", [fewer_classes, negated, capped_twice, learned_scale, soft_labels, in_float64]
)
def test_operands_that_cannot_be_fused_compute_the_logits_and_warn(loss):
    original, fused, _ = loss_twins(Model(loss))
    with pytest.warns(ff.FallbackWarning, match="computes all the logits"):
        assert_same_training(fused, original, loss_of(tiny.text()))


def test_only_a_training_call_with_labels_returns_no_logits():
    original, fused, _ = loss_twins(Model())
    tokens, labels = tiny.text()
    expected = original(tokens)["logits"]
    assert fused(tokens, labels)["logits"] is None
    assert fused(tokens, labels=labels)["logits"] is None
    assert torch.equal(fused(tokens)["logits"], expected)
    assert torch.equal(fused.lm_head(fused.embed(tokens)), expected)
    assert torch.equal(fused.eval()(tokens, labels)["logits"], expected)
    ff.unswap(fused)
    assert (type(fused), type(fused.lm_head)) == (Model, nn.Linear)


def test_logits_of_which_no_loss_was_taken_are_returned():
    class Sometimes(Model):
        def forward(self, tokens, labels=None):
            logits = self.lm_head(self.embed(tokens))
            return plain(self, logits, labels) if len(tokens) > 2 else logits

    original, fused, report = loss_twins(Sometimes())
    batch = tiny.text()
    assert report.swapped
    assert torch.equal(fused(*batch), original(*batch))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.lm_head.register_forward_hook(lambda _, inputs, out: out * 2),
        lambda model: setattr(model, "loss", with_z_loss),
        lambda model: setattr(model, "lm_head", nn.Sequential(model.lm_head, nn.Tanh())),
    ],
    ids=["hook", "loss", "head"],
)
def test_a_later_change_runs_the_original_code_and_warns(change):
    original, fused, _ = loss_twins(Model())
    change(original), change(fused)
    with pytest.warns(ff.FallbackWarning, match="swapped output projection"):
        assert_same_training(fused, original, loss_of(tiny.text()), tolerance=0)


def test_a_new_head_or_cross_entropy_is_read_again(device, launches):
    original, fused, _ = loss_twins(Model().to(device))
    head = nn.Linear(8, CLASSES, bias=False, device=device)
    for model in (original, fused):
        model.lm_head, model.loss = copy.deepcopy(head), shifted_and_smoothed
    assert_same_training(fused, original, loss_of(tiny.text(device)))
    assert fused_losses(launches) == 1


def test_an_error_or_another_thread_never_gets_a_stand_in():
    _, fused, _ = loss_twins(Model())
    hidden, seen = torch.ones(8), []

    def fail_after_another_thread_has_called_the_head(*_):
        thread = threading.Thread(target=lambda: seen.append(fused.lm_head(hidden)))
        thread.start()
        thread.join()
        raise ZeroDivisionError

    fused.embed.register_forward_hook(fail_after_another_thread_has_called_the_head)
    with pytest.raises(ZeroDivisionError):
        fused(*tiny.text())
    assert [type(each) for each in (*seen, fused.lm_head(hidden))] == [torch.Tensor] * 2


def test_copies_and_pickles_stay_fused():
    original, fused, _ = loss_twins(Model())
    torch.save(fused, file := io.BytesIO())
    file.seek(0)
    for twin in (copy.deepcopy(fused), torch.load(file, weights_only=False)):
        assert twin(*tiny.text())["logits"] is None
        assert_same_training(twin, original, loss_of(tiny.text()))


@pytest.mark.parametrize("autocast", [False, True])
def test_the_loss_has_the_originals_dtype_in_16_bits(autocast, device, launches):
    original, fused, _ = loss_twins(Model().to(device, None if autocast else torch.bfloat16))
    batch = tiny.text(device)

    def lowered(model):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            return model(*batch)["loss"]

    assert_same_training(fused, original, lowered, tolerance=2 * torch.finfo(torch.bfloat16).eps)
    assert launches[0].args[0].dtype == torch.bfloat16


def test_it_compiles_to_one_graph(device, launches):
    original, fused, _ = loss_twins(Model(scaled_offset_and_capped).to(device))
    fused.compile(backend="aot_eager", fullgraph=True)
    assert_same_training(fused, original, loss_of(tiny.text(device)))
    assert fused_losses(launches) == 1
    assert fused(*tiny.text(device))["logits"] is None


def test_our_gpt(device, launches):
    original = tiny.gpt(n_layer=1).to(device)
    fused, batch = copy.deepcopy(original), tiny.text(device)
    assert not ff.swap(fused, loss=True).skipped
    assert_same_training(fused, original, lambda model: model(*batch)[1])
    assert tiny.ran(launches, "attention", "norm", "softmax_loss")
    assert fused(*batch)[0] is None
    torch.testing.assert_close(losses.FusedTextLoss(fused)(*batch), original(*batch)[1])


def test_the_default_report_says_what_it_would_save():
    model = tiny.gpt()
    model.lm_head = nn.Linear(16, 1024)
    assert "loss=True would save about 12.0 MiB for each 1,024 tokens" in str(ff.swap(model))
    assert model(*tiny.text())[0] is not None
    assert "loss=True" not in str(ff.swap(model, loss=True))
    assert "loss" not in str(ff.swap(Model(with_z_loss)))


def test_a_loss_around_a_language_model_is_reported():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Model()

        def forward(self, tokens, labels):
            return F.cross_entropy(self.inner(tokens)["logits"].mT, labels)

    original, fused, report = loss_twins(Outer())
    assert list(report.skipped) == [""]
    batch = tiny.text()
    assert_same_training(fused, original, lambda model: model(*batch), tolerance=0)


def test_a_model_without_a_loss_is_reported():
    assert "no loss to fuse" in ff.swap(tiny.encoder_decoder(), **ONLY_LOSS).skipped[""]
