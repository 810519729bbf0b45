"""Find what `swap` takes in each model family, and write the table of docs/families.md.

Models are built on `meta` from their default configs, so this needs no weights and no network.
"""

import argparse
import importlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fusedformer.transformer.swap.api import _make_plan
from fusedformer.transformer.swap.plan import Part

PAGE = Path(__file__).resolve().parents[1] / "docs" / "families.md"
TABLES_FOLLOW = "<!-- scripts/sweep_families.py writes what follows. -->\n"
COLUMNS: dict[Part, str] = {
    "attention": "Attention",
    "norm": "Norms",
    "rope": "RoPE",
    "blocks": "Blocks",
    "loss": "Loss",
}
_NAMES = {
    "transformers": """
        bart bert bloom clip cohere2 deberta-v2 deepseek_v3 dinov2 distilbert electra falcon
        gemma gemma2 gemma3_text gemma4_text glm4 gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite
        llama llama4_text llava marian mistral mixtral modernbert mpnet mpt olmo2 olmo3 opt phi phi3
        qwen2 qwen2_5_vl qwen2_moe qwen3 qwen3_moe qwen3_next qwen3_vl roberta siglip smollm3
        stablelm starcoder2 swin t5 vit wav2vec2 whisper xlm-roberta
    """,
    "diffusers": """
        AutoencoderKL CogVideoXTransformer3DModel DiTTransformer2DModel FluxTransformer2DModel
        HunyuanVideoTransformer3DModel LTXVideoTransformer3DModel PixArtTransformer2DModel
        QwenImageTransformer2DModel SD3Transformer2DModel UNet2DConditionModel WanTransformer3DModel
    """,
    "timm": """
        beit_base_patch16_224 convnext_tiny deit3_small_patch16_224 eva02_small_patch14_224
        hiera_tiny_224 maxvit_tiny_rw_224 swin_tiny_patch4_window7_224 vit_base_patch16_224
    """,
}
FAMILIES = {library: names.split() for library, names in _NAMES.items()}


def _from_transformers(library: Any, family: str) -> Any:
    """With a language model's head if the family has one, so that there is a loss."""
    config = library.AutoConfig.for_model(family)
    heads = [
        (library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, "vl" in family or "llava" in family),
        (library.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING, True),
        (library.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, True),
        (library.MODEL_FOR_MASKED_LM_MAPPING, True),
        (library.MODEL_FOR_CAUSAL_LM_MAPPING, True),
        (library.MODEL_MAPPING, True),
    ]
    return next(head[type(config)] for head, fits in heads if fits and type(config) in head)(config)


_BUILDERS: dict[str, Callable[[Any, str], nn.Module]] = {
    "transformers": _from_transformers,
    "diffusers": lambda library, family: getattr(library, family)(),
    "timm": lambda library, family: library.create_model(family),
}


def row(library: str, family: str) -> str:
    """The table's line for one family."""
    package = importlib.import_module(library)
    with warnings.catch_warnings(action="ignore"), torch.device("meta"):
        model = _BUILDERS[library](package, family)
    plan = _make_plan(model, COLUMNS)
    cells = []
    for part in COLUMNS:
        taken = sum(plan.rule_for(module, part) is not None for module in plan.labels)
        left = sum(each == part for _, each in plan.reasons)
        cells.append(_cell(taken, left) if part != "loss" or _has_head(model) else "-")
    return f"| `{family}` | {' | '.join(cells)} |"


def _has_head(model: Any) -> bool:
    return hasattr(model, "get_output_embeddings") and model.get_output_embeddings() is not None


def _cell(taken: int, left: int) -> str:
    if taken and left:
        return f"{taken} of {taken + left}"
    return "yes" if taken else "no" if left else "-"


def table(library: str, families: list[str]) -> str:
    version = importlib.import_module(library).__version__
    header = [f"| Family | {' | '.join(COLUMNS.values())} |", "|---" * (len(COLUMNS) + 1) + "|"]
    rows = [row(library, family) for family in families]
    return "\n".join([f"## {library} {version}", "", *header, *rows, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", nargs="?", choices=FAMILIES, help="print, and write nothing")
    parser.add_argument("families", nargs="*", help="model types, class names or timm's names")
    arguments = parser.parse_args()
    if arguments.library:
        print(table(arguments.library, arguments.families or FAMILIES[arguments.library]))
        return
    tables = "\n".join(table(library, families) for library, families in FAMILIES.items())
    introduction = PAGE.read_text("utf-8").partition(TABLES_FOLLOW)[0]
    PAGE.write_text(f"{introduction}{TABLES_FOLLOW}\n{tables}", "utf-8")


if __name__ == "__main__":
    main()
