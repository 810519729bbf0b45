"""`prepare_mask`, from dense masks and from FlexAttention's, and masks that lie awkwardly."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import fusedformer as ff
from fusedformer.kernels.attention.masks import prepare_mask
from tests.kernels.attention.harness import check, qkv

pytestmark = pytest.mark.usefixtures("poison")


def check_prepared(inputs, source, dense, **options):
    prepared = prepare_mask(source, blind_rows=options.get("blind_rows", "zeros"))
    assert torch.equal(prepared.dense(), dense)

    def attend(q, k, v):
        return ff.attention(q, k, v, mask=prepared, **options)

    check(*inputs, fused=attend, mask=dense, **options)


@pytest.mark.parametrize(
    "shape", [(2, 2, 70, 131), (2, 1, 1, 131), (1, 2, 70, 1), (1, 1, 1, 1)], ids=str
)
def test_a_prepared_mask_equals_its_tensor(device, shape):
    mask = torch.rand(shape, device=device) > 0.3
    check_prepared(qkv(device, (2, 2, 70, 16), 131, dtype=torch.float16), mask, mask)


def test_it_is_read_once_and_for_all(device, launches):
    q, k, v = (x.detach() for x in qkv(device, (1, 1, 20, 16)))
    mask = torch.rand(20, 20, device=device) > 0.3
    expected, prepared = ff.attention(q, k, v, mask=mask), prepare_mask(mask)
    mask.fill_(False)
    launches.clear()
    assert torch.equal(ff.attention(q, k, v, mask=prepared), expected)
    assert [launch.name for launch in launches] == ["attention_forward"]
    assert prepare_mask(prepared) is prepared


@pytest.mark.parametrize("prepared_in_kernel", [False, True])
def test_on_the_cpu(prepared_in_kernel):
    inputs, mask = qkv("cpu", (1, 1, 9, 16), 70), torch.rand(70) > 0.3
    with ff.interpret(False):
        expected = ff.attention(*inputs, mask=mask)
        with ff.interpret(prepared_in_kernel):
            prepared = prepare_mask(mask)
        mask.fill_(False)
        torch.testing.assert_close(ff.attention(*inputs, mask=prepared), expected)


def test_the_mean_of_fully_masked_rows_must_be_prepared_for(device):
    mask = torch.arange(140, device=device) < torch.arange(20, device=device).view(1, 1, 20, 1)
    inputs = qkv(device, (1, 1, 20, 16), 140)
    check_prepared(inputs, mask, mask, blind_rows="mean")
    with pytest.raises(ValueError, match=r"prepare_mask\(mask, blind_rows='mean'\)"):
        ff.attention(*inputs, mask=prepare_mask(mask), blind_rows="mean")


def test_the_mean_of_fully_masked_rows_under_a_bias(device):
    mask = torch.arange(140, device=device) < torch.arange(20, device=device)[:, None]
    bias = torch.randn(20, 140, device=device)
    bias[:, 64:] = -torch.inf
    check(*qkv(device, (1, 1, 20, 16), 140), mask=mask, bias=bias, blind_rows="mean")


def test_repeated_preparations_follow_the_mask(device, plan_recorded):
    for length in (20, 20, 20, 21, 70, 70, 33):
        mask = torch.rand(1, 1, length, length, device=device) > 0.5
        assert torch.equal(prepare_mask(mask).dense(), mask)


def test_bad_masks_are_refused(device):
    with pytest.raises(TypeError, match="bias="):
        prepare_mask(torch.zeros(4, 4, device=device))
    prepared = prepare_mask(torch.ones(4, 5, dtype=torch.bool, device=device))
    with pytest.raises(ValueError, match="must broadcast"):
        ff.attention(*qkv(device, (1, 1, 4, 16)), mask=prepared)


@pytest.mark.slow
def test_prepared_inside_or_outside_a_compiled_function(device, triton_ran):
    def two_layers(x, mask):
        mask = prepare_mask(mask)
        return ff.attention(ff.attention(x, x, x, mask=mask), x, x, mask=mask)

    x, mask = qkv(device, (1, 1, 20, 16))[0], torch.rand(20, 20, device=device) > 0.3
    torch.compiler.reset()
    compiled = torch.compile(two_layers, fullgraph=True, dynamic=True, backend="aot_eager")
    flex = create_block_mask(lambda batch, head, query, key: mask[query, key], 1, 1, 20, 20, device)
    for given in (mask, prepare_mask(mask), prepare_mask(flex)):
        assert torch.equal(compiled(x, given), two_layers(x, mask))


@pytest.mark.gpu
def test_a_cuda_graph_prepares_the_mask_anew(device):
    inputs = qkv(device, (1, 2, 70, 16), 131, dtype=torch.float16, kv_heads=1)
    mask = torch.ones(70, 131, dtype=torch.bool, device=device)

    def step():
        out = ff.attention(*inputs, mask=prepare_mask(mask))
        return out.detach(), *torch.autograd.grad(out, inputs, out.detach())

    step(), step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step()
    mask.tril_()
    graph.replay()
    assert all(map(torch.equal, found, step()))


LAYOUTS = {
    "offset": lambda x: x[:20, 3:147],
    "aligned start of aligned rows": lambda x: x[:20, :139],
    "every other": lambda x: x[:20, :288:2],
    "transposed": lambda x: x[:144, :20].T,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_masks_and_biases_of_any_layout(device, layout):
    mask = LAYOUTS[layout](torch.rand(144, 288, device=device) > 0.3)
    bias = LAYOUTS[layout](torch.randn(144, 288, device=device)).requires_grad_()
    check(*qkv(device, (1, 1, 20, 16), mask.shape[1], dtype=torch.float16), mask=mask, bias=bias)


def evaluated(mask_mod, shape, device):
    return mask_mod(
        *torch.meshgrid(*(torch.arange(n, device=device) for n in shape), indexing="ij")
    )


@pytest.mark.parametrize("block_size", [128, (32, 96)], ids=str)
def test_a_flex_block_mask_with_dropout(device, block_size):
    documents = (
        torch.arange(270, device=device) >= torch.tensor([[70], [260]], device=device)
    ).int()

    def mask_mod(batch, head, query, key):
        return (documents[batch, query + 130] == documents[batch, key]) & (key <= query + 130)

    flex = create_block_mask(mask_mod, 2, None, 140, 270, device, block_size)
    dense = evaluated(mask_mod, (2, 1, 140, 270), device)
    check_prepared(
        qkv(device, (2, 1, 140, 16), 270, dtype=torch.float16), flex, dense, dropout_p=0.2
    )
    with ff.interpret(False):
        documents = documents.cpu()
        assert torch.equal(prepare_mask(flex.to("cpu")).dense(), dense.cpu())


def banded_block_mask(device, length):
    """Made from its lists, as a long one must be: a partial diagonal, and one full block before."""
    rows = torch.arange(length // 128, dtype=torch.int32, device=device)[None, None]
    indices = rows[..., None].repeat(1, 1, 1, length // 128)
    return BlockMask.from_kv_blocks(
        torch.ones_like(rows),
        indices,
        (rows > 0).int(),
        (indices - 1).clamp(min=0),
        mask_mod=lambda batch, head, query, key: key <= query,
    )


def test_flexs_lists_overrule_its_mask_mod(device, launches):
    queries, keys = torch.arange(384, device=device)[:, None], torch.arange(384, device=device)
    expected = (keys <= queries) & (keys // 128 >= queries // 128 - 1)
    assert torch.equal(prepare_mask(banded_block_mask(device, 384)).dense()[0, 0], expected)
    assert launches


@pytest.mark.gpu
def test_a_block_mask_of_128k_tokens_stays_small(device):
    flex = banded_block_mask(device, 2**17)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    prepared = prepare_mask(flex)
    assert torch.cuda.memory_allocated() - before < 32 * 2**20  # As bools it would take 16 GiB.
    assert torch.cuda.max_memory_allocated() - before < 256 * 2**20
    assert prepared.shape == (1, 1, 2**17, 2**17)
