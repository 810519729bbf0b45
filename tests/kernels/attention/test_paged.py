"""A paged KV cache gives what the same keys and values give when they lie in a row."""

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.attention import api
from tests.kernels.attention.harness import boundaries, check, qkv, tables

pytestmark = pytest.mark.usefixtures("poison")


def scatter_into_pages(k, v, lengths, page_size):
    """Caches `[pages, page_size, H, D]` in which all that is unused is NaN, and their table."""
    batch, heads, keys, _ = k.shape
    width = -(-keys // page_size)
    table = torch.randperm(batch * width + 2)[: batch * width].view(batch, width)
    caches = [
        x.new_full((batch * width + 2, page_size, heads, x.shape[3]), torch.nan) for x in (k, v)
    ]
    for sample, length in enumerate(lengths):
        rows = torch.arange(length)
        for cache, x in zip(caches, (k, v), strict=True):
            cache[table[sample, rows // page_size], rows % page_size] = x[
                sample, :, :length
            ].transpose(0, 1)
        table[sample, -(-length // page_size) :] = 2**30
    return *caches, table.to(k.device, torch.int32)


def padded_case(device, q_len, lengths, page_size, dtype=torch.float16):
    keys = -(-max(lengths) // page_size) * page_size
    q, k, v = (
        x.detach() for x in qkv(device, (len(lengths), 4, q_len, 16), keys, kv_heads=2, dtype=dtype)
    )
    k_pages, v_pages, table = scatter_into_pages(k, v, lengths, page_size)
    paged = {"k": k_pages.transpose(1, 2), "v": v_pages.transpose(1, 2), "block_table": table}
    kv_lengths = torch.tensor(lengths, device=device)
    return (
        (q, k, v),
        paged,
        {"kv_lengths": kv_lengths, "q_offset": kv_lengths - q_len, "causal": True},
    )


@pytest.mark.parametrize(
    ("q_len", "lengths", "page_size", "dtype"),
    [
        (1, [600, 17], 16, torch.bfloat16),
        (3, [130, 0], 64, torch.float32),
        (2, [300], 256, torch.float16),
        (20, [45, 150], 32, torch.float16),
        (70, [140], 128, torch.float32),
    ],
    ids=str,
)
def test_decoding_and_chunked_prefill(device, q_len, lengths, page_size, dtype):
    inputs, paged, options = padded_case(device, q_len, lengths, page_size, dtype)

    def attend(q, k, v):
        return ff.attention_with_lse(q, **paged, **options)

    check(*inputs, fused=attend, lse=True, **options)


def test_with_the_other_options(device):
    inputs, paged, options = padded_case(device, 2, [150, 70], 16)
    options |= {
        "window": (100, 0),
        "softcap": 3.0,
        "alibi_slopes": torch.rand(4, device=device) / 20,
        "mask": torch.rand(2, 1, 2, 160, device=device) > 0.2,
        "bias": torch.randn(4, 1, 160, device=device),
        "sinks": torch.randn(4, device=device),
    }
    check(*inputs, fused=lambda q, **_: ff.attention(q, **paged, **options), **options)


@pytest.mark.parametrize("interpreted", [True, False])
@pytest.mark.parametrize("q_lengths", [[1, 1, 2, 1], [1, 50, 0, 3]], ids=str)
def test_a_packed_batch_of_prefill_and_decoding(device, launches, q_lengths, interpreted):
    device = device if interpreted else "cpu"
    lengths = [40, 135, 9, 3]
    _, k, v = (x.detach() for x in qkv(device, (4, 2, 1, 16), 135))
    q = torch.randn(sum(q_lengths), 6, 16, device=device)
    *caches, table = scatter_into_pages(k, v, lengths, 16)
    packed = [
        torch.cat([x[i, :, :n] for i, n in enumerate(lengths)], 1).transpose(0, 1) for x in (k, v)
    ]
    q_ends, k_ends = boundaries(device, q_lengths), boundaries(device, lengths)
    sizes, options = (max(q_lengths), 135), {"causal": True, "align": "bottom_right"}
    with ff.interpret(False):
        unpaged = (x.cpu() for x in (q, *packed, q_ends, k_ends))
        expected = api.varlen_attention_with_lse(*unpaged, *sizes, **options)
    options["block_table"] = table
    with ff.interpret(interpreted):
        by_ends = api.varlen_attention_with_lse(q, *caches, q_ends, k_ends, *sizes, **options)
        by_lengths = ff.varlen_attention(
            q, *caches, q_ends, None, *sizes, kv_lengths=k_ends.diff(), **options
        )
    torch.testing.assert_close(by_ends, expected, check_device=False)
    torch.testing.assert_close(by_lengths, by_ends[0])
    assert bool(launches) == interpreted


def test_on_the_cpu():
    inputs, paged, options = padded_case("cpu", 3, [40, 5], 16, torch.float32)
    with ff.interpret(False):
        found = ff.attention(inputs[0], **paged, **options)
        torch.testing.assert_close(found, ff.attention(*inputs, **options))


@pytest.mark.parametrize("page", [-1, 8, 2**31 - 1])
@pytest.mark.parametrize("q_len", [1, 30])
def test_a_page_out_of_range_gives_nan_for_its_sample(device, triton_ran, q_len, page):
    inputs, paged, options = padded_case(device, q_len, [40, 33], 16)
    paged["block_table"][1, 2] = page
    out = ff.attention(inputs[0], **paged, **options)
    assert out[0].isfinite().all() and out[1].isnan().all()


def test_a_cache_without_pages_gives_nan(device, triton_ran):
    cache, table = torch.zeros(0, 1, 16, 16, device=device), torch.zeros(1, 1, device=device).int()
    out = ff.attention(torch.ones(1, 1, 1, 16, device=device), cache, cache, block_table=table)
    assert out.isnan().all()


def test_compiled(device, triton_ran):
    inputs, paged, options = padded_case(device, 1, [40, 33], 16)
    torch.compiler.reset()
    compiled = torch.compile(ff.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(inputs[0], **paged, **options), ff.attention(*inputs, **options))


def serving_step(device):
    """A packed batch over a paged cache, as a function of its tensors, and those tensors."""

    def step(q, k, v, ends, lengths, table):
        options = {"kv_lengths": lengths, "block_table": table, "align": "bottom_right"}
        return ff.varlen_attention_with_lse(q, k, v, ends, None, 20, 32, causal=True, **options)

    q, (k, v) = torch.randn(21, 2, 16, device=device), torch.randn(2, 4, 16, 1, 16, device=device)
    lengths, table = torch.tensor([23, 9], device=device), torch.randperm(4, device=device)
    return step, (q, k, v, boundaries(device, [20, 1]), lengths, table.view(2, 2))


def test_a_packed_batch_compiled(device, triton_ran):
    step, inputs = serving_step(device)
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(*inputs), step(*inputs)))


@pytest.mark.gpu
def test_one_cuda_graph_serves_any_mix_of_prefill_and_decoding(device):
    step, inputs = serving_step(device)
    step(*inputs), step(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(*inputs)
    inputs[3].copy_(torch.tensor([0, 1, 8])), inputs[4].copy_(torch.tensor([32, 7]))
    graph.replay()
    assert all(map(torch.equal, found, step(*inputs))) and not found[0][8:].any()


@pytest.mark.gpu
def test_one_cuda_graph_follows_the_table(device):
    (q, k, v), paged, options = padded_case(device, 1, [600, 600], 16)
    lengths, table = options["kv_lengths"], paged["block_table"]
    ff.attention(q, **paged, kv_lengths=lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ff.attention(q, **paged, kv_lengths=lengths)
    table.copy_(table.flip(0))
    lengths.copy_(torch.tensor([7, 555]))
    graph.replay()
    torch.testing.assert_close(out, ff.attention(q, k.flip(0), v.flip(0), kv_lengths=lengths))


TABLE = torch.tensor([[0, 1], [2, 3]])
BAD = [
    ({"block_table": TABLE.float()}, "int64 or int32"),
    ({"block_table": TABLE[0]}, "a row of page indices"),
    ({"block_table": TABLE + 1}, r"from 0 to 3 .* got \[4\]"),
    (dict.fromkeys("kv", torch.zeros(4, 1, 24, 8)), "power of two from 16"),
    (dict.fromkeys("kv", torch.zeros(4, 1, 8, 8)), "power of two from 16"),
    ({"kv_lengths": torch.tensor([33, 1])}, "between 0 and 32"),
    ({"q": torch.zeros(2, 1, 1, 8, requires_grad=True)}, "no backward pass"),
    ({"dropout_p": 0.1}, "dropout_p must be 0"),
    ({"rope": tables("cpu", 32, 8)}, "rope_qk"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_arguments(arguments, message):
    cache = torch.zeros(4, 1, 16, 8)
    good = {"q": torch.zeros(2, 1, 1, 8), "k": cache, "v": cache, "block_table": TABLE}
    with ff.interpret(False), pytest.raises((ValueError, TypeError), match=message):
        ff.attention(**good | arguments)
