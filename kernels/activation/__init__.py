"""The feed-forward block's activations."""
