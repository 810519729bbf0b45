"""Generation with both reference models: a preallocated KV cache and one graph replay a token."""
