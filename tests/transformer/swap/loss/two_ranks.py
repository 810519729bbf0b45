"""Run by `test_distributed.py` under torchrun: the fused loss against one unswapped process."""

import copy
import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import fusedformer as ff
from fusedformer.kernels.runtime.launch import record_launches
from tests.transformer.swap.families import build
from tests.transformer.swap.helpers import assert_same
from tests.transformer.swap.loss.support import ONLY_LOSS, fused_losses, gradients, labelled


def swapped(model):
    assert ff.swap(model, **ONLY_LOSS).swapped
    return model


def sharded(model, *groups):
    mesh = init_device_mesh("cpu", (2,))
    for group in (*model.model.layers, *groups, model):
        fully_shard(group, mesh=mesh)
    return model


# By name: whether the embeddings are tied, and how the model is distributed.
CASES = {
    "ddp": (True, lambda m: DistributedDataParallel(swapped(m), find_unused_parameters=True)),
    "fsdp": (True, lambda m: sharded(swapped(m))),
    "fsdp with the head apart": (False, lambda m: sharded(swapped(m), m.lm_head)),
    "fsdp before the swap": (False, lambda m: swapped(sharded(m, m.lm_head))),
    "fsdp as Accelerate groups it": (
        True,
        lambda m: sharded(swapped(m), [m.model.norm, m.model.embed_tokens, m.lm_head]),
    ),
}


def check(tied, distribute):
    """Two accumulated batches, of which each rank takes one row."""
    original = build("llama", tie_word_embeddings=tied)
    model = copy.deepcopy(original)
    wrapped, mine = distribute(model), slice(dist.get_rank(), dist.get_rank() + 1)
    for batch in (labelled("cpu"), labelled("cpu")):
        original(**batch, num_items_in_batch=14).loss.backward()
        out = wrapped(**{key: value[mine] for key, value in batch.items()}, num_items_in_batch=7)
        assert out.logits is None
        out.loss.backward()
    found = {
        n: g.full_tensor() if isinstance(g, DTensor) else g for n, g in gradients(model).items()
    }
    assert_same(found, gradients(original))


if __name__ == "__main__":
    warnings.simplefilter("error", ff.FallbackWarning)
    dist.init_process_group("gloo")
    for name, case in CASES.items():
        torch.manual_seed(0)
        with ff.interpret(), record_launches() as launches:
            check(*case)
        assert fused_losses(launches) == 2, name
        print(f"passed {name}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()
