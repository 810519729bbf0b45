"""The families: their plans, their counts, and that their checks can tell right from wrong."""

from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fusedformer.benchmarks.cases import attention_check, suite
from fusedformer.benchmarks.cases.attention_check import check_attention
from fusedformer.benchmarks.cases.configurations import main_configurations
from fusedformer.benchmarks.cases.reference import LARGE_GPT, build_model
from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.benchmarks.core.device import Cpu
from fusedformer.benchmarks.core.spec import Candidate
from fusedformer.benchmarks.peers.attention import naive
from fusedformer.benchmarks.peers.setting import Setting
from fusedformer.benchmarks.run.trial import Trial, TrialSpec
from fusedformer.kernels.offline.compiler import dry_run
from fusedformer.kernels.rope.tables import tables_at
from fusedformer.kernels.runtime.fallback import observe_routes
from fusedformer.kernels.runtime.launch import record_launches
from fusedformer.transformer.training.recipe import PRESETS
from tests.benchmarks.support import build, tiny

CPU = torch.device("cpu")


ATTENTION = [family.name for family in suite.select(["A"])]


def step_of(workload, name, stage):
    return workload.start(workload.candidate(name), stage)


def test_there_is_a_family_for_every_target():
    assert " ".join(family.id for family in FAMILIES.values()) == (
        "A1 A2 A3 A4 A5 A6 A7 A8 A9 A10 A11 A12 N1 N2 R1 R2 F1 F2 L1 H1 H2 H3 P1 M1 M2 M3 M4 M5"
    )
    for name in ("standard", "full"):
        assert {case.family for case in suite.plan(suite.select([]), name)} == set(FAMILIES)


def test_families_are_chosen_by_id_name_or_letter():
    chosen = suite.select(["a7,rope", "N", "A7"])
    assert [family.id for family in chosen] == ["A7", "R1", "N1", "N2"]


def test_odd_sizes_follow_the_seed_and_not_the_selection():
    def odd(words, seed):
        plan = suite.plan(suite.select(words), "standard", seed=seed)
        return [case for case in plan if case.origin == "odd" and case.family == "long"]

    assert odd(["long"], 1) == odd([], 1) != odd(["long"], 2)
    assert odd(["long"], 1)[0].options["length"] % 2 == 1


def test_every_target_names_a_candidate_of_its_cases():
    for case in suite.plan(suite.select([]), "standard"):
        workload = build(case, "meta")
        assert workload.candidates[0].name == "fusedformer"
        for target in FAMILIES[case.family].targets_for(case, workload.last_stage):
            assert any(c.name.startswith(target.against or "") for c in workload.candidates), case
            assert target.stage in (*workload.work, "backward")


@pytest.mark.parametrize("name", ["standard", pytest.param("full", marks=pytest.mark.slow)])
def test_cases_reach_our_kernels_at_their_real_sizes(name):
    for case in suite.plan(suite.select(["A", "N", "R", "F", "L", "host-time"]), name):
        workload = build(case, "meta")
        for candidate in workload.candidates:
            if candidate.role == "ours" and not candidate.compiles:
                with dry_run() as launches, observe_routes(launches.append):
                    workload.start(candidate, workload.last_stage)()
                assert launches, (case, candidate.name)
                assert "fallback" not in [getattr(event, "kind", "") for event in launches]


@pytest.mark.parametrize(
    ("family", "index"), [("long", 0), ("decode", 0), ("bias", 0), ("short", 1)]
)
def test_dense_flops_match_pytorchs_counter(family, index):
    case = tiny(family, index, **({"mask": "full"} if family == "short" else {}))
    workload = build(case)
    counted = {}
    for stage in workload.work:
        step = step_of(workload, "naive", stage)
        counter = FlopCounterMode(display=False)
        counter.mod_tracker = mock.MagicMock(
            parents={"Global"}
        )  # Its hooks refuse `autograd.grad`.
        with counter:
            step()
        counted[stage] = counter.get_total_flops()
    assert workload.work["forward"].flops == counted["forward"]
    if "training" in counted:
        # The convention credits one product more than autograd does: the scores, recomputed.
        batch, heads, length, width = case.sizes("batch", "heads", "length", "head_dim")
        recomputed = 2 * batch * heads * length**2 * width
        assert workload.work["training"].flops == counted["training"] + recomputed


@pytest.mark.parametrize("changes", [{}, {"window": 3, "q_length": 6, "kv_heads": 1}], ids=str)
@pytest.mark.parametrize("family", ATTENTION)
def test_only_visible_scores_count(family, changes):
    """A one-hot V copies the probabilities to the output."""
    case = tiny(family, dtype="fp32", **changes)
    workload = build(case)
    q, v = workload.inputs["q"], workload.inputs["v"]
    one_hot = torch.eye(v.shape[2]).expand(*v.shape[:2], -1, -1)
    with mock.patch("torch.nn.functional.dropout", lambda x, p: x):
        weights = workload.candidate("naive").make()(**workload.inputs | {"v": one_hot})
    assert weights.isfinite().all()
    assert weights.shape[2] == case.size("q_length", q.shape[2])
    assert workload.work["forward"].flops == (weights > 0).sum() * q.shape[3] * 4
    if changes:
        assert (weights > 0).sum(-1).max() in (3 + 1, 3 + 1 + 3)
        assert v.shape[1] == 1


@pytest.mark.parametrize("family", ATTENTION)
def test_every_attention_family_takes_gqa_a_window_and_unequal_lengths(family):
    changes = {"kv_heads": 1, "window": 5, "q_length": 7, "batch": 1, "length": 20}
    case = suite.users_case(FAMILIES[family], FAMILIES[family].tiny[0] | changes)
    workload = build(case)
    for name in ("fusedformer", "SDPA", "naive"):
        assert workload.check(workload.candidate(name), workload.last_stage).error < 1, name


def test_packed_documents_agree_in_all_three_forms():
    inputs = build(tiny("packed")).inputs
    blocks = [torch.ones(n, n).tril() for n in inputs["cu_seqlens"].diff().tolist()]
    assert torch.equal(torch.block_diag(*blocks), torch.block_diag(*inputs["mask"][:, 0].float()))
    assert max(map(len, blocks)) <= 24 // 4


def test_attention_bytes_by_hand():
    # q, k, v and the output are 2 x 2 x 24 x 16 x 2 = 3,072 bytes each; the mask is 2 x 24 x 24.
    padded, biased = build(tiny("padded")).work, build(tiny("bias")).work
    assert (padded["forward"].bytes, padded["training"].bytes) == (13440, 39168)
    # The bias is 2 x 24 x 24 x 2 = 2,304 bytes: read twice, and its gradient written.
    assert (biased["forward"].bytes, biased["training"].bytes) == (14592, 43776)
    # K and V are 2 x 2 x 300 x 16 x 2 = 38,400 bytes each; q and the output 256.
    assert build(tiny("decode")).work["forward"].bytes == 77312


@pytest.mark.parametrize(("family", "reread"), [("norm", "x"), ("add-norm", "x"), ("rope", None)])
def test_row_bytes_match_the_tensors_that_move(family, reread):
    workload = build(tiny(family))
    inputs = workload.inputs
    outputs = step_of(workload, "naive", "forward")()
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    gradients = step_of(workload, "naive", "training")()
    forward = sum(x.nbytes for x in (*inputs.values(), *outputs))
    saved = [inputs[name] for name in (reread, "weight", "bias") if name in inputs]
    backward = sum(x.nbytes for x in (*outputs, *saved, *gradients))
    assert workload.work["forward"].bytes == forward
    assert workload.work["training"].bytes == forward + backward


def test_tokens_are_real_ones():
    for family, low, high in (("padded-training", 0.47, 0.53), ("dense-training", 0.92, 0.98)):
        data = build(FAMILIES[family].case({})).data
        real = sum(int((target[:, 1:] != 0).sum()) for _, target in data.batches)
        assert data.tokens == real // len(data.batches)
        assert low < data.tokens / (400 * 64) < high


def test_inputs_rotate_until_they_outgrow_the_cache(monkeypatch):
    monkeypatch.setattr(Cpu, "cache_bytes", 4000)
    workload = build(tiny("norm"))
    assert workload.rotation == 5  # 1,760 bytes a set.
    address = Candidate("address", lambda: lambda x, **_: x.data_ptr())
    step = workload.start(address, "forward")
    addresses = [step() for _ in range(6)]
    assert len(set(addresses)) == 5
    assert addresses[0] == addresses[5]


def test_the_large_gpt_is_the_one_that_train_builds():
    with torch.device("meta"):
        trained = PRESETS["gpt"]["10.8m"].build([list(range(65))])
        assert build_model(FAMILIES["dense-training"].case(LARGE_GPT)).config == trained.config


def test_every_main_configuration_launches_kernels():
    for label, run in main_configurations(90).items():
        with dry_run(90) as launches:
            run()
        assert launches, label
        assert any("hopper" in launch.name for launch in launches) == label.startswith("hopper")


def attention_inputs(dtype, kv_heads=4, **others):
    shapes = {"q": (5, 4, 48, 16), "k": (5, kv_heads, 48, 16), "v": (5, kv_heads, 48, 16)}
    return {
        n: torch.randn(shape, dtype=dtype, requires_grad=True) for n, shape in shapes.items()
    } | others


@pytest.mark.parametrize("most_scores", [2**24, 5000, 500])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("feature", ["rope", "dropout", "bias", "gqa"])
def test_the_oracle_on_a_slice_tells_right_from_wrong(monkeypatch, most_scores, dtype, feature):
    monkeypatch.setattr(attention_check, "MOST_SCORES", most_scores)
    options, tensors = {
        "rope": ({"causal": True, "rope": tables_at(torch.arange(48), 16, 100.0, False)}, {}),
        "dropout": ({"dropout_p": 0.1, "masked": True}, {"mask": torch.rand(5, 1, 48, 48) < 0.7}),
        "bias": ({}, {"bias": torch.randn(1, 4, 48, 48, dtype=dtype, requires_grad=True)}),
        "gqa": ({"gqa": True}, {"kv_heads": 2}),
    }[feature]
    setting, inputs = Setting(CPU, 48, 48, **options), attention_inputs(dtype, **tensors)
    right, sizes, oracle = naive(setting), [], attention_check.reference.attention

    def watched(q, k, v, **options):
        sizes.append(q.shape[:3].numel() * k.shape[2])
        return oracle(q, k, v, **options)

    def wrong_scale(q, **others):
        return right(q=q * 1.2, **others)

    def wrong_gradient(k, **others):
        return right(k=k + (k - k.detach()) / 4, **others)

    monkeypatch.setattr(attention_check.reference, "attention", watched)
    assert check_attention(setting, right, inputs).error < 1
    assert max(sizes) <= most_scores
    assert check_attention(setting, wrong_scale, inputs).error > 1
    assert check_attention(setting, wrong_gradient, inputs).error > 1


@pytest.mark.parametrize(("real", "said"), [(0.125, "Drops 12."), (0.0, "Drops 0.0%")])
def test_the_real_drop_rate_is_measured(real, said):
    def rounding(q, k, v):
        weights = (q @ k.mT / 4).softmax(-1)
        return (weights * (torch.rand_like(weights) >= real) / 0.9) @ v

    check = check_attention(
        Setting(CPU, 48, 48, dropout_p=0.1), rounding, attention_inputs(torch.float32)
    )
    assert said in check.note
    assert check.error > 1
    assert (check.error <= 2) == (real > 0)  # Rounding is noted in a peer; no dropout is wrong.


@pytest.mark.parametrize("family", ["padded-training", "dense-training"])
def test_the_model_check_notices_one_wrong_gradient(family):
    workload = build(tiny(family))
    data = workload.data

    def loss(model):
        return data.naive_loss(model)(*data.batches[0])

    def skewed(model):
        name = "query.weight" if data.text else "src_attn.linears.0.weight"
        weight = next(p for n, p in model.named_parameters() if n.endswith(name))
        weight.register_hook(lambda gradient: gradient * 1.01)
        return loss(model)

    assert workload.subject.check(loss, loss).error < 1
    assert "gradients" in workload.subject.check(skewed, loss).note


def go_through(case, brief):
    torch.compiler.reset()
    with record_launches() as launches:
        result = Trial(TrialSpec(case, "dry run", brief=brief), Cpu(), lambda _: None).finish()
    assert launches
    assert not result.problems
    for row in result.measurements:
        assert row.status in ("ok", "refused", "missing"), (row.candidate, row.notes)
        assert (row.seconds is not None) == (row.status == "ok" and result.metric != "memory")
    return result


@pytest.mark.parametrize(
    "family", ["padded", "decode", "add-norm", "rope", "host-time", "tiny-run", "generation"]
)
def test_the_eager_candidates_of_a_family(family):
    result = go_through(tiny(family), brief=True)
    assert any(row.is_peer and row.seconds for row in result.measurements)


@pytest.mark.slow
@pytest.mark.parametrize("family", suite.runnable(suite.select([]))[0], ids=lambda it: it.name)
def test_every_candidate_of_every_family(family):
    """Compiling takes seconds, so only the first case of each workload does."""
    first = next(it for it in FAMILIES.values() if it.build is family.build)
    for index, case in enumerate(suite.plan([family], "full", tiny=True)):
        go_through(case, brief=index > 0 or family is not first)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["padded-training", "tiny-run", "generation"])
def test_a_compiled_model_compiles_in_its_first_call_only(family):
    torch.compiler.reset()
    workload = build(tiny(family))
    (stage,) = workload.work
    compiled = [candidate for candidate in workload.candidates if candidate.compiles]
    workload.start(compiled[0], stage)()
    with torch.compiler.set_stance("fail_on_recompile"):
        for candidate in compiled:
            step = workload.start(candidate, stage)
            for _ in range(4):
                step()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
