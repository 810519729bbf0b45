"""Full-size steps on meta tensors, which raise on any wait for the device, and count launches."""

import collections

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusedformer.kernels.offline.compiler import compile_for, dry_run
from fusedformer.kernels.runtime.launch import observe_launches
from fusedformer.transformer import GPT, GPTConfig, Sampling, TextGenerator, Translator, make_model
from fusedformer.transformer.swap.api import swap
from fusedformer.transformer.training import losses
from fusedformer.transformer.training.packing import pack
from fusedformer.transformer.training.steps import EvaluationStep, TrainingStep
from tests.transformer.reference import tiny


class Counter(TorchDispatchMode):
    """Counts the ATen calls that do work, and notes the largest result."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = collections.Counter(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        idle = op.is_view or any(word in op._opname for word in ("empty", "view", "promote"))
        if op.namespace == "aten" and not idle:
            self.names[op._opname] += 1
        return result


def count(function):
    with dry_run() as recorded, Counter() as counter:

        def note(launch):
            counter.names[launch.name] += 1
            recorded.clear()  # Autograd copies a gradient that something else still holds.

        with observe_launches(note):
            function()
    return counter


def training(loss, *batch):
    step = TrainingStep(loss, torch.optim.SGD(loss.parameters(), lr=0.1, foreach=True))
    return count(lambda: step(*batch))


def per_token(generate):
    one, two = (count(lambda n=n: generate(n)).names for n in (1, 2))
    return (two - one).total()


def meta(build, *args, **kwargs):
    with torch.device("meta"):
        return build(*args, **kwargs)


def test_the_tiny_gpt():
    model, tokens = meta(GPT, GPTConfig(65)), meta(torch.zeros, 16, 32, dtype=torch.long)
    naive = training(losses.NaiveTextLoss(model), tokens, tokens).names.total()
    fused = training(losses.FusedTextLoss(model), tokens, tokens).names
    assert (fused["attention_forward"], fused["cat"]) == (4, 0)
    assert fused.total() <= 120 < naive / 4
    evaluate = EvaluationStep(losses.FusedTextLoss(model))
    assert count(lambda: evaluate(tokens, tokens)).names.total() <= 36
    swap(model)
    assert training(losses.NaiveTextLoss(model), tokens, tokens).names.total() <= 130


def test_transformer_base_never_holds_all_logits_or_any_padding():
    model = meta(make_model, 37_000, 37_000)
    source, target = (tiny.sentences(torch.randint(2, 65, (390,)).tolist()) for _ in range(2))
    batch = pack(source, target)
    packed = training(losses.PackedTranslationLoss(model), *batch)
    assert (packed.names["attention_forward"], packed.names["cat"]) == (18, 1)
    assert packed.names.total() <= 600
    assert len(batch.labels) < 0.6 * target.numel()
    assert packed.largest <= len(batch.labels) * 37_000 / 4
    assert training(losses.FusedTranslationLoss(model), source, target).names.total() <= 650


def test_launches_for_each_generated_token():
    prompt = torch.zeros(2, 40, dtype=torch.long)
    generate = TextGenerator(meta(GPT, GPTConfig(65)))
    assert 30 < per_token(lambda n: generate(prompt[:, :1], n)) <= 44
    assert 30 < per_token(lambda n: generate(prompt, n)) <= 40
    translate = Translator(meta(make_model, 37_000, 37_000))
    assert 60 < per_token(lambda n: translate(prompt + 3, n, bos=1)) <= 80


def test_rope_and_top_k_do_not_wait_either():
    generate = TextGenerator(meta(GPT, GPTConfig(65, positions="rope")), Sampling(0.8, top_k=5))
    names = count(lambda: generate(torch.zeros(2, 30, dtype=torch.long), 5)).names
    assert names["attention_forward"] == 20
    model = meta(make_model, 11, 11, 1, positions="rope")
    assert training(losses.PackedTranslationLoss(model), *pack(*tiny.pairs())).names["norm_forward"]


@pytest.mark.slow
def test_what_the_steps_launch_compiles_for_an_h100():
    gpt, tokens = meta(GPT, GPTConfig(65)), meta(torch.zeros, 16, 32, dtype=torch.long)
    base = meta(make_model, 37_000, 37_000, N=1).bfloat16()
    source = tiny.sentences(torch.randint(2, 65, (390,)).tolist())
    *tensors, longest = pack(source, source)
    with compile_for(90) as binaries:
        losses.FusedTextLoss(gpt)(tokens, tokens).backward()
        TextGenerator(gpt)(tokens[:1, :31], 3)
        losses.PackedTranslationLoss(base)(*(x.to("meta") for x in tensors), longest).backward()
        Translator(base)(source[:32], 2, bos=1)
    assert len(binaries) > 10
    assert not [binary for binary in binaries if binary.spilled_bytes or not binary.fits]
