"""The output projection fused with cross-entropy and with the smoothed KL divergence."""

import itertools
import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fusedformer as ff
from fusedformer.kernels.accuracy import compare, require
from fusedformer.kernels.loss import chunks
from fusedformer.kernels.offline.compiler import compile_for, dry_run
from fusedformer.kernels.reference import loss as reference
from fusedformer.kernels.tiles import Tiles, forced
from tests.kernels.rows.support import DTYPES, check_loss, dtypes, layouts, leaf, loss_pair

both = pytest.mark.parametrize("divergence", [False, True], ids=["cross-entropy", "kl"])
REDUCTIONS = ["mean", "sum", "none"]


def operands(device, rows=(2, 5), features=8, classes=37, dtype=torch.float32):
    target = torch.randint(classes, rows, device=device)
    target.view(-1)[1::4] = 0
    return {
        "hidden": leaf(device, *rows, features, dtype=dtype),
        "weight": leaf(device, classes, features, dtype=dtype, scale=0.5),
        "bias": leaf(device, classes, dtype=dtype),
        "target": target,
    }


def gradients(loss, inputs):
    return torch.autograd.grad(loss, [x for x in inputs.values() if x.requires_grad])


@both
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_matches_the_oracle_on_real_tiles(device, poison, divergence, dtype, reduction):
    inputs = operands(device, (3, 6), classes=65, dtype=dtype)
    check_loss(inputs, divergence, smoothing=0.1, reduction=reduction, chunk_rows=10)


@both
@pytest.mark.parametrize("classes", [8192, 20001])
def test_large_vocabularies(device, poison, divergence, classes):
    check_loss(operands(device, (3,), classes=classes), divergence, smoothing=0.1)


@st.composite
def cases(draw):
    classes, divergence = draw(st.integers(3, 50)), draw(st.booleans())
    options = {
        "divergence": divergence,
        "ignored": draw(st.sampled_from([0, classes - 1] + [-100, 2**40] * (not divergence))),
        "smoothing": draw(st.sampled_from([0.0, 0.1, 1.0])),
        "reduction": draw(st.sampled_from(REDUCTIONS)),
        "chunk_rows": draw(st.sampled_from([None, 4, 7])),
    }
    rows, features = draw(st.lists(st.integers(1, 4), max_size=2)), draw(st.integers(1, 12))
    shapes = {"hidden": (*rows, features), "weight": (classes, features), "bias": (classes,)}
    names = ["hidden", "weight"] + ["bias"] * draw(st.booleans())
    looks = {name: (shapes[name], draw(layouts), draw(st.integers(0, 3)) > 0) for name in names}
    return looks, draw(dtypes), options


def check_case(device, case):
    looks, dtype, options = case
    torch.manual_seed(1)
    inputs = {
        name: leaf(device, *shape, dtype=dtype, layout=layout, scale=0.7).requires_grad_(learned)
        for name, (shape, layout, learned) in looks.items()
    }
    rows, classes = inputs["hidden"].shape[:-1], inputs["weight"].shape[0]
    pairs = torch.randint(classes, (rows.numel(), 2), device=device)
    pairs[0], pairs[1::3] = 1, options["ignored"]
    inputs["target"] = pairs[:, 0].view(rows)
    with forced({"softmax_loss": Tiles(8, 16, 1, 1)}):
        check_loss(inputs, **options)


@settings(max_examples=25)
@given(cases())
def test_random_shapes_strides_and_options(device, poison, case):
    check_case(device, case)


@pytest.mark.slow
@settings(max_examples=150)
@given(cases())
def test_many_random_shapes_strides_and_options(device, poison, case):
    check_case(device, case)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_every_subset_of_gradients(device, poison, reduction):
    inputs = operands(device, (4,), classes=9)
    for learned in itertools.product((False, True), repeat=3):
        for name, flag in zip(("hidden", "weight", "bias"), learned, strict=True):
            inputs[name].requires_grad_(flag)
        check_loss(inputs, reduction=reduction)


@pytest.mark.usefixtures("triton_ran")
def test_the_smoothed_target_by_hand(device):
    """Five equal logits; the target is 0.6 on the label and 0.4 / 3 on three other classes."""
    expected = 0.6 * math.log(0.6 * 5) + 0.4 * math.log(0.4 / 3 * 5)
    for where in {device, torch.device("cpu")}:
        hidden, weight = torch.zeros(3, 2, device=where), torch.zeros(5, 2, device=where)
        bias = torch.zeros(5, device=where, requires_grad=True)
        target = torch.tensor([2, 0, 0], device=where, dtype=torch.int32)
        for loss in loss_pair(True, 0, 0.4, "mean"):
            value = loss(hidden, weight, target, bias)
            assert value.item() == pytest.approx(expected)
            wanted = [0.2, 0.2 - 0.4 / 3, -0.4, 0.2 - 0.4 / 3, 0.2 - 0.4 / 3]
            assert torch.autograd.grad(value, bias)[0].tolist() == pytest.approx(wanted, abs=1e-6)


OPTIONS = {
    "cap": {"softcap": 1.5},
    "scale": {"logit_scale": 0.3},
    "z-loss": {"z_loss": 0.2},
    "weights": {"class_weight": True},
    "smoothed weights": {"class_weight": True, "label_smoothing": 0.2},
    "all": {
        "softcap": 4.0,
        "logit_scale": 1.7,
        "z_loss": 0.05,
        "class_weight": True,
        "label_smoothing": 0.2,
    },
}


def with_options(options, device, **more):
    """The loss in chunks of 4 rows, and its formula. Class 0 is ignored, and class 5 weighs 0."""
    options = {**options, "ignore_index": 0, **more}
    if "class_weight" in options:
        options["class_weight"] = 30 * torch.rand(37, device=device)
        options["class_weight"][5] = 0.0
    chunked = partial(ff.linear_cross_entropy, chunk_rows=4, **options)
    return chunked, partial(reference.linear_cross_entropy, **options)


def require_close_to_float64(loss, formula, inputs, share):
    """Each result is within `share` of its largest element."""
    exact = {n: x.double() if x.is_floating_point() else x for n, x in inputs.items()}
    found, expected = loss(**inputs), formula(**exact)
    incoming = torch.rand_like(found) / 8
    pairs = zip(
        (found, *gradients((found * incoming).sum(), inputs)),
        (expected, *gradients((expected * incoming).sum(), exact)),
        strict=True,
    )
    for actual, wanted in pairs:
        atol = share * wanted.abs().max().item()
        torch.testing.assert_close(actual.double(), wanted, rtol=0, atol=atol)


@pytest.mark.usefixtures("triton_ran")
@pytest.mark.parametrize(
    ("name", "reduction"), [*((name, "mean") for name in OPTIONS), ("all", "sum"), ("all", "none")]
)
def test_caps_scales_weights_and_z_loss(device, poison, name, reduction):
    pair = with_options(OPTIONS[name], device, reduction=reduction)
    with forced({"softmax_loss": Tiles(4, 16, 1, 1)}):
        require_close_to_float64(*pair, operands(device, (2, 3)), share=2e-6)


@pytest.mark.usefixtures("triton_ran")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_large_weights_and_z_loss_do_not_overflow_16_bits(device, dtype):
    pair = with_options(OPTIONS["all"], device, z_loss=2.0, reduction="sum")
    require_close_to_float64(*pair, operands(device, dtype=dtype), share=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_repeated_calls_with_changing_rows_and_weights(device, plan_recorded, reduction):
    """From the second call on these run from launch plans, which `launches` would switch off."""
    for rows in (3, 3, 3, 4, 9, 6, 9):
        pair = with_options(OPTIONS["all"], device, reduction=reduction)
        require_close_to_float64(*pair, operands(device, (rows,)), share=2e-6)


@pytest.mark.usefixtures("triton_ran")
@pytest.mark.parametrize("options", [{"logit_scale": 0.3}, {"softcap": 7001.0}], ids=str)
def test_a_certain_row_has_no_loss_and_no_gradient(device, options):
    """A product that is fused into a subtraction differs from its own rounded maximum."""
    hidden = leaf(device, 16, 1, shift=10_000.0, scale=1000.0)
    weight = torch.eye(4, 1, device=device)
    target = torch.zeros(16, dtype=torch.int64, device=device)
    losses = ff.linear_cross_entropy(hidden, weight, target, reduction="none", **options)
    assert not losses.any()
    assert not torch.autograd.grad(losses.sum(), hidden)[0].any()


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_compiles(name):
    loss, _ = with_options(OPTIONS[name], "meta")
    with compile_for(90) as binaries:
        loss(**operands("meta", (3,)))
    assert binaries
    assert all(binary.fits for binary in binaries)


def test_the_options_by_hand():
    hidden, weight, target = torch.ones(1, 1), torch.tensor([[0.0], [3.0]]), torch.tensor([0])
    options = {"logit_scale": 2.0, "softcap": 5.0, "z_loss": 0.1, "reduction": "sum"}
    loss = ff.linear_cross_entropy(hidden, weight, target, class_weight=weight[:, 0] + 7, **options)
    lse = math.log(1 + math.exp(5 * math.tanh(6 / 5)))
    assert loss.item() == pytest.approx(7 * (lse + 0.1 * lse**2))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("name", [*OPTIONS, "kl"])
def test_chunks_in_pytorch(launches, poison, name, reduction):
    cpu = torch.device("cpu")
    if name == "kl":
        pair = loss_pair(True, 0, 0.1, reduction, chunk_rows=4)
    else:
        pair = with_options(OPTIONS[name], cpu, reduction=reduction)
    for dtype, ulps in ((torch.float64, 16), (torch.float32, 16), (torch.bfloat16, 2)):
        inputs = operands(cpu, dtype=dtype)
        if name == "kl":
            inputs["bias"].detach()[0] = -torch.inf
        require_close_to_float64(*pair, inputs, share=ulps * torch.finfo(dtype).eps)
    assert not launches


def test_chunks_in_pytorch_bear_transforms():
    inputs = operands(torch.device("cpu"), dtype=torch.float64)
    chunked, formula = (
        lambda hidden, loss=loss: loss(**inputs | {"hidden": hidden})
        for loss in with_options(OPTIONS["all"], "cpu")
    )
    hidden = inputs["hidden"]
    assert torch.autograd.gradgradcheck(chunked, hidden, fast_mode=True)
    torch.testing.assert_close(torch.func.grad(chunked)(hidden), torch.func.grad(formula)(hidden))
    compiled = torch.compile(chunked, backend="aot_eager", fullgraph=True)
    found, expected = (gradients(loss(hidden), inputs) for loss in (compiled, formula))
    torch.testing.assert_close(found, expected)


@both
def test_large_logits(device, divergence):
    inputs = operands(device)
    inputs["bias"] = leaf(device, 37, shift=3000.0, scale=50.0)
    check_loss(inputs, divergence, smoothing=0.1)


@pytest.mark.parametrize(("divergence", "smoothing", "banned"), [(False, 0.0, 20), (True, 0.1, 1)])
def test_classes_banned_by_a_bias_of_minus_infinity(device, divergence, smoothing, banned):
    inputs = operands(device)
    inputs["bias"].detach()[:banned] = -torch.inf
    inputs["target"].clamp_(min=20)[0, 0] = 0
    with forced({"softmax_loss": Tiles(16, 16, 1, 1)}):
        check_loss(inputs, divergence, smoothing=smoothing)


@both
@pytest.mark.usefixtures("triton_ran")
def test_no_row_counts(device, divergence):
    inputs = operands(device)
    inputs["target"].zero_()
    for reduction, expected in (("sum", 0.0), ("mean", torch.nan)):
        loss = loss_pair(divergence, 0, 0.1, reduction)[0](**inputs)
        assert loss.item() == pytest.approx(expected, nan_ok=True)
        assert not any(g.any() for g in gradients(loss, inputs))


@pytest.mark.parametrize("label", [37, -1, 2**32 + 1])
def test_a_label_outside_the_vocabulary_gives_nan(device, label):
    inputs = operands(device, (3,))
    inputs["target"][1] = label
    assert ff.linear_cross_entropy(**inputs, reduction="none").isnan().tolist() == [0, 1, 0]
    loss = ff.linear_cross_entropy(**inputs)
    assert loss.isnan()
    assert gradients(loss, inputs)[1].isnan().all()


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, launches, divergence, dtype):
    def lowered(loss):
        def call(**inputs):
            with torch.autocast(
                device.type, dtype, enabled=inputs["weight"].dtype != torch.float64
            ):
                return loss(**inputs)

        return call

    inputs = operands(device, (40,))
    fused, naive = map(lowered, loss_pair(divergence, 0, 0.1, "none", chunk_rows=16))
    require(compare(fused, naive, inputs))
    assert launches[0].args[0].dtype == dtype
    loss = lowered(loss_pair(divergence, 0, 0.1, "mean")[0])(**inputs)
    assert {x.dtype for x in (loss, *gradients(loss, inputs))} == {torch.float32}


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_fp16_keeps_rare_classes_under_a_loss_scale(device, reduction):
    """Probabilities near 1e-8 are zero in fp16, and a scaled gradient of 1e6 is infinite."""
    inputs = operands(device, (4,), classes=16)
    inputs["bias"].detach()[8:] -= 16.0
    inputs["target"] %= 8
    exact = {n: x.double() if x.is_floating_point() else x for n, x in inputs.items()}
    fused, naive = loss_pair(False, -100, 0.0, reduction)
    with torch.autocast(device.type, torch.float16):
        loss = fused(**inputs)
    found, expected = (gradients(1e6 * y.sum(), inputs)[2] for y in (loss, naive(**exact)))
    torch.testing.assert_close(found, expected, rtol=0.05, atol=1e-4)


@pytest.mark.usefixtures("triton_ran")
def test_backward_twice_with_other_upstream_gradients(device):
    inputs = operands(device)
    loss = ff.linear_cross_entropy(**inputs)
    leaves = [inputs["hidden"], inputs["weight"], inputs["bias"]]
    once, again, zero = (
        torch.autograd.grad(loss * factor, leaves, retain_graph=True) for factor in (1, -3, 0)
    )
    torch.testing.assert_close(again, [-3 * g for g in once])
    assert not any(g.any() for g in zero)
    torch.testing.assert_close(torch.autograd.grad(2 * loss, leaves), [2 * g for g in once])


def test_a_later_step_leaves_the_gradients_of_earlier_ones_alone(device):
    """They are the tensors that the forward pass made, also once it runs from a launch plan."""
    inputs = operands(device)
    steps = [gradients(ff.linear_cross_entropy(**inputs) * 2**step, inputs) for step in range(4)]
    for step, found in enumerate(steps):
        torch.testing.assert_close(found, [g * 2**step for g in steps[0]], rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("rows", "dtype"), [(48, torch.bfloat16), (49, torch.float32)], ids=str)
def test_a_large_bf16_gradient_is_rounded_by_few_chunks_only(
    device, launches, monkeypatch, reduction, rows, dtype
):
    monkeypatch.setattr(chunks, "_KERNEL_CHUNK_BYTES", 1000)
    check_loss(operands(device, (rows,), dtype=torch.bfloat16), reduction=reduction, chunk_rows=4)
    sums = next(launch.args[0] for launch in launches if launch.name == "scale_gradients")
    assert [each.dtype for each in sums] == [dtype, dtype, torch.float32]


class Watch(TorchDispatchMode):
    """Counts matrix products, and finds the largest tensor."""

    products = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        self.products += function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
        if isinstance(out, torch.Tensor):
            self.largest = max(self.largest, out.untyped_storage().nbytes())
        return out


@both
def test_the_logits_are_never_all_held_and_nothing_syncs(divergence):
    """A batch of Transformer-base has 1.85 GB of bf16 logits. Reading a meta tensor would raise."""
    shapes = {"hidden": (25000, 512), "weight": (37000, 512), "bias": (37000,)}
    inputs = {
        name: torch.empty(shape, device="meta", dtype=torch.bfloat16, requires_grad=True)
        for name, shape in shapes.items()
    }
    inputs["target"] = torch.empty(25000, device="meta", dtype=torch.int64)
    loss = loss_pair(divergence, 0, 0.1, "mean")[0]
    with dry_run() as launches, Watch() as training:
        loss(**inputs).backward()
    count = sum(launch.name == "softmax_loss" for launch in launches)
    assert (count, training.products) == (7, 21)
    assert training.largest <= 256 * 2**20
    with dry_run(), torch.no_grad(), Watch() as evaluation:
        loss(**inputs)
    assert evaluation.products == count


@both
def test_the_cpu_never_holds_all_the_logits(divergence):
    inputs = operands(torch.device("cpu"), (4096,), features=2, classes=4096)
    with Watch() as watch:
        loss_pair(divergence, 0, 0.1, "mean")[0](**inputs).backward()
    assert (watch.largest, watch.products) == (16 * 2**20, 3 * 4)


@pytest.mark.gpu
def test_chunks_accumulate_in_fp32_on_cublas(device):
    check_loss(operands(device, (3000,), 64, 257, torch.bfloat16), chunk_rows=32)


@pytest.mark.gpu
def test_a_step_holds_the_weights_gradient_only_once(device):
    inputs = operands(device, (8,), 256, 2048)
    for _ in range(3):  # Also once cuBLAS has its workspace, and from launch plans.
        inputs["weight"].grad = None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ff.linear_cross_entropy(**inputs).backward()
    assert torch.cuda.max_memory_allocated() - before < 1.1 * inputs["weight"].nbytes


def test_one_chunk_on_the_cpu_is_pytorchs_own_loss(launches):
    inputs = operands(torch.device("cpu"), (6,))
    logits = F.linear(inputs["hidden"], inputs["weight"], inputs["bias"])
    options = {"ignore_index": 0, "label_smoothing": 0.2}
    expected = F.cross_entropy(logits, inputs["target"], **options)
    assert torch.equal(ff.linear_cross_entropy(**inputs, **options), expected)
    assert not launches


H, W, T = torch.zeros(3, 4), torch.zeros(5, 4), torch.arange(3)
entropy, kl = ff.linear_cross_entropy, ff.linear_smoothed_kl


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: entropy(H, W.t(), T), ValueError, r"as in nn.Linear, got \[3, 4\] and \[4, 5\]"),
        (lambda: entropy(H, W, T[:2]), ValueError, r"one class per row.*\[3\], got \[2\]"),
        (lambda: entropy(H, W, T.float()), TypeError, r"target.long\(\)"),
        (lambda: entropy(H, W, T + 3), ValueError, "classes 0 to 4.*got 5"),
        (lambda: entropy(H, W, T.to("meta")), ValueError, r"target.to\('cpu'\)"),
        (lambda: entropy(H, W, T, H[0]), ValueError, r"bias must have shape \[5\]"),
        (lambda: entropy(H, W.half(), T), TypeError, "torch.autocast"),
        (lambda: entropy(H, W, T, reduction="avg"), ValueError, "'none', got 'avg'"),
        (lambda: entropy(H, W, T, label_smoothing=2), ValueError, "between 0 and 1, got 2"),
        (lambda: entropy(H, W, T, chunk_rows=0), ValueError, "chunk_rows must be positive"),
        (lambda: entropy(H, W, T, softcap=0), ValueError, "softcap must be a positive"),
        (lambda: entropy(H, W, T, logit_scale=-1), ValueError, "logit_scale must be a positive"),
        (lambda: entropy(H, W, T, z_loss=math.nan), ValueError, "z_loss must be a positive"),
        (lambda: entropy(H, W, T, class_weight=H[0]), ValueError, r"class_weight must .* \[5\]"),
        (lambda: entropy(H, W, T, class_weight=leaf("cpu", 5)), ValueError, "Detach it"),
        (lambda: kl(H, W, T, padding_idx=-100, smoothing=0.1), ValueError, "0 to 4, got -100"),
        (lambda: kl(H, W[:2], T % 2, padding_idx=0, smoothing=0.1), ValueError, "smoothing=0"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
