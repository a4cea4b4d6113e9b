"""DPO and KTO with another model than the policy's start as their reference."""

import pytest
import torch
import torch.nn.functional as F

import lit_rl
from lit_rl import UsageError
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.datamodules import TextDataModule
from tests import tiny
from tests.algorithms.test_distill import LAST, named, wide

LABELLED = [row | {"label": i % 2} for i, row in enumerate(tiny.SCORED[:4])]
ROWS = {"DPO": tiny.PAIRS[:4], "KTO": LABELLED}


def validated(module):
    data = TextDataModule(validation=ROWS[type(module).__name__], batch_size=4)
    return tiny.trainer().validate(module, data, verbose=False)[0]["val/loss"]


@torch.no_grad()
def plain_loss(algorithm, policy, reference):
    tokenizer = tiny.tokenizer_for("gpt2")

    def gain(row, reply):
        ids = tokenizer.encode(row["prompt"]), [*tokenizer.encode(reply, add_special_tokens=False), tiny.EOS]
        return (tiny.plain_log_probs(policy, *ids) - tiny.plain_log_probs(reference, *ids)).sum()

    rows = ROWS[algorithm]
    if algorithm == "DPO":
        return -float(sum(F.logsigmoid(0.1 * (gain(r, r["chosen"]) - gain(r, r["rejected"]))) for r in rows)) / 4
    z = max(sum(gain(row, rows[i - 1]["completion"]) for i, row in enumerate(rows)) / 4, 0)
    return float(sum(torch.sigmoid(0.1 * (gain(r, r["completion"]) - z) * (1 - 2 * r["label"])) for r in rows)) / 4


@pytest.mark.parametrize(("algorithm", "by_name", "lora"), [("DPO", True, {"r": 2}), ("KTO", False, None)])
def test_it_is_used_saved_exported_and_resumed(saved, algorithm, by_name, lora):
    def make(given=True):
        torch.manual_seed(0)
        reference = (named(wide()) if by_name else wide()) if given else None
        return tiny.module(algorithm, source=saved("gpt2"), lr=1e-2, lora=lora, reference=reference)

    history = tiny.fit(whole := make(), TextDataModule(ROWS[algorithm], batch_size=4, shuffle=False), steps=2)
    assert history["loss"][0] == pytest.approx(plain_loss(algorithm, tiny.model("gpt2"), wide()), abs=1e-5)
    tiny.fit(
        first := make(), TextDataModule(ROWS[algorithm], batch_size=4, shuffle=False), callbacks=[SafeCheckpoint()]
    )
    first.export("export")
    expected = plain_loss(algorithm, first.policy.model, wide())
    for path in (LAST, "export"):
        assert validated(lit_rl.load(path)) == pytest.approx(expected, abs=1e-5)
    for given in (True, False):
        data = TextDataModule(ROWS[algorithm], batch_size=4, shuffle=False)
        tiny.fit(resumed := make(given), data, steps=2, ckpt_path=LAST)
        assert torch.equal(tiny.weights(resumed), tiny.weights(whole))


@pytest.mark.parametrize("algorithm", ROWS)
def test_another_vocabulary_is_refused(algorithm):
    with pytest.raises(UsageError, match="another vocabulary"):
        tiny.module(algorithm, reference=named(wide(), tokenizer=tiny.letters(5)))
