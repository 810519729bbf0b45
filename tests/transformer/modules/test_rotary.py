"""`RotaryEmbedding`: its angles, and the life of its tables."""

import copy
import pickle
import weakref

import pytest
import torch
from torch.testing import assert_close

import fusedformer as ff
from fusedformer.kernels.reference.rope import rope


def exact_tables(positions, dim, base=10000.0):
    angles = positions.double()[..., None] * base ** (-torch.arange(0, dim, 2).double() / dim)
    return angles.cos().float(), angles.sin().float()


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("positions", [None, [5, 0, 10**6], [[0, 1, 2], [-4, 9, 9]]])
def test_rotates_q_and_k_in_one_launch(device, launches, interleaved, positions):
    q, k = torch.randn(2, 4, 3, 12), torch.randn(2, 1, 3, 12)
    at = torch.arange(3) if positions is None else torch.tensor(positions)
    module = ff.RotaryEmbedding(8, 500.0, interleaved)
    found = module(q.to(device), k.to(device), None if positions is None else at.to(device))
    expected = [rope(x, *exact_tables(at, 8, 500.0), interleaved=interleaved) for x in (q, k)]
    assert_close([x.cpu() for x in found], expected)
    assert len(launches) == 1


def test_angles_survive_casts_and_autocast():
    module = ff.RotaryEmbedding(64, interleaved=True).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        cos, sin, interleaved = module.tables(4096)
    assert_close((cos, sin), exact_tables(torch.arange(4096), 64), rtol=0, atol=1e-7)
    assert interleaved
    assert not module.state_dict()


def test_built_on_meta_then_materialised():
    with torch.device("meta"):
        module = ff.RotaryEmbedding(8)
    assert module.tables(5).cos.is_meta
    module.to_empty(device="cpu").load_state_dict({})
    assert_close(module.tables(5)[:2], exact_tables(torch.arange(5), 8))


def test_first_use_in_inference_mode_then_training(device):
    module, q = ff.RotaryEmbedding(8), torch.randn(1, 2, 3, 8, device=device, requires_grad=True)
    with torch.inference_mode():
        module(q, q)
    module(q, q)[0].square().sum().backward()
    assert_close(q.grad, 2 * q)


def test_tables_are_reused_and_outgrown_ones_stay_alive():
    module = ff.RotaryEmbedding(8)
    first = weakref.ref(module.tables(10).cos._base)
    assert module.tables(20).cos._base is first()
    assert len(module.tables(5000).cos) == 5000
    assert first() is not None


def test_a_changed_base_gives_new_tables():
    module = ff.RotaryEmbedding(8)
    module.tables(5)
    module.base = 100.0
    assert_close(module.tables(5)[:2], exact_tables(torch.arange(5), 8, 100.0))


def test_copies_leave_the_tables_behind():
    module = ff.RotaryEmbedding(8)
    size = len(pickle.dumps(module))
    tables = module.tables(5000)
    assert len(pickle.dumps(module)) < size + 100
    assert_close(copy.deepcopy(module).tables(5000), tables)


def test_compiles_to_one_graph(device):
    torch.compiler.reset()
    module = ff.RotaryEmbedding(8)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in ((9, "default"), (17, "fail_on_recompile")):
        q, k = torch.randn(2, 2, 3, length, 8, device=device).clone().unbind()
        with torch.compiler.set_stance(stance):
            assert_close(compiled(q.clone(), k.clone()), module(q, k))


@pytest.mark.gpu
def test_first_use_inside_a_graph_capture(device):
    q = torch.randn(1, 2, 3, 8, device=device)
    expected, module, graph = (
        ff.RotaryEmbedding(8)(q, q),
        ff.RotaryEmbedding(8),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        captured = module(q, q)
    assert_close(module(q, q), expected)
    graph.replay()
    assert_close(captured, expected)


def test_bad_arguments():
    q = torch.zeros(1, 2, 3, 8)
    with pytest.raises(ValueError, match="positive even integer"):
        ff.RotaryEmbedding(7)
    with pytest.raises(ValueError, match="base must be positive"):
        ff.RotaryEmbedding(8, 0.0)
    with pytest.raises(ValueError, match="head dim of at least 16"):
        ff.RotaryEmbedding(16)(q, q)
    with pytest.raises(ValueError, match=r"got \[5\] for q"):
        ff.RotaryEmbedding(8)(q, q, torch.arange(5))
    with pytest.raises(ValueError, match="length must be zero or positive"):
        ff.RotaryEmbedding(8).tables(-1)
