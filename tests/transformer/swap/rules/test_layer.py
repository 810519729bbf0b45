"""Fusions across the children of a layer: residual + norm, projections, and q/k norm + RoPE."""

import copy
import gc
import importlib.util
import pickle
import weakref

import pytest
import torch
from torch import nn

import fusedformer as ff
from fusedformer.transformer.modules import recompute
from tests.transformer.swap.families import batch, build
from tests.transformer.swap.helpers import assert_same, assert_same_step, randomise, step, twins

LAYER, ATTENTION = "model.layers.0", "model.layers.0.self_attn"


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Small tensors join their projections, and large ones are recomputed."""
    if request.param == "large":
        monkeypatch.setattr(recompute, "SMALLEST_BYTES", 0)
    return request.param


def qwen(device):
    original, swapped, report = twins(build("qwen3", "sdpa").to(device).train())
    inputs = batch("qwen3", device, padded=False)
    return original, swapped, report, lambda model: model(**inputs, use_cache=False).logits


def count(launches, *words):
    return sum(all(word in launch.name for word in words) for launch in launches)


def fused_ropes(launches):
    return count(launches, "norm", "rope")


def products(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    found = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    return sum(not is_nested(event, found) for event in found)


def is_nested(event, others):
    """On the simulated GPU, each op runs its CPU twin inside itself."""
    parent = event.cpu_parent
    return parent is not None and (parent in others or is_nested(parent, others))


def test_a_qwen3_layer(device, launches, size):
    original, swapped, report, run = qwen(device)
    assert report.swapped[LAYER] == "residual + norm"
    assert report.swapped[ATTENTION].endswith("q/k norm + RoPE, joined projections")
    assert_same_step(swapped, original, run)
    assert fused_ropes(launches) == (3 if size == "large" else 2)
    # Small: q, k and v in one, gate and up in one. Large: what is recomputed takes no product.
    expected = products(lambda: step(original, run)) - (9 if size == "small" else 0)
    assert products(lambda: step(swapped, run)) == expected


def kept_inputs(model, run):
    """How many calls of `F.linear` have an input that outlives the forward pass."""
    storages = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is nn.functional.linear:
                storages.append(weakref.ref(args[0].untyped_storage()))
            return func(*args, **(kwargs or {}))

    with Watch():
        out = run(model)
    assert out.requires_grad
    gc.collect()
    return sum(storage() is not None for storage in storages)


def adapted(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)
    model.get_input_embeddings().requires_grad_(True)


@pytest.mark.parametrize("change", [lambda model: None, adapted], ids=["plain", "LoRA"])
@pytest.mark.slow
def test_of_the_inputs_of_linear_layers_few_are_kept(device, change, monkeypatch):
    monkeypatch.setattr(recompute, "SMALLEST_BYTES", 0)
    original, swapped, _, run = qwen(device)
    change(original), change(swapped)
    assert_same_step(swapped, original, run)
    # Those of q, k, v, gate, up and down go. An adapter is a second reader of each.
    gone = 12 if change is adapted else 6
    assert kept_inputs(swapped, run) == kept_inputs(original, run) - gone


def hook(name):
    def change(model):
        module = model.get_submodule(f"{LAYER}.{name}")
        module.register_forward_pre_hook(lambda module, args: (args[0] + 0.1,))
        module.register_forward_hook(lambda module, args, out: out.view(-1).view_as(out) * 1.5)

    return change


def setting(path, name, value):
    return lambda model: setattr(model.get_submodule(f"{LAYER}.{path}"), name, value())


EDITS = {
    "a hook on k's norm": (hook("self_attn.k_norm"), False),
    "a hook on a projection": (hook("self_attn.k_proj"), True),
    "a hook on the second norm": (hook("post_attention_layernorm"), True),
    "one other eps": (setting("self_attn.q_norm", "variance_epsilon", lambda: 0.5), False),
    "another norm": (setting("self_attn", "q_norm", nn.Tanh), False),
    "a function for a norm": (
        lambda model: vars(model.model.layers[0]).update(post_attention_layernorm=torch.sin),
        True,
    ),
    "a frozen projection": (
        lambda model: model.get_submodule(ATTENTION).k_proj.requires_grad_(False),
        True,
    ),
    "checkpointing": (lambda model: model.gradient_checkpointing_enable(), True),
    "reentrant checkpointing": (
        lambda model: model.gradient_checkpointing_enable(
            gradient_checkpointing_kwargs={"use_reentrant": True}
        ),
        True,
    ),
}


@pytest.mark.parametrize(("edit", "fuses"), EDITS.values(), ids=EDITS)
@pytest.mark.filterwarnings("ignore::fusedformer.FallbackWarning")
def test_after_an_edit(device, launches, size, edit, fuses):
    original, swapped, _, run = qwen(device)
    edit(original), edit(swapped)
    assert_same_step(swapped, original, run)
    assert bool(fused_ropes(launches)) == fuses and count(launches, "attention")


def test_children_that_do_more_than_their_forward_are_called(monkeypatch):
    swapped, calls = twins(build("vit").eval())[1], []
    mlp = next(module for name, module in swapped.named_modules() if name.endswith(".mlp"))
    call = nn.Module.__call__
    monkeypatch.setattr(
        nn.Module, "__call__", lambda m, *a, **k: calls.append(m) or call(m, *a, **k)
    )
    swapped(**batch("vit", "cpu"))
    assert mlp in calls


@pytest.mark.parametrize("chunk", [0, 2])
def test_bert_s_feed_forward_chunks(device, launches, chunk):
    original, swapped, _ = twins(build("bert", chunk_size_feed_forward=chunk).to(device))
    lengths, inputs = [], batch("bert", device)
    wide = swapped.bert.encoder.layer[0].intermediate
    wide.register_forward_hook(lambda module, args, out: lengths.append(out.size(1)))
    assert_same_step(swapped, original, lambda model: model(**inputs).logits)
    assert lengths == ([2, 2, 2] if chunk else [6]) and count(launches, "norm")


def test_a_patched_rotation_gets_the_norms_first(device, launches, monkeypatch):
    original, swapped, _, run = qwen(device)
    home = importlib.import_module(type(original).__module__)
    monkeypatch.setattr(home, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q.exp(), k + 1))
    with pytest.warns(ff.FallbackWarning):
        assert_same_step(swapped, original, run)
    assert not fused_ropes(launches)


def test_under_autocast(device, launches, size):
    original, swapped, _, run = qwen(device)
    exact = step(original, run)

    def error(model):
        out, gradients = step(model, torch.autocast(device.type, torch.bfloat16)(run))
        pairs = zip([out, *gradients.values()], [exact[0], *exact[1].values()], strict=True)
        return sum(float((a - b).norm() / b.norm()) for a, b in pairs)

    assert error(swapped) <= 2 * error(original) and fused_ropes(launches)


def test_copies_and_pickles_fuse_too(device, launches):
    original, swapped, _, run = qwen(device)
    for clone in (copy.deepcopy(swapped), pickle.loads(pickle.dumps(swapped))):
        assert_same(run(clone), run(original))
    assert fused_ropes(launches) == 2


@pytest.mark.slow
def test_the_compiler_gets_the_original_statements(device, launches):
    original, swapped, _, run = qwen(device)
    compiled = torch.compile(swapped, fullgraph=True, backend="aot_eager")
    assert_same(step(compiled, run)[0], step(original, run)[0])
    assert_same(*([p.grad for p in model.parameters()] for model in (swapped, original)))
    assert count(launches, "attention") and not fused_ropes(launches)


SOURCE = """
import torch
import torch.nn.functional as F
from torch import nn

def apply_rotary_pos_emb(q, k, cos, sin):
    def rotate(x):
        a, b = x.chunk(2, dim=-1)
        return x * cos.unsqueeze(1) + torch.cat((-b, a), dim=-1) * sin.unsqueeze(1)
    return rotate(q), rotate(k)

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.f = (nn.Linear(8, 8) for _ in range(4))
        self.norm, self.q_norm, self.k_norm = nn.LayerNorm(8), nn.RMSNorm(4), nn.RMSNorm(4)

    def forward(self, x):
        shape, cos, sin = (2, 4, 2, 4), x[..., :4].detach().cos(), x[..., 4:].detach()
        q = self.q_norm(self.q(x).view(shape)).transpose(1, 2)
        k = self.k_norm(self.k(x).view(shape)).transpose(1, 2)
        v = self.v(x).view(shape).transpose(1, 2)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        y = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = x + y
        return x + self.f(self.norm(x))
"""
ROTATE, ADD = "        q, k = apply", "x = x + y"
VARIANTS = {
    "as it is": (ADD, ADD),
    "q is read before the rotation": (ROTATE, f"        v = v + q\n{ROTATE}"),
    "q has an alias": (ROTATE, f"        v = q\n{ROTATE}"),
    "q is scaled in place": (ROTATE, f"        q *= 2\n{ROTATE}"),
    "v is scaled in place": (ROTATE, f"        v *= 2\n{ROTATE}"),
    "v is viewed": (ROTATE, f"        x = x + v.transpose(1, 2).view(-1).sum()\n{ROTATE}"),
    "q and k change places": ("emb(q, k, cos, sin)\n", "emb(k, q, cos, sin)\n"),
    "k is transposed twice": ("\n        v = self", ".transpose(2, 3)\n        v = self"),
    "the input changes on the way": ("        k = self", "        x = x * 2\n        k = self"),
    "the sum broadcasts": (ADD, "x = x + y[:1]"),
    "the sum widens its first term": (ADD, "x = x.sum(-1, keepdim=True) + y"),
    "the heads are other sizes": ("(2, 4, 2, 4)", "(-1, 4, 2, 4)"),
    "the sum has a number": (ADD, "x = (x * y) + 1"),
    "the sum has one term twice": (ADD, "x = y + y"),
    "the sum is strided": (ADD, "x = x.mT.contiguous().mT + y"),
    "the sum is changed": (ADD, f"{ADD}\n        x[0] = 0"),
    "the sum is changed first": ("x + self.f(", "x.mul_(2) + self.f("),
    "the norm is of another sum": (ADD, "y = x + y\n        x = x * y"),
    "it looks at its variables": (ADD, f"{ADD}\n        x = x * len(locals())"),
}  # fmt: skip


def load(tmp_path, source):
    path = tmp_path / "layer.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location("layer", path)
    spec.loader.exec_module(home := importlib.util.module_from_spec(spec))
    return randomise(home.Layer())


@pytest.mark.parametrize(("old", "new"), VARIANTS.values(), ids=VARIANTS)
def test_look_alikes_keep_their_results(device, launches, tmp_path, old, new):
    assert SOURCE.count(old) == 1
    original, swapped, report = twins(load(tmp_path, SOURCE.replace(old, new)).to(device))
    x = torch.randn(2, 4, 8, device=device)
    assert_same_step(swapped, original, lambda model: model(x))
    if old == new:
        assert fused_ropes(launches) and "residual + norm" in report.swapped[""]


def test_a_file_that_changed_since_it_was_imported_is_not_believed(device, launches, tmp_path):
    layer = load(tmp_path, SOURCE).to(device)
    (tmp_path / "layer.py").write_text(SOURCE.replace(ADD, "x = y + y"))
    original, swapped, report = twins(layer)
    x = torch.randn(2, 4, 8, device=device)
    assert_same_step(swapped, original, lambda model: model(x))
    assert "residual" not in report.swapped[""] and count(launches, "attention")
