import warnings

import datasets
import pytest
import torch
from torch.testing import assert_close

import lit_rl
from lit_rl import UsageError
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.datamodules import IMDBDataModule, TextDataModule
from tests import rows, tiny
from tests.algorithms.test_against_trl import models, one_trl_step, ours

ROWS = [
    {"prompt": row["prompt"], "completion": row["completion"], "label": i % 2 == 0} for i, row in enumerate(tiny.SCORED)
]


def in_order(data=ROWS, validation=None, batch_size=7):
    return TextDataModule(data, validation, batch_size=batch_size, shuffle=False)


def test_the_loss_and_its_gradient_are_trls():
    policy, reference = models()
    tuned = tiny.module("SFT", "qwen3", policy, optimizer=tiny.sgd(0.1))  # It makes z, which is clamped at 0, count.
    tiny.fit(tuned, tiny.SCORED, batch_size=7, accelerator="cpu")
    tuned.export("tuned")
    policy = type(policy).from_pretrained("tuned")
    settings = {"beta": 0.3, "desirable_weight": 1.2, "undesirable_weight": 1.5}
    module = ours("KTO", policy, reference, micro_batch_size=2, **settings)
    history = tiny.fit(module, in_order(datasets.Dataset.from_list(ROWS).shuffle(seed=42)), accelerator="cpu")
    theirs = settings | {"per_device_train_batch_size": 7, "seed": 42}
    expected = one_trl_step("KTO", policy, ROWS, theirs, ref_model=reference)
    assert history["z"][0] > 0.5
    assert history["loss"][0] == pytest.approx(expected, rel=1e-4)
    assert_close(tiny.weights(module), tiny.weights(policy), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("family", tiny.CORE)
def test_it_starts_at_a_half_and_equals_a_naive_loop(family):
    module = tiny.module("KTO", family, optimizer=tiny.sgd(0.3), micro_batch_size=3)
    policy, reference = tiny.model(family), tiny.model(family)
    data = in_order(validation=ROWS)
    history = tiny.fit(module, data, steps=2, accelerator="cpu")
    assert [history[name][0] for name in ("loss", "accuracy", "z")] == pytest.approx([0.5, 0.5, 0], abs=1e-4)

    prompts = [module.tokenizer.encode(prompt) for prompt in tiny.PROMPTS]
    replies = [[*module.tokenizer.encode(reply, add_special_tokens=False), tiny.EOS] for reply in tiny.REPLIES]

    def ratio(*row):
        return (tiny.plain_log_probs(policy, *row) - tiny.plain_log_probs(reference, *row).detach()).sum()

    def loss():
        z = (sum(ratio(prompts[i], replies[i - 1]) for i in range(7)) / 7).clamp(min=0).detach()
        margins = [(ratio(prompts[i], replies[i]) - z) * (1 if ROWS[i]["label"] else -1) for i in range(7)]
        return sum(1 - torch.sigmoid(0.1 * margin) for margin in margins) / 7

    for _ in range(2):
        policy.zero_grad()
        loss().backward()
        torch.optim.SGD(policy.parameters(), 0.3).step()
    assert_close(tiny.weights(module), tiny.weights(policy), atol=2e-5, rtol=1e-3)
    validation = tiny.trainer().validate(module, data, verbose=False)[0]
    assert validation["val/loss"] == pytest.approx(loss().item(), abs=1e-4) and validation["val/loss"] < 0.5
    module.export("export")
    assert_close(type(policy).from_pretrained("export").state_dict(), module.policy.model.state_dict())
    assert type(lit_rl.load("export")) is lit_rl.KTO


def test_a_resume_is_exact_and_a_last_row_alone_has_no_baseline():
    whole, first, second = (tiny.module("KTO", lr=1e-2, undesirable_weight=1.1) for _ in range(3))
    history = tiny.fit(whole, in_order(batch_size=3), steps=4)
    assert history["z"][2] == 0
    tiny.fit(first, in_order(batch_size=3), steps=2, callbacks=[SafeCheckpoint()])
    tiny.fit(second, in_order(batch_size=3), steps=4, ckpt_path="checkpoints/last.ckpt")
    assert torch.equal(tiny.weights(second), tiny.weights(whole))


def test_a_long_prompt_with_another_rows_long_completion_is_cut_to_fit():
    data = [{"prompt": "a" * 14, "completion": "b", "label": True}, {"prompt": "a", "completion": "c" * 14, "label": 0}]
    module = tiny.module("KTO", source=tiny.model("gpt2", n_positions=16))
    assert tiny.fit(module, data)["loss"] == pytest.approx([0.5])


def test_labels_as_tables_spell_them_and_only_a_chats_last_reply():
    chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    labels = [True, "False", " TRUE ", 0, "1", 0.0]
    module, split = tiny.prepared([{"messages": chat, "label": label, "reward": 0.3} for label in labels], "KTO")
    assert [record["scores"] for record in split.records] == [[1], [0]] * 3
    assert module.tokenizer.decode(split.records[0]["completions"][0]) == "d</s>"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": "good"}, "The label is 'good'"),
        ({"label": 2}, "The label is 2"),
        ({"label": 0.5}, "The label is 0.5"),
        ({"label": None}, "There is no `label`"),
        ({"chosen": " a", "rejected": " b"}, ".*Use DPO for pairs"),
    ],
)
def test_a_label_that_is_not_true_or_false_is_refused(change, message):
    with pytest.raises(UsageError, match=f"row 2: {message}"):
        tiny.prepared([ROWS[0], ROWS[1] | change], "KTO")


def test_uneven_classes_are_pointed_out():
    uneven = [ROWS[0]] * 4 + [ROWS[1]]
    with pytest.warns(match="80% of the rows are good.* undesirable_weight=4 would"):
        tiny.fit(tiny.module("KTO"), uneven)
    with pytest.warns(match="Every `label` is true"):
        tiny.fit(tiny.module("KTO"), uneven[:4])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*KTO")
        tiny.fit(tiny.module("KTO", undesirable_weight=4), uneven)


@pytest.mark.parametrize("spell", [bool, str])
def test_sft_leaves_out_replies_that_are_marked_false(spell):
    with pytest.warns(match=r"kept 4 rows; dropped 3 \(a `label` that is false; first at .*row 2"):
        _, split = tiny.prepared([row | {"label": spell(row["label"])} for row in ROWS])
    assert [record["ids"] for record in split.records] == [r["ids"] for r in tiny.prepared(ROWS[::2])[1].records]


def test_sft_keeps_rows_whose_label_is_a_class():
    assert tiny.prepared([row | {"label": i % 3} for i, row in enumerate(ROWS)])[1].summary.rows == 7
    reviews = [row | {"label": bool(row["label"])} for row in rows.IMDB]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*`label`")
        for data in (rows.IMDB, reviews, IMDBDataModule(rows.IMDB), IMDBDataModule(reviews)):
            assert tiny.prepared(data)[1].summary.rows == 12
