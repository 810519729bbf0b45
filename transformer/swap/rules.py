"""Every rule, in the order in which they run. `plan` describes the interface."""

from fusedformer.transformer.swap import (
    huggingface,
    norm,
    reference_encoder_decoder,
    reference_gpt,
    rotary,
    sdpa_callers,
    small_blocks,
    torch_nn,
)
from fusedformer.transformer.swap.plan import Rule

RULES: tuple[Rule, ...] = (
    # Norms.
    Rule("norm", norm.examine_norm),
    # Attention: specific rules first.
    Rule("attention", reference_encoder_decoder.examine_attention),
    Rule("attention", reference_gpt.examine_attention),
    Rule("attention", torch_nn.examine_multihead),
    Rule("attention", huggingface.examine_attention),
    Rule("attention", sdpa_callers.examine_caller),
    Rule("attention", sdpa_callers.examine_other_attention),
    Rule("rope", rotary.examine_rope),
    # Blocks, which build on what was planned for their children.
    Rule("blocks", reference_encoder_decoder.examine_feed_forward),
    Rule("blocks", reference_encoder_decoder.examine_layer),
    Rule("blocks", reference_encoder_decoder.examine_stack),
    Rule("blocks", reference_gpt.examine_feed_forward),
    Rule("blocks", reference_gpt.examine_block),
    Rule("blocks", reference_gpt.examine_blocks),
    Rule("attention", torch_nn.examine_fast_path),
    Rule("norm", torch_nn.examine_fast_path),
    Rule("blocks", torch_nn.examine_block),
    Rule("blocks", small_blocks.examine_gelu),
    Rule("blocks", small_blocks.examine_small_block),
)
