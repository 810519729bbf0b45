"""`ff.MultiheadAttention`, and swapping torch.nn's attention, layers and stacks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedformer as ff
from fusedformer import FallbackWarning
from fusedformer.kernels.offline.compiler import dry_run
from tests.support import simulator
from tests.transformer.swap.helpers import assert_same, assert_same_step, ran, randomise, twins

pytestmark = pytest.mark.filterwarnings(
    "ignore:Support for mismatched", "ignore:The PyTorch API of nested", "ignore:enable_nested"
)
# With equal batch and heads, a mask on the wrong axis gives wrong values instead of an error.
B, H, L, S, E = 2, 2, 5, 7, 16


def masks(kind, device):
    pairs = torch.rand(B * H, L, S, device=device) < 0.3
    pairs[..., 0] = False
    padding = torch.arange(S, device=device) >= torch.tensor([[S], [4]], device=device)

    def added(hidden):
        return torch.randn(hidden.shape, device=device).masked_fill(hidden, -torch.inf)

    future = torch.ones(L, S, dtype=torch.bool, device=device).triu(1)
    return {
        "none": {},
        "per head": {"attn_mask": pairs},
        "bool, bool": {"attn_mask": pairs[0], "key_padding_mask": padding},
        "float, bool": {"attn_mask": added(pairs[0]), "key_padding_mask": padding},
        "float, float": {"attn_mask": added(pairs), "key_padding_mask": added(padding)},
        "hint": {"attn_mask": future, "is_causal": True},
        "unused hint": {"attn_mask": pairs[0], "key_padding_mask": padding, "is_causal": True},
    }[kind]


@pytest.mark.parametrize(
    ("options", "mask"),
    [
        ({}, "none"),
        ({}, "per head"),
        ({"batch_first": True}, "bool, bool"),
        ({"bias": False}, "float, bool"),
        ({"kdim": 6, "vdim": 10}, "float, float"),
        ({"add_bias_kv": True}, "bool, bool"),
        ({"add_zero_attn": True, "add_bias_kv": True, "batch_first": True}, "float, float"),
        ({"add_zero_attn": True}, "hint"),
        ({}, "unused hint"),
    ],
)
def test_multihead_options(options, mask, device, launches):
    module = randomise(nn.MultiheadAttention(E, H, device=device, **options))
    original, swapped, _ = twins(module)
    shapes = ((L, E), (S, module.kdim), (S, module.vdim))
    q, k, v = (torch.randn(length, B, width, device=device) for length, width in shapes)
    if module.batch_first:
        q, k = q.transpose(0, 1), k.transpose(0, 1)
        v = k
    given = masks(mask, device)
    assert_same_step(swapped, original, lambda m: m(q, k, v, need_weights=False, **given)[0])
    assert ran(launches) == {"attention"}


def test_unbatched_self_attention_with_the_same_keys(device, launches):
    original = randomise(nn.MultiheadAttention(E, H, dropout=0.5, device=device)).eval()
    ours = ff.MultiheadAttention(E, H, dropout=0.5, device=device, rope=None).eval()
    ours.load_state_dict(original.state_dict())
    x, padding = torch.randn(L, E, device=device), torch.arange(L, device=device) > 2

    def run(module):
        return module(x, x, x, padding, need_weights=False)[0]

    assert_same_step(ours, original, run)
    assert ran(launches) == {"attention"}
    assert not torch.allclose(run(ours.train()), run(original))


def test_asking_for_weights_gives_them_and_warns(device):
    original, swapped, _ = twins(nn.MultiheadAttention(E, H, device=device))
    x = torch.randn(L, B, E, device=device)
    with pytest.warns(FallbackWarning, match="need_weights=False"):
        assert_same(swapped(x, x, x), original(x, x, x))


@pytest.mark.filterwarnings("ignore::fusedformer.FallbackWarning")
@pytest.mark.parametrize("need_weights", [False, True])
def test_rope_rotates_queries_and_keys(need_weights, device, launches):
    rotary = ff.RotaryEmbedding(4, interleaved=True)
    module = randomise(ff.MultiheadAttention(E, H, batch_first=True, rope=rotary).to(device))
    assert module.state_dict().keys() == nn.MultiheadAttention(E, H).state_dict().keys()
    x, memory = torch.randn(B, L, E, device=device), torch.randn(B, S, E, device=device)
    given = masks("bool, bool", device)
    out, weights = module(x, memory, memory, need_weights=need_weights, **given)
    assert launches

    def heads(x, index):
        x = F.linear(x, module.in_proj_weight, module.in_proj_bias).chunk(3, -1)[index]
        return x.unflatten(-1, (H, -1)).transpose(1, 2)

    def rotated(x):
        angles = torch.arange(x.shape[2])[:, None] * 10000 ** -torch.tensor([0, 0.5])
        turns = torch.polar(torch.ones_like(angles), angles).to(device)
        pairs = torch.view_as_complex(x[..., :4].unflatten(-1, (2, 2)).contiguous())
        return torch.cat([torch.view_as_real(pairs * turns).flatten(-2), x[..., 4:]], -1)

    scores = rotated(heads(x, 0)) @ rotated(heads(memory, 1)).mT * 8**-0.5
    hidden = given["attn_mask"] | given["key_padding_mask"][:, None, None]
    expected = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    assert_same(out, module.out_proj((expected @ heads(memory, 2)).transpose(1, 2).flatten(2)))
    assert_same(weights, expected.mean(1) if need_weights else None)


def test_rope_survives_the_stock_layers_fast_paths():
    layer = nn.TransformerEncoderLayer(E, H, 32, dropout=0.0, batch_first=True)
    layer.self_attn = ff.MultiheadAttention(E, H, batch_first=True, rope=True)
    stack = nn.TransformerEncoder(layer, 1)
    x, padding = torch.randn(B, S, E), masks("bool, bool", "cpu")["key_padding_mask"]
    expected = stack(x, src_key_padding_mask=padding)
    with torch.no_grad():
        assert_same(stack.eval()(x, src_key_padding_mask=padding)[~padding], expected[~padding])


def test_bad_arguments_say_what_is_expected(device):
    module = ff.MultiheadAttention(E, H, device=device)
    x = torch.randn(L, B, E, device=device)
    for arguments, message in (
        ({"key": x[:, :1], "value": x[:, :1]}, "batch_first"),
        ({"attn_mask": x[:, 0] > 0}, r"attn_mask must .* \[5, 5\]"),
        ({"key_padding_mask": torch.ones(B, L, dtype=torch.int64)}, "bool .* or float"),
        ({"is_causal": True}, "no attn_mask"),
    ):
        with pytest.raises(RuntimeError, match=message):
            module(**{"query": x, "key": x, "value": x, "need_weights": False, **arguments})
    with pytest.raises(ValueError, match=r"RotaryEmbedding\(8\)"):
        ff.MultiheadAttention(E, H, rope=ff.RotaryEmbedding(16))


def test_two_masks_are_never_merged():
    class Largest(torch.utils._python_dispatch.TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor):
                self.elements = max(self.elements, out.untyped_storage().nbytes() // out.itemsize)
            return out

    with torch.device("meta"):
        stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(E, H, 32, batch_first=True), 1)
        x, future = torch.empty(4, 1024, E), torch.empty(1024, 1024, dtype=torch.bool)
        padding = torch.empty(4, 1024, dtype=torch.bool)
    ff.swap(stack)
    with dry_run(), Largest() as largest:
        stack(x, future, padding)
    assert largest.elements == future.numel()


@pytest.mark.parametrize(
    "options",
    [{"batch_first": True}, {"norm_first": True, "activation": "gelu", "bias": False}],
    ids=["post-norm", "pre-norm"],
)
def test_transformer_trains_alike(options, device, launches):
    model = nn.Transformer(E, H, 1, 1, 32, dropout=0.0, device=device, **options)
    original, swapped, report = twins(randomise(model), strict=True)
    assert not report.skipped
    source, target = torch.randn(B, S, E, device=device), torch.randn(B, L, E, device=device)
    if not model.batch_first:
        source, target = source.transpose(0, 1), target.transpose(0, 1)
    padding = masks("bool, bool", device)["key_padding_mask"]
    given = {
        "tgt_mask": nn.Transformer.generate_square_subsequent_mask(L, device),
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
    }
    assert_same_step(swapped, original, lambda m: m(source, target, **given))
    assert ran(launches) == {"attention", "norm"} | ({"activation"} if model.batch_first else set())


@pytest.mark.parametrize(
    ("options", "kernels"),
    [
        ({}, {"attention", "norm", "activation"}),
        ({"blocks": False, "norm": False}, {"attention"}),
        ({"blocks": False, "attention": False}, {"norm"}),
    ],
)
@pytest.mark.parametrize("padded", [False, True])
def test_inference_fast_paths_reach_the_kernels(options, kernels, padded, device, launches):
    if padded and simulator.is_active():
        pytest.skip("the simulator has no twin of ATen's kernels for nested tensors")
    if device.type == "cuda":
        kernels = kernels - {"activation"}  # The ReLU goes into the GEMM's epilogue.
    layer = nn.TransformerEncoderLayer(E, H, 32, batch_first=True, device=device)
    stack = nn.TransformerEncoder(layer, 1, nn.LayerNorm(E, device=device))
    original, swapped, _ = twins(randomise(stack).eval(), **options)
    x = torch.randn(B, S, E, device=device)
    padding = masks("bool, bool", device)["key_padding_mask"] if padded else None
    with torch.no_grad():  # At padded positions too, where PyTorch's stack writes zeros.
        assert_same(swapped(x, None, padding), original(x, None, padding))
    assert ran(launches) == kernels and len(launches) > ("norm" in kernels)


def test_every_dropout_of_a_layer_is_where_it_was(device):
    layer = randomise(nn.TransformerDecoderLayer(E, H, 32, dropout=0.0, device=device))
    x = torch.randn(2, 1, E, device=device)
    for name in ("dropout", "dropout1", "dropout2", "dropout3"):
        original, swapped, _ = twins(layer, attention=False)
        getattr(original, name).p = getattr(swapped, name).p = 1.0
        assert_same(swapped(x, x), original(x, x))
        original.dropout.p = original.dropout1.p = original.dropout2.p = original.dropout3.p = 0.0


def test_subclasses_keep_their_own_code(device, launches):
    class Doubled(nn.MultiheadAttention):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)[0], None

    class Gated(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return super()._ff_block(x) * x.sigmoid()

    model = nn.ModuleList([Doubled(E, H), Gated(E, H, 32, dropout=0.0)]).to(device)
    original, swapped, report = twins(model)
    assert "`forward`" in report.skipped["0"] and "`_ff_block`" in report.skipped["1"]
    x = torch.randn(L, 1, E, device=device)
    assert_same(swapped[1](x), original[1](x))
    assert ran(launches) == {"attention", "norm"}
