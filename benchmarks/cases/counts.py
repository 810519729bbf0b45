"""FLOPs and bytes that a call cannot avoid. Every candidate is credited with the same work.

A multiply-add is 2 FLOPs, and only matrix products count. Attention's forward pass is two products
over the visible scores; its backward pass is five, one of which recomputes the scores, as in the
FlashAttention papers. Bytes are each input read once and each output written once; row statistics
and RoPE tables are left out.
"""

from fusedformer.benchmarks.core.records import Stage, Work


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


def multihead(
    scores: int, head_dim: int, x_bytes: int, tokens: int, width: int
) -> dict[Stage, Work]:
    """Attention, and its four projections."""
    projections = 2 * tokens * 4 * width**2
    return _stages(
        Work(4 * scores * head_dim + projections, 4 * x_bytes),
        Work(10 * scores * head_dim + 2 * projections, 8 * x_bytes),
    )


def norm(x_bytes: int, parameter_bytes: int) -> dict[Stage, Work]:
    """Forward reads x and writes y. Backward reads x and dy, and writes dx."""
    return _stages(
        Work(bytes=2 * x_bytes + parameter_bytes), Work(bytes=3 * x_bytes + 2 * parameter_bytes)
    )


def add_norm(x_bytes: int, residual_bytes: int, parameter_bytes: int) -> dict[Stage, Work]:
    """Forward reads x and the residual, and writes h and y.

    Backward reads h and both incoming gradients, and writes dx and the residual's gradient.
    """
    return _stages(
        Work(bytes=2 * x_bytes + 2 * residual_bytes + parameter_bytes),
        Work(bytes=2 * x_bytes + 3 * residual_bytes + 2 * parameter_bytes),
    )


def rope(qk_bytes: int) -> dict[Stage, Work]:
    return _stages(Work(bytes=2 * qk_bytes), Work(bytes=2 * qk_bytes))


def gate(x_bytes: int) -> dict[Stage, Work]:
    """Forward reads both inputs and writes y. Backward reads them and dy, and writes two."""
    return _stages(Work(bytes=3 * x_bytes), Work(bytes=5 * x_bytes))


def bias_relu(x_bytes: int, bias_bytes: int) -> dict[Stage, Work]:
    """Backward reads y, which shows what passed, and dy."""
    return _stages(Work(bytes=2 * x_bytes + bias_bytes), Work(bytes=3 * x_bytes + bias_bytes))


def loss(multiply_adds: int, input_bytes: int) -> dict[Stage, Work]:
    """One product for the logits, and two for the gradients. The logits need not reach memory."""
    return _stages(Work(2 * multiply_adds, input_bytes), Work(4 * multiply_adds, 2 * input_bytes))


def _stages(forward: Work, backward: Work) -> dict[Stage, Work]:
    both = Work(forward.flops + backward.flops, forward.bytes + backward.bytes)
    return {"forward": forward, "training": both}
