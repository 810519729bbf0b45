"""The backward kernel: one pass of five products over `[k, q]` tiles.

A job is 128 keys of one key head, and each of two consumers keeps dK and dV of 64 of them. The
consumers exchange their score gradients through shared memory, so that each can form a 64 by 64
block of dQ over all 128 keys. TMA adds those blocks into an fp32 buffer, in no fixed order.
"""

from fusedformer.kernels.attention.device.gradients import (
    Recomputed,
    scores_gradient,
    through_dropout,
)
from fusedformer.kernels.attention.device.scores import Rules
from fusedformer.kernels.attention.device.seqlen import Batch
from fusedformer.kernels.attention.device.softmax import folded_probabilities
from fusedformer.kernels.attention.hopper.backward_loads import Shared, produce
from fusedformer.kernels.attention.hopper.language import (
    fence,
    gl,
    jit,
    mbarrier,
    sync_threads,
    tma_add,
    tma_wait,
    wgmma,
    wgmma_wait,
)
from fusedformer.kernels.attention.hopper.mask import hide, load_bits
from fusedformer.kernels.attention.hopper.pipeline import (
    new_barriers,
    new_ring,
    read_note,
    release,
    slot_of,
)
from fusedformer.kernels.attention.hopper.queries import (
    ADDEND,
    DELTA,
    MULTIPLIER,
    SHIFT,
    in_thread_order,
)
from fusedformer.kernels.attention.hopper.scheduler import (
    END,
    FLAG_BITS,
    MASKED,
    Sizes,
    read_job,
    receive_ticket,
)
from fusedformer.kernels.attention.hopper.smem import (
    PART,
    columns_layout,
    matrix,
    new_blocks,
    operand_layout,
    pinned,
    rows_layout,
    send_rows,
    stage,
    start_product,
    zeros,
)
from fusedformer.kernels.common.dropout import RowKeys, column_keys, kept
from fusedformer.kernels.common.strided import Strided


@jit
def _field(shared: Shared, index: gl.tensor, FIELD: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """One value for each query, that is for each column, of the part in block `index`."""
    values = shared.fields.index(index).slice(FIELD * PART, PART, 0).load(columns_layout(PART))
    return values.to(DTYPE, bitcast=True)[None, :]


@jit
def _await_probabilities(
    pending: gl.base_value,
    ticket: gl.tensor,
    step: gl.tensor,
    bits: Strided | None,
    shared: Shared,
    batch: Batch,
    rules: Rules,
    sizes: Sizes,
    INDEX: gl.constexpr,
    PARTS: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> gl.tensor:
    """Wait for `k @ q.T` of part `INDEX`, and rebuild the softmax while `v @ d_out.T` runs."""
    masked, query = (ticket & MASKED) != 0, ((ticket >> FLAG_BITS) * PARTS + INDEX) * PART
    words = 0
    if bits is not None:
        job, head = read_job(shared.jobs, 0), read_note(shared.queries, step, 1)
        key = job.own + CONSUMER * PART
        words = load_bits(bits, sizes, job.sample, head, query, key, masked, 1)
    scores = wgmma_wait(1, deps=[pending])
    if masked:
        key = read_job(shared.jobs, 0).own + CONSUMER * PART
        scores = hide(scores, words, batch, rules, sizes, query, key, True)
    shift = _field(shared, slot_of(shared.queries, step) * PARTS + INDEX, SHIFT, gl.float32)
    return folded_probabilities(scores, shift, rules)


@jit
def _as_operand(tile: gl.tensor, shared: Shared) -> gl.tensor:
    return gl.convert_layout(tile.to(shared.k.dtype), operand_layout(shared.k.shape[4]))


@jit
def _exchanged(
    shared: Shared, done: gl.tensor, part: int, consumer: int
) -> gl.shared_memory_descriptor:
    """Where a consumer puts its gradients of the dots, as `[k, q]`. Steps alternate buffers."""
    return shared.d_dots.index((done & 1) * (shared.d_dots.shape[0] // 2) + part * 2 + consumer)


@jit
def _start_dq(
    shared: Shared, done: gl.tensor, zero: gl.tensor, PARTS: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.base_value:
    """Issue this consumer's block of dQ: its part of the queries, or its half of the dims."""
    fence()
    sync_threads()
    mbarrier.arrive(shared.exchanged.index(0))
    # Passing this also shows that the other consumer has read the previous step's blocks.
    mbarrier.wait(shared.exchanged.index(0), done & 1)
    low, high = matrix(shared.k, zero), matrix(shared.k, zero + 1)
    if PARTS == 1:
        low, high = low.slice(CONSUMER * PART, PART, 1), high.slice(CONSUMER * PART, PART, 1)
    pending = start_product(_exchanged(shared, done, CONSUMER % PARTS, 0).permute((1, 0)), low)
    other = _exchanged(shared, done, CONSUMER % PARTS, 1)
    return wgmma(other.permute((1, 0)), high, pending, is_async=True)


@jit
def _consume(
    dq: gl.base_value,
    dk: gl.base_value,
    dv: gl.base_value,
    bits: Strided | None,
    shared: Shared,
    batch: Batch,
    rules: Rules,
    sizes: Sizes,
    PARTS: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    DIM: gl.constexpr = shared.k.shape[4]
    step, count = gl.to_tensor(0), gl.to_tensor(0)
    while receive_ticket(shared.jobs, count) != END:
        if DIM == 64:
            # There are registers to spare, and shared memory's bandwidth is what runs out.
            k = matrix(shared.k, CONSUMER).load(operand_layout(PART))
        if rules.dropout is not None:
            keys = CONSUMER * PART + pinned(gl.arange(0, PART, rows_layout(PART)))[:, None]
            own_keys = column_keys(rules.dropout, read_job(shared.jobs, count).own + keys)
        k_total, v_total = zeros(DIM), zeros(DIM)
        ticket = receive_ticket(shared.queries, step)
        while ticket != END:
            done = step - count  # Tiles so far: each job also takes a step for its `END`.
            # Always 0. Known addresses would make some 50 loop-invariant wgmma descriptors.
            zero = done >> 31
            if DIM != 64:
                k = matrix(shared.k, zero + CONSUMER)
            v = matrix(shared.v, zero + CONSUMER)
            for part in gl.static_range(PARTS):
                index = slot_of(shared.queries, step) * PARTS + part
                q, d_out = matrix(shared.q, index), matrix(shared.d_out, index)
                dots = start_product(k, q.permute((1, 0)))
                pending_weights = start_product(v, d_out.permute((1, 0)))
                probabilities = _await_probabilities(
                    dots, ticket, step, bits, shared, batch, rules, sizes, part, PARTS, CONSUMER
                )
                if rules.dropout is None:
                    weights = _as_operand(probabilities, shared)
                    pending_v = wgmma(weights, d_out, v_total, is_async=True)
                    d_weights = wgmma_wait(1, deps=[pending_weights])
                else:
                    # Starting on dV early would keep dropout's choices in registers for too long.
                    d_weights = wgmma_wait(0, deps=[pending_weights])
                    multiplier = _field(shared, index, MULTIPLIER, gl.int32)
                    row = RowKeys(multiplier, _field(shared, index, ADDEND, gl.int32))
                    keep = kept(rules.dropout, row, own_keys)
                    weights = _as_operand(through_dropout(probabilities, keep, rules), shared)
                    d_weights = through_dropout(d_weights, keep, rules)
                tile = Recomputed(probabilities, probabilities, weights, d_weights)
                rounded = scores_gradient(tile, _field(shared, index, DELTA, gl.float32))
                rounded = rounded.to(dk.dtype)
                _exchanged(shared, done, part, CONSUMER).store(rounded)
                d_dots = _as_operand(rounded, shared)
                if rules.dropout is not None:
                    pending_v = wgmma(weights, d_out, v_total, is_async=True)
                if part == PARTS - 1:
                    pending_q = _start_dq(shared, done, zero, PARTS, CONSUMER)
                pending_k = wgmma(d_dots, q, k_total, is_async=True)
                if part == PARTS - 1:
                    q_total, weights = wgmma_wait(1, deps=[pending_q, weights])
                    block = read_note(shared.queries, step, 2) * 2 + CONSUMER
                    stage(shared.dq.index(CONSUMER), in_thread_order(q_total))
                    tma_add(dq, [block * shared.dq.shape[1], 0], shared.dq.index(CONSUMER))
                    k_total, v_total, d_dots = wgmma_wait(0, deps=[pending_k, pending_v, d_dots])
                else:
                    k_total, v_total, d_dots, weights = wgmma_wait(
                        0, deps=[pending_k, pending_v, d_dots, weights]
                    )
            release(shared.queries, step)
            step += 1
            ticket = receive_ticket(shared.queries, step)

        finished = read_job(shared.jobs, count)
        release(shared.jobs, count)
        release(shared.queries, step)
        sample, kv_head, own = finished.sample, finished.head, finished.own + CONSUMER * PART
        send_rows(dv, sample, kv_head, own, shared.results, CONSUMER, v_total)
        send_rows(dk, sample, kv_head, own, shared.results, CONSUMER, k_total * rules.scale)
        step += 1
        count += 1
    tma_wait(0)


@jit(do_not_specialize=Sizes._fields)
def attention_hopper_backward(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    d_out: gl.base_value,
    fields: gl.base_value,
    dq: gl.base_value,
    dk: gl.base_value,
    dv: gl.base_value,
    bits: Strided | None,
    claimed: gl.tensor | None,
    batch: Batch,
    rules: Rules,
    q_rows: int,
    k_rows: int,
    offset: int,
    tiles: int,
    cohort: int,
    jobs: int,
    PARTS: gl.constexpr,
    STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
    PRODUCER_REGISTERS: gl.constexpr,
) -> None:
    """The first eight are TMA descriptors; `queries.py` has the layout of `fields` and `dq`."""
    sizes = Sizes(q_rows, k_rows, offset, tiles, cohort, jobs)
    SQUARE: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    shared = Shared(
        new_ring(1, 2),
        new_blocks(k, 2),
        new_blocks(v, 2),
        new_ring(STAGES, 2),
        new_blocks(q, STAGES * PARTS),
        new_blocks(d_out, STAGES * PARTS),
        new_blocks(fields, STAGES * PARTS),
        new_barriers(1, 2),
        gl.allocate_shared_memory(q.dtype, [4 * PARTS, PART, PART], SQUARE),
        new_blocks(dq, 2),
        new_blocks(dk, 2),
    )
    fence()
    gl.warp_specialize(
        [
            (_consume, (dq, dk, dv, bits, shared, batch, rules, sizes, PARTS, 0)),
            (_consume, (dq, dk, dv, bits, shared, batch, rules, sizes, PARTS, 1)),
            (produce, (q, k, v, d_out, fields, claimed, shared, batch, rules, sizes, PARTS)),
        ],
        [4, 1],
        [REGISTERS, PRODUCER_REGISTERS],
    )
