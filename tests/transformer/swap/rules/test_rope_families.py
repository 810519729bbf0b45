"""The spellings of RoPE in Transformers and timm that are not Llama's."""

import pytest
import torch

from tests.transformer.swap.helpers import assert_same, assert_same_step, randomise, twins

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::fusedformer.FallbackWarning")

_TEXT = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def _on_tokens(model):
    return model(torch.arange(10, device=model.device).view(2, 5)).last_hidden_state


def qwen_vl_tower():
    from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen

    config = qwen.Qwen2VLVisionConfig(
        depth=1, embed_dim=16, hidden_size=16, num_heads=2, patch_size=2, temporal_patch_size=1
    )
    pixels, grid = torch.randn(12, 12), torch.tensor([[1, 2, 4], [1, 2, 2]])
    model = qwen.Qwen2VisionTransformerPretrainedModel(config)
    return model, lambda m: m(pixels.to(m.device), grid.to(m.device)).last_hidden_state


def llama4():
    config = transformers.Llama4TextConfig(
        **_TEXT, **_HEADS, head_dim=8, intermediate_size_mlp=16, moe_layers=[]
    )
    return transformers.Llama4TextModel(config), _on_tokens


def llama4_tower():
    config = transformers.Llama4VisionConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        image_size=4,
        patch_size=2,
        projector_input_dim=16,
        projector_output_dim=16,
    )
    pixels = torch.randn(2, 3, 4, 4)
    return transformers.Llama4VisionModel(config), lambda m: m(pixels.to(m.device))[0]


def deepseek_v3():
    ranks = {"q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 8}
    config = transformers.DeepseekV3Config(
        **_TEXT, **_HEADS, **ranks, qk_rope_head_dim=8, qk_nope_head_dim=8
    )
    return transformers.DeepseekV3Model(config), _on_tokens


def eva(**options):
    model = pytest.importorskip("timm").models.Eva(
        img_size=4,
        patch_size=2,
        embed_dim=16,
        depth=1,
        num_heads=2,
        use_rot_pos_emb=True,
        **options,
    )
    pixels = torch.randn(2, 3, 4, 4)
    return model, lambda m: m.forward_features(pixels.to(m.cls_token.device))


def eva_by_halves():
    return eva(rope_rotate_half=True)


@pytest.mark.parametrize(
    "build",
    [
        llama4,
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (qwen_vl_tower, llama4_tower, deepseek_v3, eva, eva_by_halves)
        ),
    ],
)
def test_outputs_and_gradients(build, device, launches):
    model, run = build()
    with torch.no_grad():  # Larger scores, so that the rotation matters.
        for parameter in model.parameters():
            parameter.normal_(std=0.3)
    original, swapped, _ = twins(randomise(model).to(device), attention=False, norm=False)
    assert_same_step(swapped, original, run)
    for _ in range(3):  # Recorded, and then replayed.
        launches.clear()
        assert_same(run(swapped), run(original))
        assert any("rope" in launch.name for launch in launches)
