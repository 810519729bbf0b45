"""The families: their plans, their counts, and that their checks can tell right from wrong."""

from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fusedformer.benchmarks.cases import attention_check, attention_workloads, rows, suite
from fusedformer.benchmarks.cases.attention_check import check_attention
from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.benchmarks.cases.training import task_for
from fusedformer.benchmarks.core.device import Cpu, Meta
from fusedformer.benchmarks.peers.attention import Setting, naive
from fusedformer.benchmarks.run.trial import Job, Trial
from fusedformer.kernels.offline.compiler import dry_run
from fusedformer.kernels.rope.tables import tables_at
from fusedformer.kernels.runtime.launch import record_launches

CPU = torch.device("cpu")


def tiny(family, index=0, **changes):
    return FAMILIES[family].case(FAMILIES[family].tiny[index] | changes)


def build(case, device=None):
    return FAMILIES[case.family].build(case, device or Cpu())


def inputs_seen(monkeypatch, module, case):
    """A case's workload, and the inputs that it hands to its implementations."""
    seen, original = [], module.op_workload
    monkeypatch.setattr(
        module,
        "op_workload",
        lambda device, sets, *a, **k: seen.extend(sets) or original(device, sets, *a, **k),
    )
    return build(case), seen[0]


def named(workload, name):
    return next(candidate for candidate in workload.candidates if candidate.name == name)


def test_there_is_a_family_for_every_target():
    assert " ".join(FAMILIES) == "A1 A2 A3 A4 A5 A6 A7 A8 N1 N2 R1 H1 M1 M2 M3 M4 M5"
    for name in ("standard", "full"):
        assert {case.family for case in suite.plan(suite.select([]), name)} == set(FAMILIES)


def test_families_are_chosen_by_id_name_or_letter():
    chosen = suite.select(["a7,rope", "N", "A7"])
    assert [family.id for family in chosen] == ["A7", "R1", "N1", "N2"]


def test_odd_sizes_follow_the_seed_and_not_the_selection():
    def odd(words, seed):
        plan = suite.plan(suite.select(words), "standard", seed=seed)
        return [case for case in plan if case.origin == "odd" and case.family == "A7"]

    assert odd(["A7"], 1) == odd([], 1) != odd(["A7"], 2)
    assert odd(["A7"], 1)[0].options["length"] % 2 == 1


def test_every_target_names_a_candidate_of_its_cases():
    for case in suite.plan(suite.select([]), "standard"):
        workload = build(case, Meta())
        assert workload.candidates[0].name == "fusedformer"
        for target in FAMILIES[case.family].targets_for(case):
            assert any(c.name.startswith(target.against or "") for c in workload.candidates), case
            assert target.stage in (*workload.work, "backward")


@pytest.mark.parametrize("name", ["standard", pytest.param("full", marks=pytest.mark.slow)])
def test_cases_reach_our_kernels_at_their_real_sizes(name):
    for case in suite.plan(suite.select(["A", "N", "R", "H"]), name):
        workload = build(case, Meta())
        for candidate in workload.candidates:
            if candidate.role == "ours" and not candidate.compiles:
                with dry_run() as launches:
                    candidate.start(list(workload.work)[-1])(0)
                assert launches, (case, candidate.name)


@pytest.mark.parametrize(("family", "index"), [("A7", 0), ("A8", 0), ("A5", 0), ("A3", 1)])
def test_dense_flops_match_pytorchs_counter(family, index):
    case = tiny(family, index, **({"mask": "full"} if family == "A3" else {}))
    workload = build(case)
    counted = {}
    for stage in workload.work:
        step = named(workload, "naive").start(stage)
        counter = FlopCounterMode(display=False)
        counter.mod_tracker = mock.MagicMock(
            parents={"Global"}
        )  # Its hooks refuse `autograd.grad`.
        with counter:
            step(0)
        counted[stage] = counter.get_total_flops()
    assert workload.work["forward"].flops == counted["forward"]
    if "training" in counted:
        # The convention credits one product more than autograd does: the scores, recomputed.
        batch, heads, length, width = case.sizes("batch", "heads", "length", "head_dim")
        recomputed = 2 * batch * heads * length**2 * width
        assert workload.work["training"].flops == counted["training"] + recomputed


@pytest.mark.parametrize("family", ["A1", "A2", "A4", "A6"])
def test_only_visible_scores_count(monkeypatch, family):
    workload, inputs = inputs_seen(monkeypatch, attention_workloads, tiny(family))
    visible = inputs.get("mask", torch.ones(24, 24).tril()).expand(2, 2, 24, 24)
    assert 0 < visible.sum() < visible.numel()
    assert workload.work["forward"].flops == visible.sum() * 16 * 2 * 2


def test_packed_documents_agree_in_all_three_forms(monkeypatch):
    _, inputs = inputs_seen(monkeypatch, attention_workloads, tiny("A4"))
    blocks = [torch.ones(n, n).tril() for n in inputs["boundaries"].diff().tolist()]
    assert torch.equal(torch.block_diag(*blocks), torch.block_diag(*inputs["mask"][:, 0].float()))
    assert max(map(len, blocks)) <= 24 // 4


def test_attention_bytes_by_hand():
    # q, k, v and the output are 2 x 2 x 24 x 16 x 2 = 3,072 bytes each; the mask is 2 x 24 x 24.
    padded, biased = build(tiny("A1")).work, build(tiny("A5")).work
    assert (padded["forward"].bytes, padded["training"].bytes) == (13440, 39168)
    # The bias is 2 x 24 x 24 x 2 = 2,304 bytes: read twice, and its gradient written.
    assert (biased["forward"].bytes, biased["training"].bytes) == (14592, 43776)
    # K and V are 2 x 2 x 300 x 16 x 2 = 38,400 bytes each; q and the output 256.
    assert build(tiny("A8")).work["forward"].bytes == 77312


@pytest.mark.parametrize(("family", "reread"), [("N1", "x"), ("N2", "x"), ("R1", None)])
def test_row_bytes_match_the_tensors_that_move(monkeypatch, family, reread):
    workload, inputs = inputs_seen(monkeypatch, rows, tiny(family))
    outputs = named(workload, "naive").start("forward")(0)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    gradients = named(workload, "naive").start("training")(0)
    forward = sum(x.nbytes for x in (*inputs.values(), *outputs))
    saved = [inputs[name] for name in (reread, "weight", "bias") if name in inputs]
    backward = sum(x.nbytes for x in (*outputs, *saved, *gradients))
    assert workload.work["forward"].bytes == forward
    assert workload.work["training"].bytes == forward + backward


def test_tokens_are_real_ones():
    for family, low, high in (("M1", 0.47, 0.53), ("M2", 0.92, 0.98)):
        task = task_for(FAMILIES[family].case({}), Cpu())
        real = sum(int((target[:, 1:] != 0).sum()) for _, target in task.batches)
        assert task.tokens == real // len(task.batches)
        assert low < task.tokens / (400 * 64) < high


def test_inputs_rotate_until_they_outgrow_the_cache():
    device = Cpu()
    device.cache_bytes = 4000
    workload = build(tiny("N1"), device)
    assert workload.rotation == 5  # 1,760 bytes a set.
    step = workload.candidates[0].start("forward")
    assert torch.equal(step(0), step(5))
    assert not torch.equal(step(0), step(1))


def attention_inputs(dtype, kv_heads=4, **others):
    shapes = {"q": (5, 4, 48, 16), "k": (5, kv_heads, 48, 16), "v": (5, kv_heads, 48, 16)}
    return {
        n: torch.randn(shape, dtype=dtype, requires_grad=True) for n, shape in shapes.items()
    } | others


@pytest.mark.parametrize("most_scores", [2**24, 5000, 500])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("feature", ["rope", "dropout", "bias", "grouped"])
def test_the_oracle_on_a_slice_tells_right_from_wrong(monkeypatch, most_scores, dtype, feature):
    monkeypatch.setattr(attention_check, "MOST_SCORES", most_scores)
    options, tensors = {
        "rope": ({"causal": True, "rope": tables_at(torch.arange(48), 16, 100.0, False)}, {}),
        "dropout": ({"dropout_p": 0.1}, {"mask": torch.rand(5, 1, 48, 48) < 0.7}),
        "bias": ({}, {"bias": torch.randn(1, 4, 48, 48, dtype=dtype, requires_grad=True)}),
        "grouped": ({"grouped": True}, {"kv_heads": 2}),
    }[feature]
    setting, inputs = Setting(CPU, 48, **options), attention_inputs(dtype, **tensors)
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
        Setting(CPU, 48, dropout_p=0.1), rounding, attention_inputs(torch.float32)
    )
    assert said in check.note
    assert check.error > 1
    assert (check.error <= 2) == (real > 0)  # Rounding is noted in a peer; no dropout is wrong.


@pytest.mark.parametrize("family", ["M1", "M2"])
def test_the_model_check_notices_one_wrong_gradient(family):
    task = task_for(tiny(family), Cpu())

    def loss(model):
        return task.naive_loss(model)(*task.batches[0])

    def skewed(model):
        name = "query.weight" if task.text else "src_attn.linears.0.weight"
        weight = next(p for n, p in model.named_parameters() if n.endswith(name))
        weight.register_hook(lambda gradient: gradient * 1.01)
        return loss(model)

    assert task.subject.check(loss, loss).error < 1
    assert "gradients" in task.subject.check(skewed, loss).note


def rehearse(case, brief):
    torch.compiler.reset()
    with record_launches() as launches:
        result = Trial(Job(case, "rehearsal", brief=brief), Cpu(), lambda _: None).finish()
    assert launches
    assert not result.problems
    for row in result.measurements:
        assert row.status in ("ok", "refused", "missing"), (row.candidate, row.notes)
        assert (row.wall is not None) == (row.status == "ok")
    return result


@pytest.mark.parametrize("family", ["A1", "A8", "N2", "R1", "H1", "M3", "M4"])
def test_the_eager_candidates_of_a_family(family):
    result = rehearse(tiny(family), brief=True)
    assert any(row.candidate == "naive" and row.wall for row in result.measurements)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", suite.plan(suite.runnable(suite.select([]))[0], "full", tiny=True), ids=lambda c: c.key
)
def test_every_candidate_of_every_family(case):
    rehearse(case, brief=False)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["M1", "M3", "M4"])
def test_a_compiled_model_compiles_in_its_first_call_only(family):
    torch.compiler.reset()
    workload = build(tiny(family))
    (stage,) = workload.work
    compiled = [candidate for candidate in workload.candidates if candidate.compiles]
    compiled[0].start(stage)(0)
    with torch.compiler.set_stance("fail_on_recompile"):
        for candidate in compiled:
            step = candidate.start(stage)
            for call in range(4):
                step(call)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
