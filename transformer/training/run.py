"""One training run: its model, data, steps and evaluations, alone or as one rank of several."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from fusedformer.transformer.generation.translation import Translator
from fusedformer.transformer.models.encoder_decoder import EncoderDecoder
from fusedformer.transformer.models.gpt import GPT
from fusedformer.transformer.training import losses
from fusedformer.transformer.training.checkpoint import ADAM_STATE, Checkpoint
from fusedformer.transformer.training.packing import pack
from fusedformer.transformer.training.recipe import Recipe
from fusedformer.transformer.training.steps import (
    EvaluationStep,
    TrainingStep,
    text_optimizer,
    translation_optimizer,
)
from fusedformer.transformer.training.tasks import Batch, CopyTask, Task, task_for
from fusedformer.transformer.training.text import BOS, EOS, PAD

# Tokens in one evaluation batch: enough to fill a GPU, or few enough for a CPU's cache.
_EVALUATION_TOKENS = {"cuda": 1 << 17, "cpu": 1 << 11}


class Run:
    """Trains `recipe` on `device`, one `advance()` at a time.

    In a process group, every rank builds the same batch and takes its share, so that the gradient
    is a single process's. DDP's collectives keep those steps out of CUDA graphs.

    Args:
        recipe: What to train.
        device: Where.
        naive: Use the naive model, PyTorch's default optimiser and no graphs.
        autocast: `torch.bfloat16` for mixed precision.
        resume: The state to go on from.
        task: The data, if not what the recipe names.
    """

    def __init__(
        self,
        recipe: Recipe,
        device: torch.device,
        *,
        naive: bool = False,
        autocast: torch.dtype | None = None,
        resume: Checkpoint | None = None,
        task: Task | None = None,
    ) -> None:
        self.recipe, self.device, self.naive = recipe, device, naive
        self.rank, self.ranks = 0, 1
        if dist.is_available() and dist.is_initialized():
            self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        if recipe.batch_size < self.ranks:
            raise ValueError(
                f"Expected a batch size of at least {self.ranks}, one row for each process, "
                f"got {recipe.batch_size}."
            )
        self.task = task or task_for(recipe, 0 if naive else _EVALUATION_TOKENS.get(device.type, 0))
        self.step = self.tokens = 0
        self.is_mid_step = False

        torch.default_generator.manual_seed(recipe.seed)
        with torch.device("cpu"):  # A seed gives the same weights for every device.
            model = recipe.build(self.task.vocabularies)
        self.model = model.to(device)
        # The published run draws its batches from where the initialisation left off.
        self._batches = torch.Generator().set_state(torch.get_rng_state())
        self._batches_after_evaluation = self._batches
        self._dropout = torch.default_generator
        if device.type == "cuda":
            index = next(self.model.parameters()).device.index
            self._dropout = torch.cuda.default_generators[index]

        optimizer = text_optimizer if isinstance(self.model, GPT) else translation_optimizer
        self._optimizer = optimizer(self.model, recipe.learning_rate, fused=not naive)
        if isinstance(self.model, EncoderDecoder):
            self._translate = Translator(self.model, autocast=autocast)
        if resume is not None:
            self._restore(resume)
        loss, graphed = _loss_of(self.model, naive), not naive and self.ranks == 1
        self._evaluate = EvaluationStep(loss, graphed=graphed, autocast=autocast)
        if self.ranks > 1:
            loss = DistributedDataParallel(loss, broadcast_buffers=False)
        self._train = TrainingStep(loss, self._optimizer, graphed=graphed, autocast=autocast)

    @property
    def evaluation_is_due(self) -> bool:
        """Evaluations come before every `evaluate_every`th step, and before the last."""
        return self.step % self.recipe.evaluate_every == 0 or self.step == self.recipe.steps - 1

    def advance(self) -> Tensor:
        """Take one step, and return this rank's loss without waiting for it."""
        self.is_mid_step = True  # Stays so if the step fails, perhaps after half an update.
        self._batches = self._batches_after_evaluation
        batch = self.task.batch(self.step, self._batches)
        tokens, weight = self._count(batch), 1.0
        if self.ranks > 1:
            batch = Batch(*(each[self.rank :: self.ranks] for each in batch))
            weight = self._count(batch) * self.ranks / tokens
        if self.recipe.warmup:
            self._train.set_learning_rate(self.recipe.rate_at(self.step))
        # With a seed for each step and rank, resuming needs no record of the dropout's state.
        self._dropout.manual_seed(hash((self.recipe.seed, self.step, self.rank)) % 2**63)
        loss = self._train(*self._arguments(batch), weight=weight)
        self.step += 1
        self.tokens += tokens
        self.is_mid_step = False
        return loss

    def evaluate(self) -> dict[str, float]:
        """The mean loss of each split, by its name. This waits for the device."""
        # A checkpoint has the state from before the evaluation, which a resumed run repeats.
        generator = torch.Generator().set_state(self._batches.get_state())
        # Where a run happens to end must not change the batches of one that goes on from it.
        if self.step % self.recipe.evaluate_every == 0:
            self._batches_after_evaluation = generator
        return {name: self._mean(batches) for name, batches in self.task.evaluation(generator)}

    def exact_copies(self) -> float | None:
        """In the copy task, the share of held-out sequences that greedy decoding gets right."""
        if not isinstance(self.task, CopyTask):
            return None
        source, target = (torch.cat(side) for side in zip(*self.task.held_out(), strict=True))
        copies = self._translate(source, source.size(1), bos=BOS, eos=EOS, pad=PAD).cpu()
        copies = F.pad(copies, (0, target.size(1) - copies.size(1)), value=PAD)
        return (copies == target).all(dim=1).float().mean().item()

    def checkpoint(self) -> Checkpoint:
        """The present state. Its tensors are the live ones."""
        training = {"batches": self._batches.get_state()}
        for name, parameter in self.model.named_parameters():
            for key, value in self._optimizer.state.get(parameter, {}).items():
                training[f"{key}.{name}"] = value
        task, weights = self.task, self.model.state_dict()
        return Checkpoint(self.recipe, task.vocabularies, task.digest, self.step, weights, training)

    def _restore(self, checkpoint: Checkpoint) -> None:
        if checkpoint.digest != self.task.digest:
            raise ValueError(
                f"The checkpoint was trained on other data than {self.task.summary}. "
                "Resume with the same text, or start a new run."
            )
        self.step = checkpoint.step
        self.model.load_state_dict(checkpoint.weights)
        saved = checkpoint.training
        self._batches.set_state(saved["batches"])
        state = self._optimizer.state_dict()
        state["state"] = {
            index: {key: saved[f"{key}.{name}"].clone() for key in ADAM_STATE}
            for index, (name, _) in enumerate(self.model.named_parameters())
            if f"step.{name}" in saved
        }
        self._optimizer.load_state_dict(state)

    def _mean(self, batches: Iterable[Batch]) -> float:
        total, tokens = torch.zeros((), dtype=torch.float64, device=self.device), 0
        for index, batch in enumerate(batches):
            count = self._count(batch)
            tokens += count
            if index % self.ranks == self.rank:
                total.add_(self._evaluate(*self._arguments(batch)), alpha=count)
        if self.ranks > 1:
            dist.all_reduce(total)
        return total.item() / tokens

    def _count(self, batch: Batch) -> int:
        """How many tokens the loss is a mean of."""
        if isinstance(self.model, GPT):
            return batch.targets.numel()
        return int((batch.targets[:, 1:] != PAD).sum())

    def _arguments(self, batch: Batch) -> Iterable[Tensor | int]:
        if isinstance(self.model, EncoderDecoder) and not self.naive:
            return pack(*batch, PAD, buckets=self._train.graphs.enabled)
        return batch


def _loss_of(model: GPT | EncoderDecoder, naive: bool) -> nn.Module:
    if isinstance(model, GPT):
        return losses.NaiveTextLoss(model) if naive else losses.FusedTextLoss(model)
    return losses.NaiveTranslationLoss(model) if naive else losses.PackedTranslationLoss(model)
