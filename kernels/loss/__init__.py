"""The output projection fused with its loss."""
