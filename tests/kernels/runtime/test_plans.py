"""A plan does what its function would have done, and only for the calls that it fits."""

import contextlib
import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusedformer as ff
from fusedformer.kernels import tiles
from fusedformer.kernels.runtime.backend import offline
from fusedformer.kernels.runtime.context import one_step, setting, without_dropout, without_plans
from fusedformer.kernels.runtime.launch import record_launches
from fusedformer.kernels.runtime.plans import cache
from fusedformer.kernels.runtime.plans.cache import planned


@pytest.fixture(autouse=True)
def _interpreted():
    with ff.interpret():
        yield


def counted(function):
    """`function` as a planned one, and a list that grows whenever its own code runs."""
    runs = []

    def body(*args):
        runs.append(None)
        return function(*args)

    return planned(body), runs


def warm(op, *args):
    for _ in range(3):
        result = op(*args)
    return result


def test_a_repeated_call_skips_the_host_code():
    op, runs = counted(lambda x, weight: ff.rms_norm(x, (8,), weight))
    for _ in range(5):
        x, weight = torch.randn(2, 8), torch.randn(8)
        torch.testing.assert_close(op(x, weight), torch.nn.functional.rms_norm(x, (8,), weight))
    assert len(runs) == 2


def test_a_growing_kv_cache_needs_few_plans(monkeypatch):
    monkeypatch.setattr(offline, "run_interpreted", lambda launch: None)
    op, runs = counted(lambda q, k, n: ff.attention(q, k, k, causal=True, q_offset=n - 1))
    for length in range(1, 2000):
        op(torch.empty(1, 4, 1, 16), torch.empty(1, 2, length, 16), length)
    assert len(runs) <= 16


def test_so_does_a_growing_prepared_mask(monkeypatch):
    monkeypatch.setattr(offline, "run_interpreted", lambda launch: None)
    op, runs = counted(lambda q, k, mask: ff.attention(q, k, k, mask=mask))
    for length in range(1, 600):
        mask = ff.prepare_mask(torch.ones(2, 1, 1, length, dtype=torch.bool))
        op(torch.empty(2, 4, 1, 16), torch.empty(2, 2, length, 16), mask)
    assert len(runs) <= 24


def test_decoding_is_not_slowed_by_the_sizes_of_its_prompts():
    op = planned(lambda x: x.new_ones(x.shape))
    for length in (5, 6, 7, 1, 1):
        assert op(torch.ones(2, length, 4)).shape == (2, length, 4)
    (plans,) = cache.caches[-1].plans.values()
    assert ["shape" in plan.__doc__ for plan in plans] == [False, True]


@pytest.mark.parametrize("cut", [torch.unbind, lambda x: x.split(2), lambda x: x.chunk(4, dim=0)])
def test_the_number_of_pieces_may_change(cut):
    op, _ = counted(cut)
    for rows in (2, 3, 4, 5, 6, 3):
        x = torch.randn(rows, 2)
        torch.testing.assert_close(op(x), cut(x))


def test_a_guard_that_fails_wastes_no_work():
    done = []
    work = one_step(lambda x: done.append(0) or x + 1)
    inner = planned(lambda x: x * 2 if x.shape[0] % 2 else x * 3)
    ops = [planned(lambda x: inner(work(x))), planned(lambda x: work(x) + inner(x.t().t()))]
    for op in ops:
        for rows in range(1, 20):
            done.clear()
            assert op(torch.ones(rows, 2))[0, 0] in ((4,) if rows % 2 else (5, 6))
            assert len(done) == 1


def test_a_comparison_of_sizes_becomes_a_guard():
    op, runs = counted(lambda x: x[: len_of(x) // 2] if len_of(x) % 3 else x.flip(0))
    for length in range(2, 30):
        x = torch.randn(length, 2)
        assert torch.equal(op(x), x[: length // 2] if length % 3 else x.flip(0))
    assert len(runs) == 3


def test_many_guards_on_sizes_are_checked_again_for_each_new_size():
    def classify(x):
        return x + sum(len_of(x) > limit for limit in range(3, 24, 3))

    op, runs = counted(classify)
    for length in [*range(2, 30), 5, 5, 29, 5, 7, 7, 6]:
        assert torch.equal(op(torch.ones(length, 2)), classify(torch.ones(length, 2)))
    assert len(runs) <= 10


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(0, -1),
        lambda x: x.permute(1, -1, 0),
        lambda x: x.permute((2, 0, 1)),
        lambda x: x.unbind(1)[2],
        lambda x: x.permute(1, 0, 2).unbind()[1],
    ],
)
def test_the_layout_of_a_view_follows_from_that_of_a_new_tensor(view):
    def layout(x):
        part = view(x.new_empty((len_of(x), 3, 2 * len_of(x))))
        return *part.shape, *part.stride()

    op, runs = counted(lambda x: [x + size for size in layout(x)])
    for length in range(2, 9):
        x = torch.zeros(length, 1)
        assert [each[0, 0] for each in op(x)] == list(layout(x))
    assert len(runs) == 2


def len_of(x):
    return x.shape[0]


def test_code_that_refuses_a_variable_size_is_planned_for_each():
    def strict(x, count):
        if type(count) is not int:
            raise TypeError
        return x * count

    op, runs = counted(strict)
    x = torch.ones(2)
    for _ in range(3):
        runs.clear()
        assert [op(x, count).tolist() for count in (2, 3)] == [[2, 2], [3, 3]]
    assert not runs


def test_a_size_that_is_refused_after_a_random_draw_costs_no_random_numbers():
    def strict(x, count):
        noise = torch.rand(1)
        if type(count) is not int:
            raise TypeError
        return noise

    op, _ = counted(strict)
    found = [op(torch.ones(1), count) for count in range(4)]
    torch.manual_seed(0)
    assert found == [torch.rand(1) for _ in range(4)]


def test_one_tensor_passed_twice_is_not_mistaken_for_two():
    op, _ = counted(lambda a, b: a - b)
    a, b = torch.ones(2), torch.zeros(2)
    assert not warm(op, a, a).any() and warm(op, a, b).all() and not op(b, b).any()


def test_a_copy_that_one_layout_needs_is_made():
    op, _ = counted(lambda x: x.contiguous())
    for rows in (2, 3, 4, 5):
        op(torch.ones(rows, rows % 2 + 2, 2))
    assert op(torch.ones(3, 3, 2).transpose(0, 1)).is_contiguous()


@pytest.mark.parametrize("other", [1.0, True, 2, None, torch.tensor(1)])
def test_arguments_that_compare_equal_are_told_apart(other):
    op, _ = counted(lambda x, value: x + 1 if type(value) is int and value == 1 else x - 1)
    x = torch.zeros(1)
    assert (warm(op, x, 1).item(), op(x, other).item()) == (1, -1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:Sparse CSR")
def test_other_kinds_of_tensor_take_no_plan():
    op, runs = counted(lambda x: x * 2)
    x = torch.ones(2, 2)
    warm(op, x)
    others = [x.to_sparse(), torch.nested.as_nested_tensor(x), x.to("meta"), x.double(), x.t()]
    for other in [*others, x.to_mkldnn(), x.to_sparse_csr()]:
        runs.clear()
        assert op(other).layout == other.layout and runs
    with FakeTensorMode() as mode:
        fake = mode.from_tensor(x)
    with warnings.catch_warnings(action="error"):  # Asking for its address would warn.
        assert op(fake).shape == x.shape
    assert torch.vmap(op)(x[None]).sum() == 8


class Negate(torch.autograd.Function):
    """It passes on the values, and turns the gradient around."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


def test_an_autograd_function_is_not_replayed_as_its_forward_pass():
    op, _ = counted(Negate.apply)
    x = torch.ones(1, requires_grad=True)
    assert torch.autograd.grad(warm(op, x), x)[0].item() == -1


CAPTURED = torch.ones(1)


@pytest.mark.parametrize(
    "function",
    [lambda x: x * x.item(), lambda x: x + CAPTURED, torch.no_grad()(lambda x: x * 2)],
    ids=["values", "a captured tensor", "settings of its own"],
)
def test_what_no_guard_covers_is_never_planned(function):
    op, runs = counted(function)
    for value in range(4):
        x = torch.tensor([float(value)])
        assert torch.equal(op(x), function(x))
    assert len(runs) == 4


def test_errors_are_the_function_s_own():
    for rows in (2, 3, 4):
        ff.add_norm(torch.ones(rows, 8), torch.ones(rows, 8))
    with pytest.raises(ValueError, match=r"must have shape \[5, 8\] to match the input, got \[6"):
        ff.add_norm(torch.ones(5, 8), torch.ones(6, 8))
    with pytest.raises(TypeError, match=r"add_norm\(\) got an unexpected keyword argument 'p'"):
        ff.add_norm(torch.ones(5, 8), torch.ones(5, 8), p=0.1)


@contextlib.contextmanager
def changed(setter, value, back):
    setter(value)
    try:
        yield
    finally:
        setter(back)


@contextlib.contextmanager
def tables_reloaded():
    tiles.reload_tables()
    yield


@pytest.mark.parametrize(
    "change",
    [
        torch.no_grad,
        lambda: torch.autocast("cpu"),
        lambda: changed(torch.set_float32_matmul_precision, "high", "highest"),
        lambda: changed(torch.use_deterministic_algorithms, True, False),
        lambda: tiles.forced(family="portable"),
        lambda: tiles.forced({"rope": tiles.Tiles(1, 1, 1, 1)}),
        tables_reloaded,
        without_dropout,
        lambda: ff.interpret(False),
        torch.autograd.forward_ad.dual_level,
        lambda: FlopCounterMode(display=False),
        record_launches,
        tiles.watch_lookups,
    ],
)
def test_a_change_of_settings_is_followed(change):
    op, runs = counted(lambda x: x + 1)
    warm(op, torch.ones(2))
    runs.clear()
    with change():
        op(torch.ones(2))
    assert runs


def test_host_code_can_name_a_setting_and_keep_a_state():
    state = {"sign": 1, "calls": 0}

    @one_step
    def count(x):
        state["calls"] += 1
        return x + state["calls"]

    op, runs = counted(lambda x: count(x) * setting(lambda: state["sign"]))
    assert (warm(op, torch.zeros(1)).item(), len(runs)) == (3, 2)
    state["sign"] = -1
    assert op(torch.zeros(1)).item() == -4


def test_dropout_draws_once_whether_or_not_a_plan_fits():
    op = lambda x: ff.add_norm(x, x, dropout_p=0.5)[0]  # noqa: E731
    for rows in (2, 2, 2, 3, 4, 1, 16):
        x, results = torch.randn(rows, 8, requires_grad=True), []
        for run in (lambda x: checkpoint(op, x, use_reentrant=False), without_plans()(op)):
            torch.manual_seed(rows)
            out = run(x)
            results.append((out, *torch.autograd.grad(out, x, x.detach()), torch.rand(1)))
        assert all(map(torch.equal, *results))


def test_plans_hold_no_tensors_and_release_temporaries_in_time():
    temporaries = []
    note = one_step(lambda x: temporaries.append(weakref.ref(x)))
    alive = one_step(lambda: torch.tensor(temporaries[-1]() is not None))

    def function(x):
        note(x * 2)
        return alive()

    op, runs = counted(function)
    x = torch.ones(2)
    assert not warm(op, x) and len(runs) == 2
    watch = weakref.ref(x)
    del x
    gc.collect()
    assert watch() is None


def test_the_cache_is_bounded_and_stops_recording_in_vain(monkeypatch):
    recordings, record = [], cache.Recorder
    monkeypatch.setattr(cache, "Recorder", lambda *args: recordings.append(0) or record(*args))
    op = planned(lambda x, scale: x * scale)
    x = torch.ones(1)
    assert all(op(x, step // 3 + 0.5).item() == step // 3 + 0.5 for step in range(3000))
    assert [len(plans) for plans in cache.caches[-1].plans.values()] == [cache.MOST_PLANS]
    assert len(recordings) < 150


def test_observers_see_each_call_with_its_defaults():
    x, calls = torch.ones(2, 8), []
    warm(ff.rms_norm, x, 8)
    with cache.observe_calls(lambda *call: calls.append(call)):
        ff.rms_norm(x, 8)
    name, arguments = calls[0]
    assert (name, arguments["normalized_shape"], arguments["weight_offset"]) == ("rms_norm", 8, 0.0)


def test_threads_share_plans():
    op, _ = counted(lambda x, count: x.new_ones((count, x.shape[0])).sum())

    def work(count):
        return all(op(torch.ones(rows, 1), count).item() == count * rows for rows in range(1, 100))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(1, 9)))
