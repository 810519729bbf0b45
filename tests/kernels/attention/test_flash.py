"""`fusedformer.flash_attn` against flash-attn's documented formula, written out."""

import inspect
import itertools

import pytest
import torch

from fusedformer import flash_attn
from fusedformer.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])
OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.4},
    {"window_size": (3, 1), "softcap": 2.0},
    {"window_size": (-1, 2), "alibi_slopes": SLOPES},
]


def formula(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), **options):
    """One sequence, `[length, heads, head_dim]`, in float64: the output and the log-sum-exp."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    q, k, v = (x.cpu().double().transpose(0, 1) for x in (q, k, v))
    scores = q @ k.mT * (softmax_scale or q.shape[-1] ** -0.5)
    if softcap := options.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
    if "alibi_slopes" in options:
        scores = scores - options["alibi_slopes"][:, None, None] * ahead.abs()
    left, right = (torch.inf if side < 0 else side for side in window_size)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    return (scores.softmax(-1).nan_to_num() @ v).transpose(0, 1), scores.logsumexp(-1)


def on(device, options):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu().float())


@pytest.fixture(params=["kernels", "pytorch"])
def place(request):
    """A device on each of the two paths."""
    if request.param == "pytorch":
        return torch.device("cpu")
    request.getfixturevalue("triton_ran")
    return request.getfixturevalue("device")


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
@pytest.mark.parametrize(("q_len", "k_len"), [(5, 19), (7, 3)])
def test_a_padded_batch_aligns_bottom_right(place, options, q_len, k_len):
    q, (k, v) = torch.randn(2, q_len, 4, 16), torch.randn(2, 2, k_len, 2, 16)
    inputs = (x.to(place) for x in (q, k, v))
    out, lse, matrix = flash_attn_func(*inputs, return_attn_probs=True, **on(place, options))
    assert out.is_contiguous() and matrix.numel() == 0
    for sample in range(2):
        expected = formula(q[sample], k[sample], v[sample], **options)
        assert_close(out[sample], expected[0])
        assert_close(lse[sample], expected[1])


@pytest.mark.parametrize("options", OPTIONS[1:3], ids=lambda options: "-".join(options))
def test_varlen_aligns_each_sequence_bottom_right(place, options):
    q, (k, v) = torch.randn(9, 4, 16), torch.randn(2, 14, 2, 16)
    ends = torch.tensor([[0, 2, 9], [0, 10, 14]], dtype=torch.int32)
    inputs = (x.to(place) for x in (q, k, v, *ends))
    longest = ends.diff().amax(1)
    out, lse, _ = flash_attn_varlen_func(*inputs, *longest, return_attn_probs=True, **options)
    for rows, keys in ((slice(0, 2), slice(0, 10)), (slice(2, 9), slice(10, 14))):
        expected = formula(q[rows], k[keys], v[keys], **options)
        assert_close(out[rows], expected[0])
        assert_close(lse[:, rows], expected[1])


def test_packed_forms_and_their_gradients(place):
    qkv = torch.randn(1, 6, 3, 2, 16, device=place, requires_grad=True)
    ends, options = torch.tensor([0, 6], device=place), (0.0, 0.3, True, (2, 0), 4.0)
    q, kv = qkv[:, :, 0], qkv[:, :, 1:]
    outs = [
        flash_attn.flash_attn_qkvpacked_func(qkv, *options)[0],
        flash_attn.flash_attn_kvpacked_func(q, kv, *options)[0],
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv[0], ends, 6, *options),
        flash_attn.flash_attn_varlen_kvpacked_func(q[0], kv[0], ends, ends, 6, 6, *options),
    ]
    expected, _ = formula(*qkv[0].unbind(1), 0.3, True, (2, 0), softcap=4.0)
    gradient = torch.randn(expected.shape)
    (expected_gradient,) = torch.autograd.grad(expected, qkv, gradient.double())
    for out in outs:
        assert out.is_contiguous()
        assert_close(out, expected)
        (found,) = torch.autograd.grad(out, qkv, gradient.to(place), retain_graph=True)
        assert_close(found, expected_gradient)


def rotated(x, positions, angles, interleaved):
    """`[length, heads, 16]`, with its first 8 features rotated."""
    first, second = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(4), slice(4, 8))
    turned = torch.complex(x[..., first], x[..., second]) * (1j * angles[positions, None]).exp()
    x = x.clone()
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


# The cache's pages and page size, each sample's pages, and the argument that names them.
CACHES = {
    "dense": (2, 24, [[0], [1]], None),
    "indexed": (3, 24, [[2], [0]], "cache_batch_idx"),
    "indexed, in parts": (3, 48, [[2], [0]], "cache_batch_idx"),
    "paged": (5, 16, [[3, 1], [0, 4]], "block_table"),
    "paged, in parts": (3, 48, [[2], [1]], "block_table"),
}


@pytest.mark.parametrize(
    ("cache", "tokens", "causal", "interleaved"),
    [
        ("dense", 1, False, True),
        ("dense", 3, False, False),
        ("indexed", 3, True, True),
        ("indexed, in parts", 1, True, False),
        ("paged", 3, True, True),
        ("paged, in parts", 3, True, False),
    ],
)
def test_kvcache_rotates_appends_and_attends(place, cache, tokens, causal, interleaved):
    pages, page_size, table, argument = CACHES[cache]
    table, lengths, angles = torch.tensor(table), torch.tensor([15, 2]), torch.randn(32, 4)
    caches = torch.randn(2, pages, page_size, 2, 16)
    q, (k, v) = torch.randn(2, tokens, 4, 16), torch.randn(2, 2, tokens, 2, 16)
    options = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "cache_seqlens": lengths}
    if argument:
        options[argument] = table if argument == "block_table" else table[:, 0]
    options |= {"causal": causal, "rotary_interleaved": interleaved, "return_softmax_lse": True}
    ours = caches.to(place, copy=True)
    out, lse = flash_attn_with_kvcache(
        q.to(place), *ours, k.to(place), v.to(place), **on(place, options)
    )

    for sample, length in enumerate(lengths.tolist()):
        positions = torch.arange(length, length + tokens)
        new = torch.stack([rotated(k[sample], positions, angles, interleaved), v[sample]])
        caches[:, table[sample, positions // page_size], positions % page_size] = new
        query = rotated(q[sample], positions if causal else [length] * tokens, angles, interleaved)
        seen = caches[:, table[sample]].flatten(1, 2)[:, : length + tokens]
        expected = formula(query, *seen, causal=causal)
        assert_close(out[sample], expected[0])
        assert_close(lse[sample], expected[1])
    assert_close(ours, caches)


def test_kvcache_with_left_padding_and_one_length_for_all(place):
    q, (k, v) = torch.randn(2, 2, 4, 16), torch.randn(2, 2, 24, 2, 16)
    padding = torch.tensor([0, 5])
    inputs = (x.to(place) for x in (q, k, v))
    out = flash_attn_with_kvcache(
        *inputs, cache_seqlens=20, cache_leftpad=padding.to(place), causal=True
    )
    for sample, start in enumerate(padding):
        keys = sample, slice(start, 20)
        assert_close(out[sample], formula(q[sample], k[keys], v[keys], causal=True)[0])


@pytest.mark.parametrize(("length", "page"), [(32, 1), (-1, 1), (16, -1), (16, 4)])
def test_a_token_with_no_place_is_not_written(place, launches, length, page):
    caches = torch.zeros(2, 4, 16, 1, 16, device=place)
    q, k, v = torch.randn(3, 2, 1, 1, 16, device=place)
    options = {
        "cache_seqlens": torch.tensor([0, length], device=place),
        "block_table": torch.tensor([[2, 3], [0, page]], device=place),
    }
    try:
        out = flash_attn_with_kvcache(q, *caches, k, v, **options)
    except ValueError:
        assert not launches and not caches.any()
    else:
        assert launches and out[1].isnan().all() and not caches[:, [0, 1, 3]].any()
        assert_close(out[0], v[0])


def test_repeated_steps_replay_a_plan_that_appends_once(device, plan_recorded):
    caches, expected = torch.zeros(2, 2, 2, 32, 2, 16)
    caches = caches.to(device)
    for length in range(5):
        q, k, v = torch.randn(3, 2, 1, 2, 16)
        expected[:, :, length] = torch.stack([k, v])[:, :, 0]
        lengths = torch.full([2], length, device=device)
        out = decode_step(
            q.to(device).requires_grad_(), caches, k.to(device), v.to(device), lengths
        )
        assert not out.requires_grad and torch.equal(caches.cpu(), expected)
        assert_close(out[1], formula(q[1], *expected[:, 1, : length + 1])[0])


def test_varlen_reads_pages_of_any_multiple_of_16(place):
    q, (k, v) = torch.randn(3, 2, 16), torch.randn(2, 3, 48, 2, 16)
    inputs = q, k, v, torch.tensor([0, 3]), torch.tensor([0, 70])
    table = torch.tensor([[2, 0]], device=place)
    out = flash_attn_varlen_func(*(x.to(place) for x in inputs), 3, 70, block_table=table)
    assert_close(out, formula(q, *(x[[2, 0]].flatten(0, 1)[:70] for x in (k, v)))[0])


def decode_step(q, caches, k, v, lengths):
    return flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, causal=True)


def test_kvcache_compiles_whole(device, triton_ran):
    q, k, v = torch.randn(3, 2, 1, 2, 16, device=device)
    caches, lengths = torch.randn(2, 2, 20, 2, 16, device=device), torch.tensor([3, 9]).to(device)
    eager, compiled = ([x.clone() for x in caches] for _ in range(2))
    step = torch.compile(decode_step, fullgraph=True, backend="aot_eager")
    assert torch.equal(step(q, compiled, k, v, lengths), decode_step(q, eager, k, v, lengths))
    assert all(map(torch.equal, compiled, eager)) and torch.equal(compiled[1][1, 9], v[1, 0])


@pytest.mark.gpu
def test_one_graph_decodes_every_step(triton_ran):
    q, k, v = torch.randn(3, 2, 1, 2, 16, device="cuda")
    eager = torch.randn(2, 2, 20, 2, 16, device="cuda")
    replayed, lengths = eager.clone(), torch.tensor([3, 9], device="cuda")
    decode_step(q, eager, k, v, lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = decode_step(q, replayed, k, v, lengths)
    for _ in range(3):
        graph.replay()
        assert torch.equal(out, decode_step(q, eager, k, v, lengths))
        lengths += 1
        k.normal_()


X = torch.zeros(1, 4, 2, 16)
ONE = torch.tensor([0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flash_attn_func(X, X, X, 0.1, return_attn_probs=True), "never formed"),
        (lambda: flash_attn_func(X[0], X, X), r"q must be \[batch, length, heads"),
        (lambda: flash_attn.flash_attn_qkvpacked_func(X), r"qkv must be \[..., 3,"),
        (lambda: flash_attn_with_kvcache(X, X, X, X, X), "cache_seqlens"),
        (lambda: flash_attn_with_kvcache(X, X, X, X, cache_seqlens=0), "all of k, v"),
        (lambda: flash_attn_with_kvcache(X, X, X, X.half(), X, cache_seqlens=0), "cache's dtype"),
        (lambda: flash_attn_with_kvcache(X, X, X, X, X, X[0, 0], cache_seqlens=0), "go together"),
        (lambda: flash_attn_with_kvcache(X, X, X, block_table=ONE, cache_leftpad=ONE), "neither"),
    ],
)
def test_what_cannot_be_honoured_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_every_form_ends_with_the_same_options_and_defaults():
    defaults = {
        "dropout_p": 0.0,
        "softmax_scale": None,
        "causal": False,
        "window_size": (-1, -1),
        "softcap": 0.0,
        "alibi_slopes": None,
        "deterministic": False,
        "return_attn_probs": False,
    }
    for varlen, packing in itertools.product(("", "varlen_"), ("", "kvpacked_", "qkvpacked_")):
        function = getattr(flash_attn, f"flash_attn_{varlen}{packing}func")
        parameters = inspect.signature(function).parameters.values()
        optional = [(p.name, p.default) for p in parameters if p.default is not p.empty]
        assert optional[: len(defaults)] == list(defaults.items())
