"""Run by `test_distributed.py` under torchrun: each engine against one unswapped process."""

import copy
import importlib.util

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fusedformer as ff
from fusedformer.kernels.runtime.launch import record_launches
from tests.transformer.swap.helpers import assert_same, ran, randomise, step
from tests.transformer.swap.user_models import Block, Mixed


def gradients(model):
    grads = {name: p.grad for name, p in model.named_parameters()}
    return {name: g.full_tensor() if isinstance(g, DTensor) else g for name, g in grads.items()}


def data_parallel(wrap):
    original, x, target = randomise(Mixed()), torch.randn(2, 5, 16), torch.randn(2, 5, 16)
    F.mse_loss(original(x), target).backward()
    model = copy.deepcopy(original)
    mine = slice(dist.get_rank(), dist.get_rank() + 1)
    wrapped = wrap(model)
    F.mse_loss(wrapped(x[mine]), target[mine]).backward()
    assert_same(gradients(model), gradients(original))
    return model, original, x


def ddp(mesh):
    data_parallel(lambda model: ff.swap(model) and nn.parallel.DistributedDataParallel(model))


def shard(model, mesh):
    for module in (model.block.attn, model.layer, model.norm, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp_after_swap(mesh):
    model, original, x = data_parallel(lambda model: ff.swap(model) and shard(model, mesh))
    ff.unswap(model)
    with record_launches() as launches:
        assert_same(model(x), original(x))
    assert isinstance(model.layer, FSDPModule) and not launches


def fsdp_before_swap(mesh):
    data_parallel(lambda model: ff.swap(shard(model, mesh), strict=True) and model)


def over_heads(mesh, local):
    original, x = randomise(Block()), torch.randn(2, 5, 16)
    model = copy.deepcopy(original)
    plan = {name: ColwiseParallel(use_local_output=local) for name in ("query", "key", "value")}
    parallelize_module(model.attn, mesh, {**plan, "out": RowwiseParallel()})
    ff.swap(model, strict=True)
    assert_same(step(model, lambda m: m(x))[0], step(original, lambda m: m(x))[0])
    assert_same(gradients(model), gradients(original))


def local_heads(mesh):
    over_heads(mesh, local=True)


def dtensor_heads(mesh):
    over_heads(mesh, local=False)


class Biased(nn.Module):
    def forward(self, x, bias):
        return F.scaled_dot_product_attention(x, x, x, bias)


def dtensor_bias_and_sequence_parallel_norm(mesh):
    for bias_heads in (1, 2):
        x, bias = torch.randn(2, 2, 5, 8), torch.randn(bias_heads, 5, 5, requires_grad=True)
        Biased()(x, bias).square().sum().backward()
        shared = distribute_tensor(bias.detach(), mesh, [Replicate()]).requires_grad_()
        ff.swap(module := Biased(), strict=True)
        module(
            distribute_tensor(x, mesh, [Shard(1)]), shared
        ).full_tensor().square().sum().backward()
        assert_same(shared.grad.full_tensor(), bias.grad)

    original, x = randomise(nn.LayerNorm(16)), torch.randn(2, 5, 16)  # 5 splits unevenly.
    ff.swap(norm := copy.deepcopy(original))
    parallelize_module(norm, mesh, SequenceParallel())
    out, _ = step(norm, lambda m: m(distribute_tensor(x, mesh, [Shard(1)])).full_tensor())
    assert_same(out, step(original, lambda m: m(x))[0])
    assert_same(gradients(norm), gradients(original))


def transformers_heads(mesh):
    from tests.transformer.swap.families import batch, build

    for local in (True, False):
        original, inputs = build("bert").bert, batch("bert", "cpu")
        model = copy.deepcopy(original)
        ff.swap(model, strict=True)
        plan = {
            f"self.{n}": ColwiseParallel(use_local_output=local) for n in ("query", "key", "value")
        }
        plan["output.dense"] = RowwiseParallel()
        parallelize_module(model.encoder.layer[0].attention, mesh, plan)
        outs = [step(each, lambda m, i=inputs: m(**i)[0])[0] for each in (model, original)]
        assert_same(*outs)
        assert_same(gradients(model), gradients(original))


CASES = (
    ddp,
    fsdp_after_swap,
    fsdp_before_swap,
    local_heads,
    dtensor_heads,
    dtensor_bias_and_sequence_parallel_norm,
    *([transformers_heads] if importlib.util.find_spec("transformers") else []),
)

if __name__ == "__main__":
    dist.init_process_group("gloo")
    device_mesh = init_device_mesh("cpu", (2,))
    for case in CASES:
        torch.manual_seed(0)
        with ff.interpret(), record_launches() as recorded:
            case(device_mesh)
        assert ran(recorded) >= {"attention", "norm"}, case.__name__
        print(f"passed {case.__name__}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()
