"""Bad arguments get an error that says what to do."""

import pytest
import torch

import fusedformer as ff
from tests.kernels.attention.harness import tables

X = torch.zeros(2, 4, 5, 8)

BAD = [
    ({"q": X[0]}, r"q must be \[batch, heads, length, head_dim\]"),
    ({"q": X.long()}, "floating-point"),
    ({"k": X.half()}, "one dtype"),
    ({"k": X.to("meta")}, "must be on cpu"),
    ({"k": X[:, :, :4]}, "k and v must agree"),
    ({"q": X[..., :4]}, "q and k must agree"),
    ({"q": X[:, :3]}, "multiple of"),
    (dict.fromkeys("qkv", torch.zeros(1, 1, 2, 257)), "head dims must be 1 to 256"),
    (dict.fromkeys("qkv", X[:1, :1, :1].expand(1, 1, 2**28, 8)), "lengths must be below"),
    ({"q": X[:, :, :2], "causal": True}, "q_offset=0.*q_offset=3"),
    ({"q": X[:, :, :2], "window": (1, 1)}, "q_offset=0.*q_offset=3"),
    ({"mask": torch.ones(5, 5)}, "bias="),
    ({"mask": torch.ones(2, 5, dtype=torch.bool)}, r"mask\[:, None, None\]"),
    ({"bias": torch.ones(5, 5, dtype=torch.bool)}, "floating-point"),
    ({"dropout_p": 1.5}, "between 0 and 1"),
    ({"dropout_p": float("nan")}, "between 0 and 1"),
    ({"scale": float("inf")}, "finite"),
    ({"softcap": 0.0}, "None for no cap"),
    ({"window": 4}, r"\(left, right\)"),
    ({"window": (-1, -1)}, "None for unbounded"),
    ({"q_offset": 1.5}, "must be an int"),
    ({"q_offset": torch.zeros(3, dtype=torch.long)}, "one entry per sample"),
    ({"kv_lengths": [5, 5]}, "must be a tensor"),
    ({"kv_lengths": torch.tensor([5, 6])}, "between 0 and 5"),
    ({"alibi_slopes": torch.ones(3)}, r"shape \[4\]"),
    ({"alibi_slopes": torch.ones(4, requires_grad=True)}, "Detach"),
    ({"sinks": torch.ones(2, 4)}, r"shape \[4\]"),
    ({"rope": tables("cpu", 4, 8)}, "cover 5 positions"),
    ({"rope": tables("cpu", 6, 8), "q_offset": 2}, "cover 7 positions"),
    ({"rope": tables("cpu", 6, 8), "q_offset": -1}, "must not be negative"),
    ({"rope": tuple(tables("cpu", 6, 8))[:2]}, "RopeTables"),
    ({"blind_rows": "nan"}, "'zeros', or 'mean'"),
    ({"blind_rows": "mean", "causal": True}, "into `mask`"),
    ({"is_causal": True}, r"^attention\(\) got an unexpected keyword argument 'is_causal'"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ff.attention(**dict.fromkeys("qkv", X) | arguments)


def test_the_kernels_refuse_float64_and_the_cpu_takes_it(device):
    with pytest.raises(ValueError, match="float32, float16 or bfloat16"):
        ff.attention(*[X.to(device).double()] * 3)
    with ff.interpret(False):
        assert ff.attention(*[X.double()] * 3).dtype == torch.float64
