"""From rows to tokens: layouts, special tokens, masks and bad rows."""

import copy
import math

import pytest
import torch

from lit_rl import Sampling, UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.datamodules.serving.collate import collate
from tests import tiny


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def marked(row, algorithm="SFT", family="gpt2", settings=None, **options):
    """Each sequence of a row as text, with the trained tokens in brackets."""
    module, split = tiny.prepared([row], algorithm, family, settings, **options)
    record, decode = split.records[0], module.tokenizer.decode
    texts = [
        decode(record["ids"]) + "".join(f"[{decode(i)}]" if m else decode(i) for i, m in zip(ids, mask, strict=True))
        for ids, mask in zip(record["completions"], record["masks"], strict=True)
    ]
    return " | ".join(texts).replace("][", "")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("hi", "<s>[hi</s>]"),
        ({"text": "hi"}, "<s>[hi</s>]"),
        ({"Prompt": "a", "COMPLETION": "b"}, "a[b</s>]"),
        ({"dialogue": ["a", "b", "c", "d"]}, "a[b]c[d</s>]"),
        (["a", "b", "c", "d"], "a[b]c[d</s>]"),
        ({"messages": chat("a", "b")}, "u:a</s>\na:[b</s>]"),
        ({"prompt": chat("a"), "completion": "b"}, "u:a</s>\na:[b</s>]"),
        (
            {"messages": [{"role": "system", "content": "s"}, *chat("a", "b", "b", "a")]},
            "s:s</s>\nu:a</s>\na:[b</s>]\nu:b</s>\na:[a</s>]",
        ),
    ],
)
def test_layouts_train_on_outputs_alone(row, expected):
    before = copy.deepcopy(row)
    assert marked(row) == expected
    assert row == before


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "cd"}, "a[b</s>] | a[cd</s>]"),
        ({"chosen": "x\nbot: yes sir", "rejected": "x\nbot: yes"}, "x\nbot:[ yes sir</s>] | x\nbot:[ yes</s>]"),
        ({"chosen": chat("a", "b"), "rejected": chat("a", "c")}, "u:a</s>\na:[b</s>] | u:a</s>\na:[c</s>]"),
    ],
)
def test_pairs(row, expected):
    assert marked(row, "DPO") == expected


@pytest.mark.parametrize("family", tiny.CORE)
def test_prompts_have_the_ids_of_plain_inference(family):
    module, split = tiny.prepared(["hi", {"prompt": chat("hi")}, ""], "RLOO", family)
    text, messages, empty = (record["sample_ids"] for record in split.records)
    assert text == module.tokenizer.encode("hi")
    assert messages == module.tokenizer.apply_chat_template(chat("hi"), add_generation_prompt=True)["input_ids"]
    assert empty == (module.tokenizer.encode("") or [tiny.BOS])


def test_special_tokens_and_templates():
    row = {"prompt": "a", "completion": "b"}
    assert marked(row, family="llama") == "<s>a[b</s>]"
    assert marked(row, family="llama", add_special_tokens=False) == "a[b</s>]"
    assert marked(row, family="llama", prompt_template="{bos}q:{prompt}{eos}") == "<s>q:a</s>[b</s>]"
    assert marked(row, family="t5") == "a</s>[b</s>]"
    assert marked(row, system_prompt="s") == "s:s</s>\nu:a</s>\na:[b</s>]"


@pytest.mark.parametrize(("prompt", "reply"), [("answer: ", "yes"), ("un", "able")])
def test_a_token_never_straddles_the_boundary(prompt, reply):
    tokenizer = tiny.tokenizer(merges=[(" ", "y"), ("n", "a")])
    assert len(tokenizer.encode(prompt + reply)) < len(prompt + reply)
    settings = {"tokenizer": tokenizer, "source": tiny.model("gpt2", vocab_size=len(tokenizer))}
    assert marked({"prompt": prompt, "completion": reply}, settings=settings) == f"{prompt}[{reply}</s>]"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{% for m in messages %}{{ m.content if m.role == 'user' }}{% endfor %}", "rewrites message 2"),
    ],
)
def test_a_template_that_cannot_be_masked_is_refused(template, message):
    with pytest.raises(UsageError, match=f"row 1: .*{message}"):
        marked({"messages": chat("a", "b")}, settings={"tokenizer": tiny.tokenizer(chat=template)})


def test_prompts_are_padded_on_the_left_and_outputs_on_the_right():
    _, split = tiny.prepared([["a", "bc"], ["ab", "c"]])
    rows = collate(split.records, [0, 1], []).rows
    assert rows.prompt_mask.tolist() == [[False, True], [True, True]]
    assert rows.mask.tolist() == [[True, True, True], [True, True, False]]


GOOD = {"prompt": "a", "completion": "b", "reward": 1, "chosen": None}


@pytest.mark.parametrize(
    ("algorithm", "row", "message"),
    [
        ("SFT", {"dialogue": ["a", "b", "c"]}, "odd number of turns"),
        ("SFT", {"messages": [{"role": "narrator", "content": "a"}]}, "must have a `role`"),
        ("SFT", {"prompt": "a"}, "no output"),
        ("SFT", {"question": "a"}, "columns="),
        ("SFT", {"question": "a", "completion": "b"}, "no `prompt`"),
        ("SFT", {"prompt": 7, "completion": "b"}, "must be text"),
        ("ILQL", GOOD | {"reward": None}, "score is missing"),
        ("ILQL", GOOD | {"reward": "high"}, "must be a number"),
        ("RewardModel", GOOD | {"reward": math.nan}, "must be a number"),
        ("RewardModel", {"prompt": "a", "chosen": "b"}, "both `chosen` and `rejected`"),
    ],
)
def test_a_bad_row_is_named(algorithm, row, message):
    with pytest.raises(UsageError, match=f"train row 2: .*{message}"):
        tiny.prepared([GOOD, row], algorithm)


@pytest.mark.parametrize(
    ("algorithm", "rows", "message"),
    [
        ("SFT", [], "no rows"),
        ("DPO", tiny.SCORED, "learns from pairs"),
        ("ILQL", [GOOD, GOOD], "Every score is 1"),
        ("RewardModel", tiny.SCORED + tiny.PAIRS, "mixes pairs"),
        ("RLOO", [{"text": "a"}], "needs prompts"),
    ],
)
def test_data_that_lacks_what_the_algorithm_needs(algorithm, rows, message):
    with pytest.raises(UsageError, match=message):
        tiny.prepared(rows, algorithm)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"chosen": " ", "rejected": "b"}, "an empty output"),
        ({"chosen": "b", "rejected": "b"}, "identical replies"),
        ({"chosen": "b" * 20 + "c", "rejected": "b" * 20 + "d"}, "the replies differ only past the cut"),
    ],
)
def test_skipped_rows_are_counted_and_reported(row, reason):
    with pytest.warns(match=rf"dropped 1 \({reason}; first at train row 2"):
        _, split = tiny.prepared([tiny.PAIRS[0], {"prompt": "a"} | row], "DPO", max_length=16, truncation_side="right")
    assert len(split.records) == 1


def test_an_empty_prompt_is_kept_and_reported():
    with pytest.warns(match="kept 2 rows; 1 have an empty prompt"):
        tiny.prepared([GOOD, GOOD | {"prompt": ""}])


def test_the_response_survives_a_cut():
    with pytest.warns(match="cut 1"):
        assert marked({"prompt": "a" * 20, "completion": "bcd"}, max_length=16) == "a" * 12 + "[bcd</s>]"


def test_an_overflowing_context_is_settled_before_training():
    settings = {"source": tiny.model("gpt2", n_positions=32), "sampling": Sampling(8, min_new_tokens=8)}
    with pytest.raises(UsageError, match="row 1: .*30 tokens.*context of 32"):
        tiny.prepared(["a" * 30], "RLOO", settings=settings)
    history = tiny.fit(tiny.module("RLOO", **settings), TextDataModule(["a" * 30], max_prompt_length=24))
    assert history["length"] == [8]


def test_a_generator_will_do_and_nothing_is_held_out_unasked():
    data = TextDataModule(prompt for prompt in tiny.PROMPTS)
    history = tiny.fit(tiny.module("REINFORCE"), data, steps=2)
    assert [sorted(s["prompt"] for s in samples) for samples in history.samples] == [sorted(tiny.PROMPTS)] * 2
    assert data.splits["validation"] == {}


def test_named_validation_sets():
    module = tiny.module("SFT")
    sets = {"short": tiny.SCORED[:2], "long": tiny.SCORED[2:]}
    tiny.trainer().validate(module, TextDataModule(validation=sets), verbose=False)
    named = dict(module.latest_metrics)
    for name, rows in sets.items():
        (alone,) = tiny.trainer().validate(module, TextDataModule(validation=rows), verbose=False)
        assert named[f"val/{name}/loss"] == pytest.approx(alone["val/loss"])


def test_ilql_scores_are_standardised_over_the_training_set():
    data = TextDataModule(tiny.SCORED, batch_size=7)
    tiny.fit(tiny.module("ILQL"), data)
    scores = next(iter(data.train_dataloader())).rows.extras["scores"]
    assert torch.std_mean(scores, correction=0) == pytest.approx((1, 0), abs=1e-6)
