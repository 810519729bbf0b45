"""Training and evaluation steps: graphs against eager calls, and waits for the device."""

import copy
import gc

import pytest
import torch
from torch import nn

from fusedformer.transformer import TextGenerator
from fusedformer.transformer.training import losses
from fusedformer.transformer.training.packing import pack
from fusedformer.transformer.training.steps import (
    EvaluationStep,
    TrainingStep,
    text_optimizer,
    translation_optimizer,
)
from tests.transformer.reference import tiny


def text_run():
    batches = [tiny.text(length=length) for length in (9, 9, 5, 9, 5, 5, 9)]
    return losses.FusedTextLoss(tiny.gpt(dropout=0.1)), text_optimizer, batches, 2


def packed_run():
    batches = [pack(tiny.sentences([3, n]), tiny.sentences([n, 5])) for n in (4, 9, 2, 7, 13)]
    model = tiny.encoder_decoder(positions="rope", tie_embeddings=True)
    return losses.PackedTranslationLoss(model), translation_optimizer, batches, 1


def padded_run():
    batches = [tiny.pairs() for _ in range(4)]
    return losses.FusedTranslationLoss(tiny.encoder_decoder()), translation_optimizer, batches, 1


def with_dropout(loss):
    for module in loss.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.1
    return loss


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("run", [text_run, packed_run, padded_run])
def test_graphs_change_nothing(run, autocast):
    """No step is spent on warming up, and each replay has its own batch, rate and dropout."""
    loss, optimizer, batches, shapes = run()
    found = []
    for graphed in (False, True):
        twin = with_dropout(copy.deepcopy(loss)).cuda()
        train = TrainingStep(twin, optimizer(twin), graphed=graphed, autocast=autocast)
        evaluate = EvaluationStep(twin, graphed=graphed, autocast=autocast)
        values = []
        for index, batch in enumerate(batches):
            torch.manual_seed(index)
            train.set_learning_rate(1e-3 * (index + 1))
            values += [train(*batch), evaluate(*batch)]
        found.append(torch.stack(values))
        assert train.graphs.captures == evaluate.graphs.captures == shapes * graphed
    # A real GPU sums the embedding's gradient in no fixed order, and Adam amplifies that.
    simulated = "simulated" in torch.cuda.get_device_name().lower()
    torch.testing.assert_close(*found, rtol=0 if simulated else 2e-3, atol=0)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error")
def test_a_loss_that_is_still_referenced_does_not_stop_training():
    loss = losses.FusedTextLoss(tiny.gpt(n_layer=1)).cuda()
    batch, twin = tiny.text("cuda"), copy.deepcopy(loss)
    graphed = TrainingStep(loss, text_optimizer(loss))
    eager = TrainingStep(twin, text_optimizer(twin), graphed=False)
    referenced = []
    for _ in range(3):
        referenced.append(loss(*batch))
        torch.testing.assert_close(graphed(*batch), eager(*batch), rtol=2e-3, atol=0)
    assert graphed.graphs.captures == 1
    referenced[-1] = loss(*batch)
    referenced[-1].backward()
    assert all(parameter.grad is not None for parameter in loss.parameters())


@pytest.mark.gpu
def test_training_outlives_many_generators():
    model, batch = tiny.gpt(n_layer=1, block_size=2).cuda(), tiny.text(length=2)
    train = TrainingStep(losses.FusedTextLoss(model), text_optimizer(model))
    first, _ = train(*batch), train(*batch)
    for _ in range(17):
        TextGenerator(model)(batch[0][:1, :1], 4)
    gc.collect()
    torch.cuda.empty_cache()
    assert train(*batch) < first


@pytest.mark.gpu
def test_each_replay_draws_fresh_dropout():
    loss = with_dropout(losses.FusedTextLoss(tiny.gpt())).cuda()
    train, evaluate = TrainingStep(loss, text_optimizer(loss, 0.0)), EvaluationStep(loss)
    batch = tiny.text()
    assert len({train(*batch).item() for _ in range(5)}) == 5
    assert len({evaluate(*batch).item() for _ in range(5)}) == 1
    assert all(module.training for module in loss.modules())


@pytest.mark.gpu
def test_a_frozen_learning_rate_is_refused():
    loss = losses.FusedTextLoss(tiny.gpt()).cuda()
    train = TrainingStep(loss, torch.optim.SGD(loss.parameters(), lr=0.1))
    for _ in range(2):
        train(*tiny.text())
    with pytest.raises(ValueError, match="frozen"):
        train.set_learning_rate(0.01)


@pytest.mark.parametrize("run", [text_run, packed_run])
def test_the_fused_optimiser_is_the_default_one(run):
    loss, optimizer, batches, _ = run()
    found = []
    for fused in (False, True):
        twin = copy.deepcopy(loss)
        train = TrainingStep(twin, optimizer(twin, 1e-2, fused=fused))
        found.append(torch.stack([train(*batch) for batch in batches]))
    torch.testing.assert_close(*found, rtol=1e-4, atol=0)


def test_float16_is_refused():
    loss = losses.FusedTextLoss(tiny.gpt())
    with pytest.raises(ValueError, match="scale the loss"):
        TrainingStep(loss, text_optimizer(loss), autocast=torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("graphed", [False, True])
@pytest.mark.parametrize("run", [text_run, packed_run, padded_run])
def test_no_step_waits_for_the_gpu(run, graphed):
    loss, optimizer, batches, _ = run()
    train = TrainingStep(with_dropout(loss).cuda(), optimizer(loss), graphed=graphed)
    for batch in batches:
        train(*batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        values = [train(*batch) for batch in batches]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(values).isfinite().all()
