"""Every rule, in the order in which they run. `plan` describes the interface."""

from fusedformer.transformer.swap.plan import Rule

RULES: tuple[Rule, ...] = (
    # Norms.
    # Attention: specific rules first.
    # Blocks, which build on what was planned for their children.
)
