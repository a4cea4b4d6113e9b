from types import SimpleNamespace

import lightning as L
import pytest

from lit_rl import UsageError
from lit_rl.datamodules import TextDataModule
from tests import tiny

ROWS = [f"row {n}" for n in range(14)]


def served(train=ROWS, batch_size=4, rank=0, ranks=1, **options):
    """A prepared data module, as one of several ranks has it."""
    data, module = TextDataModule(train, batch_size=batch_size, **options), tiny.module("GRPO")
    data.prepare_for(module, "fit")
    data.trainer = SimpleNamespace(
        lightning_module=module,
        global_step=0,
        global_rank=rank,
        world_size=ranks,
        limit_train_batches=1.0,
        overfit_batches=0,
    )
    return data


@pytest.mark.parametrize("limit", [1.0, 3])
def test_batch_at_foretells_the_loader_across_epochs(limit):
    foretold, seen = [], []

    class Peek(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, _):
            seen.append(batch.prompts.prompts)
            foretold.append(trainer.datamodule.batch_at(trainer.global_step + 2).prompts.prompts)
            trainer.datamodule.spare_batch(trainer.global_step, 0)

    tiny.fit(tiny.module("REINFORCE"), ROWS, steps=8, callbacks=[Peek()], limit_train_batches=limit)
    assert foretold[:-2] == seen[2:]


def test_spare_batches_repeat_no_row_until_the_data_runs_out():
    data = served()
    first, *spares = [b.prompts.prompts for b in (data.batch_at(1), *(data.spare_batch(1, n) for n in range(4)))]
    assert sorted([*first, *spares[0], *spares[1], *spares[2][:2]]) == sorted(ROWS)
    assert [len(set(spare)) for spare in spares] == [4] * 4
    assert data.spare_batch(2, 0).prompts.prompts != spares[0]


def test_two_ranks_share_the_spare_batch_of_one():
    whole = served().spare_batch(5, 1).prompts
    halves = [served(batch_size=2, rank=rank, ranks=2).spare_batch(5, 1).prompts for rank in (0, 1)]
    assert halves[0].prompts + halves[1].prompts == whole.prompts
    assert [half.index.tolist() for half in halves] == [[0, 1], [2, 3]]


def test_a_message_names_the_stage_in_plain_words():
    with pytest.raises(UsageError, match="no data to test on. Give the data module `test`"):
        tiny.trainer().test(tiny.module("GRPO"), TextDataModule(ROWS))
