"""Reading a GPU's trace, on one that is written out here."""

import json
from pathlib import Path

import pytest

from fusedformer.benchmarks.profile.trace import OUTSIDE, STEP, Trace, busy_seconds, short_name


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
