"""The batches of a run."""

import torch

from fusedformer.transformer.training.recipe import Recipe
from fusedformer.transformer.training.tasks import TranslationTask


def test_an_epoch_has_every_training_pair_once_and_none_held_out(tmp_path):
    path = tmp_path / "both"
    path.write_text("\n".join(f"w{n}" for n in range(120)))
    recipe = Recipe("encoder-decoder", batch_size=12)
    task, generator = TranslationTask(path, path, recipe), torch.Generator()
    seen = torch.cat([task.batch(step, generator).inputs[:, 0] for step in range(19)]).tolist()
    (held_out,) = dict(task.evaluation(generator))["val"]
    assert len({*seen[:114], *held_out.inputs[:, 0].tolist()}) == 120
    assert sorted(seen[:114]) == sorted(seen[114:])
    assert seen[:114] != seen[114:]
