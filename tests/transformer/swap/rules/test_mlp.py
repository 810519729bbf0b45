"""Today's feed-forward networks all reach the gated kernel."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusedformer.transformer.modules import recompute
from tests.transformer.swap.helpers import assert_same_step, randomise, twins


class Meta(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(16, 24), nn.Linear(24, 16), nn.Linear(16, 24)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Widened(Meta):
    def forward(self, x):
        gate = self.w1(x)
        return self.w2((F.silu(gate.float()) * self.w3(x).float()).to(gate.dtype))


def from_transformers(family, name, **options):
    pytest.importorskip("transformers")
    home = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    config = getattr(home, f"{family.capitalize()}Config")
    return getattr(home, name)(config(**options))


def from_timm(name, **options):
    return getattr(pytest.importorskip("timm.layers"), name)(16, 24, **options)


SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
NETWORKS = {
    "w2(silu(w1) * w3)": Meta,
    "in fp32": Widened,
    "Gemma": lambda: from_transformers("gemma", "GemmaMLP", **SIZES),
    "Phi-3": lambda: from_transformers("phi3", "Phi3MLP", **SIZES),
    "GLM": lambda: from_transformers("glm", "GlmMLP", **SIZES),
    "T5 1.1": lambda: from_transformers(
        "t5", "T5DenseGatedActDense", d_model=16, d_ff=24, feed_forward_proj="gated-gelu"
    ),
    "timm's SwiGLU": lambda: from_timm("SwiGLU"),
    "timm's packed SwiGLU": lambda: from_timm("SwiGLUPacked"),
    "timm's GeGLU": lambda: from_timm("GluMlp", act_layer=nn.GELU),
}


@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
@pytest.mark.parametrize("build", NETWORKS.values(), ids=NETWORKS)
def test_it_runs_the_gated_kernel(build, large, device, launches, monkeypatch):
    if large:
        monkeypatch.setattr(recompute, "SMALLEST_BYTES", 0)
    original, swapped, report = twins(randomise(build()).to(device).eval())
    assert "gated" in report.swapped[""]
    x = torch.randn(2, 3, 16, device=device)
    assert_same_step(swapped, original, lambda model: model(x))
    assert sum("gated" in launch.name for launch in launches) >= 2
