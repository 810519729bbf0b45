"""The table of model families says what `swap` does today."""

import re

import pytest

from scripts.sweep_families import FAMILIES, PAGE, row

SAMPLE = [
    *(("transformers", family) for family in ("llama", "bert", "t5", "bloom", "gpt2")),
    ("diffusers", "SD3Transformer2DModel"),
    ("timm", "vit_base_patch16_224"),
]


def test_every_family_has_a_row():
    listed = re.findall(r"^\| `(.*?)` \|", PAGE.read_text("utf-8"), re.MULTILINE)
    assert listed == [family for families in FAMILIES.values() for family in families]


@pytest.mark.parametrize(("library", "family"), SAMPLE)
def test_row_is_what_the_sweep_gives(library, family):
    pytest.importorskip(library)
    assert row(library, family) in PAGE.read_text("utf-8").splitlines()
