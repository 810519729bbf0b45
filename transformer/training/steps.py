"""A training step and an evaluation step around any loss module, replayed as CUDA graphs."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fusedformer.transformer.execution import device_of, evaluating, precision
from fusedformer.transformer.graphs import Graphed, renew_accumulators


def text_optimizer(model: nn.Module, lr: float = 1e-3, *, fused: bool = True) -> torch.optim.AdamW:
    """The GPT's AdamW. If `fused`, it is one kernel that a CUDA graph can hold."""
    return torch.optim.AdamW(model.parameters(), **_options(model, lr, fused))


def translation_optimizer(
    model: nn.Module, lr: float = 1e-4, *, fused: bool = True
) -> torch.optim.Adam:
    """The encoder-decoder's Adam. If `fused`, it is one kernel that a CUDA graph can hold."""
    options = _options(model, lr, fused)
    return torch.optim.Adam(model.parameters(), betas=(0.9, 0.98), eps=1e-9, **options)


def _options(model: nn.Module, lr: float, fused: bool) -> dict[str, Any]:
    if not fused:
        return {"lr": lr}
    # A graph would freeze a number, but reads a tensor on every replay. Only the CPU's kernel takes
    # the rate unrounded.
    device = device_of(model)
    dtype = torch.float64 if device.type == "cpu" else torch.float32
    rate = torch.tensor(lr, dtype=dtype, device=device)
    return {"lr": rate, "fused": True, "capturable": device.type == "cuda"}


class TrainingStep:
    """Forward, backward and one update, in training mode, with no wait for the device.

    Args:
        loss: From a batch to a scalar: one of `training.losses`, or any module that does not wait.
        optimizer: If `graphed`, a capturable one, such as `text_optimizer` makes.
        graphed: On CUDA, replay a graph for shapes that have been seen before. The parameters and
            the optimiser's state must then stay where they are. DDP's steps are never captured.
        autocast: `torch.bfloat16` for mixed precision.
    """

    def __init__(
        self,
        loss: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        graphed: bool = True,
        autocast: torch.dtype | None = None,
    ) -> None:
        if autocast not in (None, torch.bfloat16):
            raise ValueError(
                f"Expected autocast to be None or torch.bfloat16, got {autocast}. "
                "This step does not scale the loss, as float16 would need."
            )
        self._loss, self._optimizer, self._autocast = loss, optimizer, autocast
        self._device = device_of(loss)
        distributed = any(isinstance(module, DistributedDataParallel) for module in loss.modules())
        self.graphs = Graphed(self._run, self._device, enabled=graphed and not distributed)

    def __call__(self, *batch: Tensor | int, weight: float = 1.0) -> Tensor:
        """Train on `batch`, from the host or the device, and return its loss before the update.

        `weight` scales the gradient: under DDP, this rank's tokens over the mean of all ranks'.
        """
        return self.graphs(weight, *batch).clone()

    def set_learning_rate(self, lr: float) -> None:
        """Use `lr` from the next step on, also in the graphs that exist."""
        for group in self._optimizer.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(lr)
            elif self.graphs.captures:
                raise ValueError(
                    "Expected the optimiser's lr to be a tensor, got a number, which the captured "
                    "graph has frozen. Build the optimiser with lr=torch.tensor(...)."
                )
            else:
                group["lr"] = lr

    def _run(self, weight: float, *batch: Tensor | int) -> Tensor:
        if not all(module.training for module in self._loss.modules()):
            self._loss.train()
        self._optimizer.zero_grad()
        if self.graphs.enabled:
            renew_accumulators(leaf for leaf in self._loss.parameters() if leaf.requires_grad)
        with torch.enable_grad(), precision(self._device, self._autocast):
            loss: Tensor = self._loss(*batch)
            weighted = loss if weight == 1.0 else loss * weight
        weighted.backward()
        with warnings.catch_warnings():
            # Each shape's first step is meant to run outside a graph.
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()


class EvaluationStep:
    """The loss of a batch, without dropout or gradients. The options are `TrainingStep`'s."""

    def __init__(
        self, loss: nn.Module, *, graphed: bool = True, autocast: torch.dtype | None = None
    ) -> None:
        self._loss, self._autocast, self._device = loss, autocast, device_of(loss)
        self.graphs = Graphed(self._run, self._device, enabled=graphed)

    def __call__(self, *batch: Tensor | int) -> Tensor:
        return self.graphs(*batch).clone()

    def _run(self, *batch: Tensor | int) -> Tensor:
        with evaluating(self._loss), precision(self._device, self._autocast):
            loss: Tensor = self._loss(*batch)
        return loss
