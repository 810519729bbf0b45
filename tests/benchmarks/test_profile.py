"""`profile`: on the CPU for real, and its GPU side on a trace written by hand."""

import dataclasses
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fusedformer as ff
from fusedformer.benchmarks.profile.step import Total, profile
from fusedformer.benchmarks.profile.trace import OUTSIDE, STEP, Trace, busy_seconds, short_name
from fusedformer.benchmarks.report.profile import ON_CPU
from fusedformer.transformer import GPT, GPTConfig

FACTORIES = """
import torch
from torch import nn

def _layer():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

def positional():
    return _layer(), torch.randn(2, 5, 16)

def keywords():
    return _layer(), {"src": torch.randn(2, 5, 16)}

def own_step():
    layer = _layer()
    return layer, lambda: layer(torch.randn(2, 5, 16)).square().mean().backward()

def alone():
    return _layer()
"""


@pytest.fixture
def factories(monkeypatch):
    Path("my_models.py").write_text(FACTORIES)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_models", None)


def gpt_and_step(device="cpu"):
    model = GPT(GPTConfig(11, 8, 32, 2, 2)).to(device)
    tokens = torch.randint(11, (2, 8), device=device)
    return model, lambda: model(tokens, tokens)[1].backward()


def test_from_python():
    model, step = gpt_and_step()
    classes = [type(module) for module in model.modules()]
    Path("profile-after.trace.json").write_text("mine")
    result = profile(model, step)

    assert [type(module) for module in model.modules()] == classes
    assert result.swap.swapped
    assert result.before.kernels["aten::bmm"].calls == 2 * 2 * 2 * 3
    assert all(seconds > 0 for seconds in result.before.modules["blocks.*.sa.heads.*.key"])
    assert "blocks.*.sa.heads.*.key" not in result.after.modules, "profiling stopped the fusion"
    assert (result.on_gpu, result.after.launches, result.after.idle_share) == (False, None, None)
    assert ON_CPU in str(result)
    assert Path("profile-after.trace.json").read_text() == "mine"
    assert json.loads(Path("profile-2-after.trace.json").read_text())["traceEvents"]

    busy = {"attention_forward": Total(3.0, 1), "nvjet_tst_128x128": Total(1.0, 1)}
    side = dataclasses.replace(result.after, kernels=busy, idle_share=0.1)
    assert side.bound.startswith("attention: 75%")
    assert dataclasses.replace(side, idle_share=0.6, host_syncs=2).bound.startswith(
        "the host (its s"
    )


def test_the_model_is_unswapped_if_a_step_fails_and_a_swapped_one_is_refused():
    norm = nn.LayerNorm(8)
    with pytest.raises(ZeroDivisionError):
        profile(norm, lambda: 1 / (type(norm) is nn.LayerNorm))
    assert type(norm) is nn.LayerNorm
    ff.swap(norm)
    with pytest.raises(ValueError, match="unswap"):
        profile(norm, lambda: None)
    with pytest.raises(TypeError, match="Call it as"):
        profile(norm, torch.ones(8))


@pytest.mark.parametrize(
    "target",
    ["gpt", "encoder-decoder", "my_models:positional", "my_models:keywords", "my_models:own_step"],
)
def test_the_command(cli, factories, target):
    outcome = cli("profile", target, "--rows", 99)
    assert outcome.exit_code == 0
    assert "profiles the PyTorch path" in outcome.output
    assert "Backward" in outcome.output
    assert len(list(Path().glob("*.trace.json"))) == 2


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("absent:make", "Cannot import absent"),
        ("my_models:absent", "has no function 'absent'"),
        ("my_models:alone", r"Return \(model, inputs\)"),
        ("gpt --ncu a;b", "a kernel's name"),
        ("gpt --under-ncu", "needs a GPU"),
    ],
)
def test_bad_input_says_what_to_do(cli, factories, arguments, said):
    with pytest.raises(ValueError, match=said):
        cli("profile", *arguments.split())


def test_ncu_gets_one_kernel_of_the_same_target(cli, monkeypatch, tmp_path):
    ncu = tmp_path / "ncu"
    ncu.write_text(
        '#!/bin/sh\nprintf "%s\\n" "$@" >> calls\n'
        'while [ "$1" ]; do [ "$1" = --export ] && : > "$2"; shift; done\nexit 0\n'
    )
    ncu.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    outcome = cli("profile", "a b:$(c)", "--ncu", "norm_forward", "--output", "my reports")
    assert Path("my reports/norm_forward.ncu-rep").exists()
    assert "norm_forward.ncu-rep" in outcome.output
    calls = Path("calls").read_text()
    assert "--kernel-name\nregex:norm_forward\n--launch-count\n1\n" in calls
    assert "profile\n--under-ncu\n--\na b:$(c)\n--import\n" in calls

    ncu.write_text("#!/bin/sh\nexit 9\n")
    with pytest.raises(ValueError, match=r"no report \(exit code 9\)"):
        cli("profile", "gpt", "--ncu", "norm_forward")


def test_a_gpu_trace():
    def event(category, name, start, length, thread=1, **args):
        args = {key.replace("_", " "): value for key, value in args.items()}
        return dict(ph="X", cat=category, name=name, ts=start, dur=length, tid=thread, args=args)  # noqa: C408

    backward = "autograd::engine::evaluate_function: NormBackward"
    events = [
        event("user_annotation", STEP, 0, 100),
        event("user_annotation", "module::net", 1, 40),
        event("cpu_op", "aten::to", 2, 1, Sequence_number=7),
        event("user_annotation", "module::net.norm", 5, 20),
        event("cpu_op", "Norm", 6, 10, Sequence_number=7),
        event("cuda_driver", "cuLaunchKernelEx", 7, 2, correlation=1),
        event("cuda_runtime", "cudaMemcpyAsync", 50, 2, correlation=2),
        event("cuda_runtime", "cudaStreamSynchronize", 53, 5),
        event("cpu_op", backward, 60, 20, thread=2, Sequence_number=7),
        event("cpu_op", "NormBackward", 61, 15, thread=2, Sequence_number=7),
        event("cuda_driver", "cuLaunchKernelEx", 62, 2, thread=2, correlation=3),
        event("cuda_runtime", "cudaDeviceSynchronize", 101, 50),
        event("kernel", "norm_forward", 20, 40, thread=7, correlation=1),
        event("gpu_memcpy", "Memcpy DtoH (Device -> Pinned)", 55, 10, thread=8, correlation=2),
        event("kernel", "norm_backward", 90, 30, thread=7, correlation=3),
        event("gpu_user_annotation", STEP, 20, 100, thread=7),
        {"ph": "s", "cat": "ac2g", "name": "ac2g", "ts": 7},
    ]
    Path("trace.json").write_text(json.dumps({"traceEvents": events}))
    trace = Trace(Path("trace.json"))
    assert [(kernel.name, kernel.module, kernel.backward) for kernel in trace.kernels()] == [
        ("norm_forward", "net.norm", False),
        ("Memcpy DtoH (Device -> Pinned)", OUTSIDE, False),
        ("norm_backward", "net.norm", True),
    ]
    assert trace.host_syncs() == 1
    assert busy_seconds(trace.kernels()) == pytest.approx(75e-6)


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (
            "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>, "
            "std::array<char*, 3ul> >(int, at::native::CUDAFunctor_add<float>)",
            "vectorized_elementwise_kernel<CUDAFunctor_add>",
        ),
        (
            "void at::native::(anonymous namespace)::vectorized_layer_norm_kernel<float>(int)",
            "vectorized_layer_norm_kernel",
        ),
        (
            "fmha_cutlassF_bf16_aligned(Attention<cutlass::bfloat16_t>::Params)",
            "fmha_cutlassF_bf16_aligned",
        ),
    ],
)
def test_kernel_names_are_shortened(name, short):
    assert short_name(name) == short


@pytest.mark.gpu
def test_on_the_card():
    result = profile(*gpt_and_step("cuda"))
    assert 0 < result.after.launches < result.before.launches
    assert result.after.host_syncs == 0
    assert result.after.fused_kernels <= set(result.after.kernels)
    assert re.search(r"GPU idle +\d+% +\d+%", str(result))
