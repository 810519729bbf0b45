"""Hugging Face Transformers. Only `interface`, `attention` and `configs` import it."""

import sys

from torch import nn

from fusedformer.transformer.swap.plan import Change, Plan


def examine_attention(module: nn.Module, plan: Plan) -> Change | None:
    """The attention rule, without importing Transformers for a model that does not use it."""
    if "transformers.modeling_utils" not in sys.modules or "config" not in vars(module):
        return None
    from fusedformer.transformer.swap.huggingface import attention

    return attention.examine(module, plan)
