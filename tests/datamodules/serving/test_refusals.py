"""Rows that would be trained on wrongly, or hardly at all, are refused with a mend that works."""

import datasets
import numpy as np
import pytest
from PIL import Image

from lit_rl import UsageError
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.datamodules import IMDBDataModule, TextDataModule
from lit_rl.datamodules.serving import streams
from tests import rows, tiny

PICTURE = Image.new("RGB", (2, 2))


def labelled(labels):
    return [{"prompt": f"p{n}", "completion": " so", "label": label} for n, label in enumerate(labels)]


def stream(data):
    return datasets.Dataset.from_list(data).to_iterable_dataset()


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK", 4)


@pytest.mark.parametrize("spell", [int, str, float])
def test_sft_asks_what_a_label_of_0_means(spell):
    data = labelled(map(spell, [1, 0, 0, 0, 1]))
    with pytest.raises(UsageError, match=r"first at train row 2.*'good': 'label'.*'class_label': 'label'"):
        tiny.prepared(data)
    good = tiny.prepared(data, columns={"good": "label"})[1].records
    assert [record["origin"] for record in good] == ["train row 1", "train row 5"]
    assert len(tiny.prepared(data, columns={"class_label": "label"})[1].records) == 5


@pytest.mark.parametrize("labels", [[0, 1, "unsure"], [0, 1, 99], [-1, 1, 1], [-1.0, 1.0, None]])
def test_sft_asks_whatever_other_labels_there_are(labels):
    with pytest.raises(UsageError, match="first at train row 1.*'good': 'label'"):
        tiny.prepared(labelled(labels))
    good = tiny.prepared(labelled(labels[:2]), columns={"good": "label"})[1].records
    assert [record["origin"] for record in good] == ["train row 2"]
    assert len(tiny.prepared(labelled(labels), columns={"class_label": "label"})[1].records) == 3


def test_labels_are_judged_across_blocks_and_sources():
    with pytest.raises(UsageError, match="first at train row 7"):
        tiny.prepared(stream(labelled([1] * 6 + [0])))[1].size(8)
    assert tiny.prepared(stream(labelled([0, 1, 2, 1, 0, 1, 0])))[1].size(8) == 7
    with pytest.raises(UsageError, match="first at bad: train row 1"):
        tiny.prepared({"good": labelled([1, 1]), "bad": labelled([0, 0])})


def test_a_label_that_is_the_reply_is_learnt():
    assert len(tiny.prepared(labelled("0110"), columns={"completion": "label"})[1].records) == 4


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("audio", {"array": np.zeros(4), "sampling_rate": 8}),
        ("video", b"\0"),
        ("image_url", "cat.png"),
        ("imagePath", "cat.png"),
        ("audio_file", "cat.wav"),
        ("video_paths", ["cat.mp4"]),
    ],
)
def test_media_is_refused_until_it_is_renamed(name, value):
    data = [tiny.SCORED[0] | {name: None}, tiny.SCORED[1] | {name: value}]
    with pytest.raises(UsageError, match=f"row 2: .*never see the `{name}`.*'unseen': '{name}'"):
        tiny.prepared(data)
    assert tiny.prepared(data, "GRPO", columns={"unseen": name})[1].records[1]["columns"]["unseen"] == value


def test_images_for_a_model_that_cannot_see_are_refused_unless_renamed_or_empty():
    data = [row | {"Image": PICTURE} for row in tiny.SCORED]
    assert tiny.prepared(data, "GRPO", columns={"unseen": "image"})[1].records[1]["columns"]["unseen"] == PICTURE
    with pytest.raises(UsageError, match="cannot see"):
        tiny.prepared(IMDBDataModule(datasets.Dataset.from_list([rows.IMDB[0] | {"image": PICTURE}])))
    empties = ["", [], [None], "[]", {"bytes": None, "path": None}, float("nan"), np.array([])]
    data = [row | {"images": empty} for row, empty in zip(tiny.SCORED, empties, strict=True)]
    assert len(tiny.prepared(data)[1].records) == 7


def test_data_that_would_mostly_be_dropped_is_refused():
    data = [{"prompt": "a", "completion": "b" * size} for size in [1] * 4 + [30] * 7]
    for source in (data, stream(data)):
        with pytest.raises(UsageError, match="Most of the .* would be dropped: kept 4 rows; dropped 7"):
            tiny.prepared(source, max_length=16)[1].size(11)
        assert tiny.prepared(source, max_length=16, truncation_side=None)[1].size(11) == 4


def test_data_that_would_mostly_be_cut_is_refused_until_a_limit_is_set():
    context = tiny.module("SFT").policy.context
    data = [{"prompt": "a" * context, "completion": "b"}] * 16
    with pytest.raises(UsageError, match="longer than the model's context"):
        tiny.prepared(data)
    assert tiny.prepared(data, max_length=context)[1].summary.cut == 16


def test_a_resume_on_changed_data_skips_no_row():
    def fit(prompts, steps, scheduler=None, **options):
        module, data = tiny.module("REINFORCE", scheduler=scheduler), TextDataModule(prompts, batch_size=4)
        return tiny.fit(module, data, steps, callbacks=[SafeCheckpoint()], **options)

    fit(tiny.PROMPTS, 1)
    changed = [*tiny.PROMPTS, "new"]
    with pytest.raises(UsageError, match="has changed.*set max_steps"):
        fit(changed, -1, "linear", max_epochs=1, ckpt_path="last")
    with pytest.warns(match="has changed"):
        history = fit(changed, -1, max_epochs=1, ckpt_path="last")
    assert sorted(sample["prompt"] for step in history.samples for sample in step) == sorted(changed)
