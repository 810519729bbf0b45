"""Our own attention modules, which run the kernels as they are."""

from torch import nn

from fusedformer.transformer.fused.encoder_decoder_modules import FusedMultiHeadedAttention
from fusedformer.transformer.fused.guard import original_class
from fusedformer.transformer.modules.multihead import MultiheadAttention
from fusedformer.transformer.swap.plan import Plan, Rule


class NativeAttentionRule(Rule):
    """All that they take from `swap` is the backend."""

    name, part = "native attention", "attention"

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        ours = (MultiheadAttention.forward, FusedMultiHeadedAttention.forward)
        return "attention (fused already)" if original_class(module).forward in ours else None
