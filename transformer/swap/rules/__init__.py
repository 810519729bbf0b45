"""Every rule, in the order in which they run. `plan.Rule` describes the interface."""

from fusedformer.transformer.swap.plan import Rule
from fusedformer.transformer.swap.rules import (
    encoder_decoder,
    gpt,
    indirect,
    mlp,
    native,
    norm,
    rope,
    sdpa,
    torch_nn,
)
from fusedformer.transformer.swap.rules.huggingface import attention, backbone
from fusedformer.transformer.swap.rules.layer.rule import LayerRule
from fusedformer.transformer.swap.rules.loss.rule import LossRule

RULES: tuple[Rule, ...] = (
    norm.NormRule(),
    # Attention: specific rules first.
    native.NativeAttentionRule(),
    encoder_decoder.AttentionRule(),
    gpt.HeadsRule(),
    torch_nn.MultiheadRule(),
    attention.InterfaceRule(),
    backbone.MaskRule(),
    indirect.IndirectRule(),
    sdpa.CallerRule(),
    sdpa.OtherAttentionRule(),
    rope.RopeRule(),
    # Blocks, which build on what was planned for their children.
    mlp.GeluRule(),
    mlp.FeedForwardRule(),
    mlp.AddNormRule(),
    encoder_decoder.LayerRule(),
    encoder_decoder.StackRule(),
    gpt.BlockRule(),
    gpt.BlocksRule(),
    torch_nn.LayerRule(),
    torch_nn.StackRule(),
    torch_nn.NoFastPathRule(),
    LayerRule(),
    LossRule(),
)
