"""`check`: what it accepts, what it catches and whom it blames, and what it leaves behind."""

import copy
import cProfile
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from fusedformer.benchmarks.model.routes import is_attention, tensors_of
from fusedformer.kernels.offline import interpreter
from fusedformer.transformer import GPT, GPTConfig
from tests.benchmarks.check.models import (
    Attention,
    blocks,
    break_when_swapped,
    wrong_gradient,
    wrong_output,
)

ANY_DEVICE = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BROKEN = "tests.benchmarks.check.models:broken"


def outcomes(result):
    return {name: route.outcome for name, route in result.routes.items()}


def assert_tight(result, bound=1e-4):
    """It passed, against float64, and not because anything would."""
    assert result.ok, result
    assert not any("float64" in note for note in result.notes), result.notes
    assert max(verdict.allowed for verdict in result.outputs + result.gradients) < bound


@pytest.mark.parametrize("where", ANY_DEVICE)
def test_a_right_model_passes_with_dropout_off_wherever_its_rate_is(where):
    model, x = blocks(device=where, rate=0.5)
    x.requires_grad_()
    result = ff.check(model, lambda: {"hidden": model(x)})
    assert_tight(result)
    assert [verdict.name for verdict in result.outputs] == ["output.hidden"]
    assert len(result.gradients) == 7, "six weights and the input"
    assert outcomes(result) == dict.fromkeys(["0", "0.norm", "0.attn"], "kernel")
    assert "attention" in result.routes["0.attn"].detail
    assert result.first_difference is None
    assert x.grad is None
    assert "OK: the outputs and gradients are the same" in str(result)
    assert ("interpreter" in str(result)) == (where == "cpu")


@pytest.mark.parametrize("where", ANY_DEVICE)
@pytest.mark.parametrize(
    ("culprit", "fault"), [("1.attn", wrong_output), ("1.norm", wrong_gradient)]
)
def test_one_percent_is_caught_and_traced_to_its_module(where, culprit, fault):
    model, x = blocks(2, where)
    break_when_swapped(model.get_submodule(culprit), fault)
    result = ff.check(model, lambda: model(x))
    assert (result.ok, bool(result), result.first_difference) == (False, False, culprit)
    assert result.outputs[0].passed == (fault is wrong_gradient)
    assert f"The first module that differs is {culprit}." in str(result)


def test_a_wrong_kernel_is_traced_to_a_module_that_its_layer_calls_directly(monkeypatch):
    run = interpreter.run_interpreted
    model, x = blocks()

    def with_wrong_inputs(launch):
        if is_attention(launch):
            tensors_of(launch)[0].data *= 1.1
        run(launch)

    monkeypatch.setattr(interpreter, "run_interpreted", with_wrong_inputs)
    assert ff.check(model, lambda: model(x), inference=True).first_difference == "0.attn"


def test_a_wrong_kernel_is_caught_inside_a_fused_block(monkeypatch):
    run = interpreter.run_interpreted
    layer = nn.TransformerEncoderLayer(16, 1, 16, batch_first=True)
    model, x = nn.Sequential(layer), torch.randn(1, 3, 16)

    def with_a_wrong_weight(launch):
        layer.norm2.weight.data *= 1.01
        run(launch)
        layer.norm2.weight.data /= 1.01

    monkeypatch.setattr(interpreter, "run_interpreted", with_a_wrong_weight)
    result = ff.check(model, lambda: model(x), inference=True)
    assert (result.ok, result.gradients) == (False, [])
    assert result.first_difference in ("0", "0.norm2")
    assert set(outcomes(result).values()) == {"kernel"}


def test_watching_does_not_stop_a_fusion(launches):
    layer = nn.TransformerEncoderLayer(16, 1, 16, dropout=0.0, batch_first=True)
    x = torch.randn(1, 3, 16)
    ff.swap(layer)
    with ff.interpret():
        layer(x)
    unwatched = {launch.name for launch in launches}
    result = ff.check(layer, lambda: layer(x))
    assert_tight(result)
    assert set().union(*(route.kernels for route in result.routes.values())) == unwatched


def test_a_step_that_trains_leaves_nothing_behind():
    model, x = blocks()
    model.append(nn.BatchNorm1d(5)).eval()
    optimizer = torch.optim.Adam(model.parameters())
    gradient = model[0].norm.weight.grad = torch.ones(16)

    def step():
        model.train()
        model.calls = getattr(model, "calls", 0) + 1
        noise = torch.randn_like(x) * random.random() * np.random.rand()
        loss = model(x + noise).sin().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        model.zero_grad()
        model[0].norm.bias.data += 1
        return loss

    def generators():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3]

    weights, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    before = generators()
    result = ff.check(model, step)
    assert_tight(result)
    assert len(result.gradients) == 8
    np.testing.assert_equal(generators(), before)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert model[0].norm.weight.grad is gradient and gradient.eq(1).all()
    assert model[0].norm.bias.grad is None
    assert not optimizer.state and not hasattr(model, "calls")
    assert not any(module.training for module in model.modules())
    assert type(model[0].norm) is nn.LayerNorm


def test_hooks_that_a_first_call_installs_do_not_pile_up():
    model, x = blocks()

    def step():  # As Transformers collects hidden states.
        if not hasattr(model, "hooked"):
            model.hooked = model[0].register_forward_hook(lambda *call: states.append(call[2]))
        states.clear()
        model(x)
        return list(states)

    states = []
    assert_tight(ff.check(model, step, inference=True))
    assert not hasattr(model, "hooked") and not model[0]._forward_hooks


def test_a_gradient_scaler_stays_as_it_was():
    model, x = blocks()
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")

    def step():
        loss = model(x).sin().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    state = scaler.state_dict()
    assert_tight(ff.check(model, step))
    assert scaler.state_dict() == state
    step()
    assert scaler.state_dict() != state


@pytest.mark.parametrize("where", ANY_DEVICE)
def test_a_fused_loss_is_checked_without_its_logits(where):
    model = GPT(GPTConfig(11, 4, 16, 1, 1)).to(where)
    tokens = torch.randint(11, (1, 4)).to(where)
    options = {"loss": True, "norm": False}
    result = ff.check(model, lambda: model(tokens, tokens), **options)
    assert_tight(result)
    assert [verdict.name for verdict in result.outputs] == ["output[1]"]
    assert "no longer returns output[0]" in result.notes[0]
    assert "loss" in result.routes[""].detail
    assert not ff.check(model, lambda: model(tokens, tokens)[0], **options).ok

    without_labels = ff.check(model, lambda: model(tokens), inference=True, **options)
    assert without_labels.ok and without_labels.routes[""].outcome == "unreached"


def test_modules_that_work_through_others_are_credited_with_their_kernels():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 16, "head_dim": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**sizes))
    tokens = torch.randint(8, (1, 3))
    result = ff.check(model, lambda: model(tokens, output_hidden_states=True), inference=True)
    assert_tight(result)
    assert set(outcomes(result).values()) == {"kernel"}
    assert result.routes["model.layers.0.mlp.act_fn"].detail == "fused into model.layers.*.mlp"
    assert result.routes[""].detail == "in its submodules"


def test_a_fused_module_is_told_from_one_that_is_not_used():
    model, tokens = GPT(GPTConfig(11, 4, 16, 1, 1)), torch.randint(11, (1, 4))
    model.blocks[0].spare = Attention()
    result = ff.check(model, lambda: model(tokens), inference=True)
    assert result.routes["blocks.0.sa"].outcome == "kernel"
    assert result.routes.pop("blocks.0.spare").detail == "the step never called it"
    assert set(outcomes(result).values()) == {"kernel"}


def test_a_large_result_is_sampled_in_all_its_channels():
    model, x = blocks()
    break_when_swapped(model[0].attn, lambda out: out + 0.01 * (torch.arange(16) == 1))
    result = ff.check(model, lambda: model(x).repeat(2**15 - 1, 1, 1), inference=True)
    assert result.first_difference == "0.attn"


def test_no_operator_costs_the_oracle_for_its_dtypes():
    @torch.library.custom_op("test_check::narrow", mutates_args=())
    def narrow(x: torch.Tensor) -> torch.Tensor:
        if x.dtype == torch.float64:
            raise NotImplementedError
        return 2 * x

    model, x = blocks()
    model.insert(0, nn.Conv1d(5, 5, 1))  # It compares its operands' dtypes before any operator.
    assert_tight(ff.check(model, lambda: narrow(model(x)), inference=True))


def test_it_runs_under_a_profiler():
    model, x = blocks()
    break_when_swapped(model[0].attn, wrong_output)
    with cProfile.Profile():
        assert ff.check(model, lambda: model(x), inference=True).first_difference == "0.attn"


def test_a_swap_is_checked_as_it_stands_and_stays():
    model, x = blocks()
    ff.swap(model, norm=False)
    classes = [type(module) for module in model.modules()]
    assert outcomes(ff.check(model, lambda: model(x), inference=True)).keys() == {"0", "0.attn"}
    without_attention = ff.check(model, lambda: model(x), inference=True, attention=False)
    assert "0.norm" in without_attention.routes and "0.attn" not in without_attention.routes
    assert without_attention.ok
    with pytest.raises(ZeroDivisionError):
        ff.check(model, lambda: 1 / 0)
    assert [type(module) for module in model.modules()] == classes
    assert model.training


def test_attention_that_is_not_reached_fails():
    model, x = blocks(2)
    result = ff.check(model, lambda: model[0](x[:, :1]))
    assert (result.ok, result.mismatches) == (False, [])
    assert result.routes["0.attn"].outcome == result.routes["1.attn"].outcome == "unreached"
    assert result.routes["0.attn"].called and not result.routes["1.attn"].called
    assert "no attention reached the drop-in. The step took another path" in str(result)

    linear = nn.Linear(16, 16)
    assert "swap found none" in str(ff.check(linear, lambda: linear(x)))


def test_a_fallback_is_shown_with_its_reason():
    model, x = Attention(width=272), torch.randn(1, 2, 272)
    with pytest.warns(ff.FallbackWarning):
        result = ff.check(model, lambda: model(x))
    assert outcomes(result) == {"": "fallback"}
    assert "head dims" in result.routes[""].detail
    assert "1 fell back" in str(result)


@pytest.mark.gpu
def test_a_call_handed_to_pytorch_is_shown_and_can_be_forced():
    model, x = blocks(device="cuda")

    def step():
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return model(x)

    result = ff.check(model, step)
    assert result.ok
    assert outcomes(result).items() >= {("0.norm", "kernel"), ("0.attn", "pytorch")}
    assert outcomes(ff.check(model, step, backend="triton"))["0.attn"] == "kernel"


@pytest.mark.parametrize("where", ANY_DEVICE)
def test_autocast_and_checkpointing_get_a_float64_oracle(where):
    model, x = blocks(device=where)

    def step():
        with torch.autocast(where, torch.bfloat16):
            return checkpoint(lambda x: model(x).float().tanh(), x, use_reentrant=False)

    assert_tight(ff.check(model, step), bound=0.5)
    break_when_swapped(model[0].attn, lambda out: out * 1.2)
    assert not ff.check(model, step, inference=True).ok


def test_a_relu_that_rounding_tips_over_is_no_mismatch():
    model, x = blocks()
    with torch.no_grad():
        kinks = model(x)

    def step():
        return (model(x) - kinks).relu()

    result = ff.check(model, step)
    assert result.ok, result
    assert result.outputs[0].allowed < 1e-5 < max(verdict.error for verdict in result.gradients)


def test_masked_logits_and_nan_hide_no_fault():
    model, x = blocks()
    break_when_swapped(model[0].attn, wrong_output)

    def step():
        out = model(x)
        out[..., 0], out[..., 1] = torch.finfo(out.dtype).min, torch.nan
        return out

    result = ff.check(model, step, inference=True)
    assert not result.ok and result.outputs[0].allowed < 1e-5
    assert "NaN before swap too" in str(result)


def test_without_float64_the_original_is_the_oracle():
    model, x = blocks()

    def step():
        out = model(x)
        assert out.dtype != torch.float64, "no such kernel"
        return out, out.argmax(-1)

    result = ff.check(model, step, inference=True)
    assert result.ok and len(result.outputs) == 2
    assert "float64 failed with AssertionError: no such kernel" in result.notes[0]
    break_when_swapped(model[0].attn, wrong_output)
    assert ff.check(model, step, inference=True).first_difference == "0.attn"


def test_a_batch_too_large_for_the_interpreter_is_refused_at_its_first_layer(monkeypatch):
    monkeypatch.setattr(interpreter, "run_interpreted", lambda _: pytest.fail("a kernel ran"))
    model, _ = blocks(2)
    model[1].register_forward_pre_hook(lambda *_: pytest.fail("the second layer ran"))
    x = torch.randn(2, 8192, 16)
    with pytest.raises(ValueError, match=r"over 120 s. Check one or two sequences"):
        ff.check(model, lambda: model(x))
    assert type(model[0].norm) is nn.LayerNorm


def test_bad_input_says_what_to_do():
    model, x = blocks()
    fresh = torch.Generator()
    with pytest.raises(ValueError, match="Fetch the batch outside the step"):
        ff.check(model, lambda: model(torch.randn(1, 5, 16, generator=fresh)))
    with pytest.raises(ValueError, match="a step that returns tensors"):
        ff.check(model, lambda: model(x).sum().item())
    with pytest.raises(TypeError, match="Call it as"):
        ff.check(model, x)
    with pytest.raises(TypeError, match="atention"):
        ff.check(model, lambda: model(x), atention=False)
    with pytest.raises(ValueError, match="on meta"):
        ff.check(model.to("meta"), lambda: model(x))


def test_the_command(cli):
    right = cli("check", "gpt", "--batch", 1, "--length", 4, "--inference")
    assert right.exit_code == 0
    assert "OK: the outputs are the same" in right.output
    assert cli("check", BROKEN, "--inference", "--without", "attention").exit_code == 0
    wrong = cli("check", BROKEN, "--inference")
    assert wrong.exit_code == 1
    assert "The first module that differs is 1.attn." in wrong.output
    with pytest.raises(ValueError, match=r"over 0.01 s"):
        cli("check", BROKEN, "--max-seconds", 0.01)


@pytest.mark.gpu
def test_the_command_on_a_gpu(cli):
    outcome = cli("check", "gpt", "--batch", 1, "--length", 8)
    assert outcome.exit_code == 0, outcome.output
    assert "attention_forward" in outcome.output and "interpreter" not in outcome.output
