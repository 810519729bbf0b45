"""`profile`: its figures, its verdict and its page."""

import base64
import dataclasses
import functools
import html
import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import fusedformer as ff
from fusedformer.benchmarks.core import timing
from fusedformer.benchmarks.core.device import Device
from fusedformer.benchmarks.core.speedup import NO_DIFFERENCE
from fusedformer.benchmarks.profile import api
from fusedformer.benchmarks.profile.result import ON_CPU, SIMULATED
from fusedformer.benchmarks.profile.step import Total
from fusedformer.transformer import GPT, GPTConfig
from tests.benchmarks.check.models import blocks


@pytest.fixture(autouse=True)
def _few_samples(monkeypatch):
    monkeypatch.setattr(api, "_EFFORT", timing.Effort(sample_seconds=0.0, least=4, most=4))


@pytest.fixture
def no_bars(monkeypatch):
    """Drawing takes a second."""
    monkeypatch.setattr("fusedformer.benchmarks.profile.breakdown.pictures", lambda *_: [])


def gpt_and_step(device="cpu"):
    model = GPT(GPTConfig(11, 8, 32, 2, 2)).to(device)
    tokens = torch.randint(11, (2, 8), device=device)
    return model, lambda: model(tokens, tokens)[1].backward()


def test_from_python():
    model, step = gpt_and_step()
    classes = [type(module) for module in model.modules()]
    Path("profile-after.trace.json").write_text("mine")
    result = ff.profile(model, step)

    assert [type(module) for module in model.modules()] == classes
    assert all(weight.grad is None for weight in model.parameters())
    assert result.swap.swapped and result.backward
    assert result.before.kernels["aten::bmm"].calls == 2 * 2 * 2 * 3
    assert all(seconds > 0 for seconds in result.before.modules["blocks.*.sa.heads.*.key"])
    assert "blocks.*.sa.heads.*.key" not in result.after.modules, "profiling stopped the fusion"
    assert (result.on_gpu, result.after.launches, result.after.idle_share) == (False, None, None)
    assert ON_CPU in " ".join(str(result).split())
    assert Path("profile-after.trace.json").read_text() == "mine"
    assert json.loads(Path("profile-2-after.trace.json").read_text())["traceEvents"]

    page = Path("profile-2.html").read_text()
    assert result.verdict[0] in html.unescape(page)
    by_module, by_operator = map(base64.b64decode, re.findall(r"base64,([^\"]+)", page))
    assert b"lm_head" in by_module and b"aten::mm" in by_operator
    assert b"heads" not in by_module, "their bars belong with the module that they were fused into"

    busy = {"attention_forward": Total(3.0, 1), "nvjet_tst_128x128": Total(1.0, 1)}
    side = dataclasses.replace(result.after, kernels=busy, idle_share=0.1)
    assert side.bound.startswith("attention: 75%")
    assert dataclasses.replace(side, idle_share=0.6, host_syncs=2).bound.startswith(
        "the host (its s"
    )


@pytest.mark.parametrize(
    ("after", "drift", "said"),
    [
        (0.5, 0.0, "faster: 2.00x the speed, ± 2%"),
        (1.25, 0.0, "SLOWER: 0.80x the speed, ± 2%"),
        (0.99, 0.0, NO_DIFFERENCE),
        (1.0, 0.5, NO_DIFFERENCE),  # One side after the other would take this drift for a loss.
    ],
)
def test_the_verdict(monkeypatch, no_bars, after, drift, said):
    norm, samples = nn.LayerNorm(8), []

    def clock(*_):
        samples.append(1.0 if type(norm) is nn.LayerNorm else after)
        return samples[-1] + drift * len(samples)

    monkeypatch.setattr(Device, "wall_seconds", clock)
    result = ff.profile(norm, lambda: norm(torch.ones(8)))
    assert said in result.verdict[0] and result.verdict[0] in str(result)
    assert result.speedup.significant == (said != NO_DIFFERENCE)


def test_inference_and_a_swap_that_stays(no_bars):
    model, x = blocks()
    ff.swap(model, norm=False)
    classes, seen = [type(module) for module in model.modules()], set()

    def step():
        seen.add(
            (type(model[0].attn), type(model[0].norm), model.training, torch.is_grad_enabled())
        )
        return model(x)

    result = ff.profile(model, step, inference=True)
    assert len(seen) == 2
    assert {it[1:] for it in seen} == {(nn.LayerNorm, False, False)}
    assert not result.backward and "forward only" in str(result)
    with pytest.raises(ZeroDivisionError):
        ff.profile(model, lambda: 1 / 0, inference=True)
    assert [type(module) for module in model.modules()] == classes and model.training


@pytest.mark.slow
def test_the_torch_compile_columns(no_bars, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    model, x = blocks()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    result = ff.profile(model, lambda: model(x), compile=True)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs == 2, "one for each side"
    for compiled in result.compiled:
        assert "CompiledFunctionBackward" in compiled.kernels and compiled.trace.exists()
    assert "CompiledFunctionBackward" not in result.after.kernels
    assert re.search(r"before +after +torch.compile +swap \+ torch.compile", str(result))
    assert result.verdict[2].startswith("swap added to torch.compile: ")


@pytest.mark.parametrize(
    "target", ["gpt", "encoder-decoder", "tests.benchmarks.check.models:blocks"]
)
def test_the_command(cli, no_bars, target):
    outcome = cli("profile", target, "--rows", 99, "--output", "new folder")
    assert outcome.exit_code == 0
    assert "profiles the PyTorch path" in outcome.output
    assert "Backward" in outcome.output
    assert outcome.output.splitlines()[-1].startswith("After swap, on the CPU: ")
    assert sorted(path.suffix for path in Path("new folder").iterdir()) == [
        ".html",
        ".json",
        ".json",
    ]


def test_bad_input_says_what_to_do(cli):
    with pytest.raises(TypeError, match="Call it as"):
        ff.profile(nn.LayerNorm(8), torch.ones(8))
    Path("file").touch()
    with pytest.raises(OSError, match="Cannot write"):
        ff.profile(nn.LayerNorm(8), lambda: pytest.fail("it ran"), folder="file")
    with pytest.raises(ValueError, match="a kernel's name"):
        cli("profile", "gpt", "--ncu", "a;b")
    with pytest.raises(ValueError, match="needs a GPU"):
        cli("profile", "gpt", "--under-ncu")


def test_ncu_gets_one_kernel_of_the_same_target(cli, monkeypatch, tmp_path):
    ncu = tmp_path / "ncu"
    ncu.write_text(
        '#!/bin/sh\nprintf "%s\\n" "$@" >> calls\n'
        'while [ "$1" ]; do [ "$1" = --export ] && : > "$2"; shift; done\nexit 0\n'
    )
    ncu.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    options = "--ncu", "norm_forward", "--output", "my reports", "--batch", 3, "--inference"
    outcome = cli("profile", "a b:$(c)", *options)
    assert Path("my reports/norm_forward.ncu-rep").exists()
    assert "norm_forward.ncu-rep" in outcome.output
    calls = Path("calls").read_text()
    assert "--kernel-name\nregex:norm_forward\n--launch-count\n1\n" in calls
    assert "profile\n--under-ncu\n--batch=3\n--inference\n--\na b:$(c)\n--import\n" in calls

    ncu.write_text("#!/bin/sh\nexit 9\n")
    with pytest.raises(ValueError, match=r"no report \(exit code 9\)"):
        cli("profile", "gpt", "--ncu", "norm_forward")


@pytest.mark.gpu
def test_on_a_gpu():
    result = ff.profile(*gpt_and_step("cuda"))
    assert 0 < result.after.launches < result.before.launches
    assert {route.outcome for route in result.routes.values()} == {"kernel"}
    assert "Peak memory" in result.verdict[-1]
    assert (result.verdict[0] == SIMULATED) == (result.speedup is None) == result.simulated
    assert ("simulated wall time" in result.page.read_text()) == result.simulated


@pytest.mark.gpu
def test_the_routes_and_their_reasons_are_shown():
    model, x = blocks(2, "cuda")
    model[1].double()

    def step():
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return model[1](model[0](x).double())

    with pytest.warns(ff.FallbackWarning):
        text = str(ff.profile(model, step))
    for row in (r"0.norm +1 +our kernel", r"0.attn +1 +PyTorch chosen", r"1.norm.*fell back.*64"):
        assert re.search(row, text), text


@pytest.mark.gpu
@pytest.mark.hardware
def test_the_profiler_sees_our_kernels():
    result = ff.profile(*gpt_and_step("cuda"))
    assert result.after.host_syncs == 0
    assert result.after.fused_kernels <= set(result.after.kernels)
    assert re.search(r"GPU idle +\d+% +\d+%", str(result))
