"""diffusers, whose models no rule knows by name."""

import pytest
import torch

import fusedformer as ff
from tests.transformer.swap.helpers import assert_same, assert_same_step, ran, randomise, twins

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.filterwarnings("error::fusedformer.FallbackWarning")


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    return model, {
        "sample": torch.randn(2, 4, 4, 4),
        "timestep": torch.tensor([3, 7]),
        "encoder_hidden_states": torch.randn(2, 3, 8),
        "encoder_attention_mask": torch.tensor([[1, 1, 0], [1, 1, 1]]),
    }


def _prompt():
    return {"encoder_hidden_states": torch.randn(1, 3, 8), "timestep": torch.tensor([0.5])}


_SIZES = {"in_channels": 4, "num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}


def flux():
    model = diffusers.FluxTransformer2DModel(
        **_SIZES,
        num_single_layers=1,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )
    return model, _prompt() | {
        "hidden_states": torch.randn(1, 6, 4),
        "pooled_projections": torch.randn(1, 8),
        "img_ids": torch.randint(9, (6, 3)).float(),
        "txt_ids": torch.zeros(3, 3),
    }


def sd3():
    model = diffusers.SD3Transformer2DModel(
        **_SIZES,
        sample_size=4,
        joint_attention_dim=8,
        caption_projection_dim=16,
        pooled_projection_dim=8,
        pos_embed_max_size=4,
        qk_norm="rms_norm",
    )
    inputs = {"hidden_states": torch.randn(1, 4, 4, 4), "pooled_projections": torch.randn(1, 8)}
    return model, _prompt() | inputs


def wan():
    model = diffusers.WanTransformer3DModel(
        **_SIZES | {"attention_head_dim": 12}, text_dim=8, freq_dim=8, ffn_dim=16
    )
    return model, _prompt() | {"hidden_states": torch.randn(1, 4, 2, 4, 4)}


def prepared(build, device):
    model, inputs = build()
    inputs = {name: x.to(device) for name, x in inputs.items()}
    return *twins(randomise(model).to(device), strict=True), lambda m: m(**inputs).sample


def count(launches, name):
    return sum(name in launch.name for launch in launches)


@pytest.mark.parametrize(
    "build", [flux, *(pytest.param(each, marks=pytest.mark.slow) for each in (unet, sd3, wan))]
)
def test_models_train_as_before_with_checkpointing(build, device, launches):
    original, swapped, report, run = prepared(build, device)
    assert report.attention == {name[: -len(".processor")] for name in original.attn_processors}
    run(swapped)
    assert count(launches, "attention_forward") == len(report.attention)
    assert ("rope" in ran(launches)) == (build is flux)
    swapped.enable_gradient_checkpointing()
    assert_same_step(swapped, original, run)


@pytest.mark.slow
def test_processors_and_adapters_set_after_the_swap(device, launches):
    peft = pytest.importorskip("peft")
    from diffusers.models.attention_processor import AttnProcessor2_0

    class Halved(AttnProcessor2_0):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs) / 2

    original, swapped, _, run = prepared(unet, device)
    processor = Halved()
    for model in (original, swapped):
        torch.manual_seed(0)
        model.set_attn_processor(processor)
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
    assert all(each is processor for each in swapped.attn_processors.values())
    assert_same_step(swapped, original, run)
    assert count(launches, "attention_forward") == 2


@pytest.mark.slow
@pytest.mark.parametrize("build", [unet, flux])
def test_compiled(build, device, launches):
    torch.compiler.reset()
    original, swapped, _, run = prepared(build, device)
    with torch.no_grad():
        assert_same(run(torch.compile(swapped, backend="aot_eager", fullgraph=True)), run(original))
    assert "attention" in ran(launches)


def test_another_backend_is_reported():
    from diffusers.models.attention_dispatch import AttentionBackendName

    model, _ = flux()
    for processor in model.attn_processors.values():
        processor._attention_backend = AttentionBackendName.SAGE
    with pytest.raises(ValueError, match="backend 'sage'"):
        ff.swap(model, strict=True)
