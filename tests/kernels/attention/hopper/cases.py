"""Inputs for the Hopper kernels, and the check that they all go through."""

import contextlib
import functools
from unittest import mock

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels import accuracy, tiles
from fusedformer.kernels.accuracy.attention_terms import attention_terms
from fusedformer.kernels.attention.hopper import selection
from fusedformer.kernels.reference import attention as reference
from fusedformer.kernels.runtime.context import without_plans
from fusedformer.kernels.runtime.launch import record_launches
from tests.kernels.attention.harness import next_dropout_factors, qkv

BF16, FP16 = torch.bfloat16, torch.float16
HOPPER = {"attention_hopper_forward", "attention_hopper_backward"}
ON_HOPPER = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0),
        reason="needs compute capability 9.0",
    ),
    # A wrong barrier hangs a real GPU for good, and only ending the process frees it.
    pytest.mark.timeout(240, method="thread"),
]


@contextlib.contextmanager
def programs(count):
    """Launch at most `count` programs, so that even a small input gives each several work tiles."""
    launch = "fusedformer.kernels.attention.hopper.launch"
    with mock.patch(f"{launch}.multiprocessors", return_value=count), without_plans():
        yield


def check(q, k, v, *, lse=False, ran=HOPPER, **options):
    """Hold the outputs and all gradients to the accuracy rule, and prove which kernels `ran`."""
    inputs = {"q": q, "k": k, "v": v}
    if "sinks" in options:
        inputs["sinks"] = options.pop("sinks")
    exact = dict(options)
    if p := options.get("dropout_p"):
        exact["dropout_factors"] = next_dropout_factors(q.device, q.shape[:3], k.shape[2], p)
    name = "attention_with_lse" if lse else "attention"
    with tiles.forced(family="hopper"), record_launches() as launches:
        verdicts = accuracy.compare(
            functools.partial(getattr(ff, name), **options),
            functools.partial(getattr(reference, name), **exact),
            inputs,
            terms=functools.partial(attention_terms, **exact),
            dtype=q.dtype,
        )
    assert {launch.name for launch in launches} & HOPPER == ran
    accuracy.require(verdicts)


def documents(device, *lengths):
    """The causal mask of packed documents."""
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    return (ids[:, None] == ids).tril().to(device)


def full(device, dim):
    check(*qkv(device, (1, 2, 256, dim), 384, dtype=FP16))


def causal_ragged(device, dim):
    check(*qkv(device, (1, 3, 391, dim), dtype=BF16), causal=True)


def grouped_and_strided(device, dim):
    """Slices of one projection, laid inside a buffer of NaN."""
    buffer = torch.full((2, 140, 7, dim), torch.nan, device=device, dtype=BF16)
    buffer[:, 3:133, :6] = torch.randn(2, 130, 6, dim)
    q, k, v = buffer[:, 3:133, :6].transpose(1, 2).split([4, 1, 1], 1)
    check(*(x.requires_grad_() for x in (q, k, v)), scale=0.2)


def window_with_sinks(device, dim):
    sinks = torch.randn(2, device=device, requires_grad=True)
    inputs = qkv(device, (1, 2, 330, dim), 520, dtype=FP16)
    check(*inputs, window=(150, 20), q_offset=100, sinks=sinks, lse=True)


def rows_and_keys_that_see_nothing(device, dim):
    """Whole work tiles without a tile, in both passes."""
    check(*qkv(device, (1, 2, 400, dim), 400, dtype=BF16), causal=True, q_offset=-260)


def packed_documents_with_dropout(device, dim):
    mask = documents(device, 130, 7, 260, 31)
    check(*qkv(device, (1, 2, 428, dim), dtype=BF16, kv_heads=1), mask=mask, dropout_p=0.3)


def random_mask_by_head(device, dim):
    mask = (torch.rand(2, 2, 200, 135, device=device) > 0.4).mT
    mask[0, 1, :130] = False
    check(*qkv(device, (2, 2, 135, dim), 200, dtype=FP16), mask=mask)


def key_padding_and_causal(device, dim):
    real = torch.arange(300, device=device) < torch.tensor([[300], [100]], device=device)
    check(*qkv(device, (2, 1, 300, dim), dtype=BF16), mask=real[:, None, None], causal=True)


def dropout(device, dim):
    check(*qkv(device, (2, 2, 150, dim), 259, dtype=FP16), dropout_p=0.2)


def very_negative_scores(device, dim):
    """The zeros past the last key would outweigh all others, and overflow."""
    q, k, v = qkv(device, (1, 1, 129, dim), 193, dtype=BF16)
    q, k = torch.full_like(q, 6, requires_grad=True), torch.full_like(k, -6, requires_grad=True)
    check(q, k, v)


CASES = [
    full,
    causal_ragged,
    grouped_and_strided,
    window_with_sinks,
    rows_and_keys_that_see_nothing,
    packed_documents_with_dropout,
    random_mask_by_head,
    key_padding_and_causal,
    dropout,
    very_negative_scores,
]


def forward_candidates(dim, extras):
    variant = selection.HopperVariant(dim, 1024, 1024, banded=False, mask=extras, dropout=extras)
    return selection.FORWARD.candidates(selection.ARCHITECTURE, variant)[1:]


def with_forward_tiles(chosen):
    return tiles.forced({selection.FORWARD.kernel: chosen})
