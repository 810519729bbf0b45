"""FLOPs and bytes that a call cannot avoid. Every candidate is credited with the same work.

A multiply-add is 2 FLOPs, and only matrix products count. Attention's forward pass is two products
over the visible scores; its backward pass is five, one of which recomputes the scores, as in the
FlashAttention papers. Bytes are each input read once and each output written once; row statistics
and RoPE tables are left out.
"""

from fusedformer.benchmarks.core.records import Stage, Work


def visible_scores(length: int, *, causal: bool) -> int:
    """Of one head of self-attention."""
    return length * (length + 1) // 2 if causal else length * length


def attention(
    scores: int,
    head_dim: int,
    q_bytes: int,
    kv_bytes: int,
    mask_bytes: int = 0,
    bias_bytes: int = 0,
) -> dict[Stage, Work]:
    """`scores` counts all heads and samples; `kv_bytes` is the size of K alone."""
    forward = 2 * q_bytes + 2 * kv_bytes + mask_bytes + bias_bytes
    # Reads Q, K, V, O and dO; writes dQ, dK and dV. A trainable bias is read, its gradient written.
    backward = 4 * q_bytes + 4 * kv_bytes + mask_bytes + 2 * bias_bytes
    return _stages(Work(4 * scores * head_dim, forward), Work(10 * scores * head_dim, backward))


def norm(x_bytes: int, parameter_bytes: int) -> dict[Stage, Work]:
    """Forward reads x and writes y. Backward reads x and dy, and writes dx."""
    return _stages(
        Work(bytes=2 * x_bytes + parameter_bytes), Work(bytes=3 * x_bytes + 2 * parameter_bytes)
    )


def add_norm(x_bytes: int, parameter_bytes: int) -> dict[Stage, Work]:
    """Forward reads x and the residual, and writes h and y.

    Backward reads h and both incoming gradients, and writes dx and the residual's gradient.
    """
    return _stages(
        Work(bytes=4 * x_bytes + parameter_bytes), Work(bytes=5 * x_bytes + 2 * parameter_bytes)
    )


def rope(qk_bytes: int) -> dict[Stage, Work]:
    return _stages(Work(bytes=2 * qk_bytes), Work(bytes=2 * qk_bytes))


def _stages(forward: Work, backward: Work) -> dict[Stage, Work]:
    both = Work(forward.flops + backward.flops, forward.bytes + backward.bytes)
    return {"forward": forward, "training": both}
