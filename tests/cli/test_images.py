"""Images in the commands and the pages."""

import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

import lit_rl
from lit_rl import Observation
from lit_rl.callbacks import SampleLogger
from lit_rl.datamodules import TextDataModule
from lit_rl.runs.folder import read_rows
from lit_rl.training.memory import peaks
from tests import tiny, tiny_vision
from tests.rollouts import seeing
from tests.tiny_vision import picture

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)
GRPO = ["--model=GRPO", "--model.reward=tests.tiny.vowels", "--model.sampling.max_new_tokens=5", "--model.group_size=2"]


class Lamp:
    def step(self, reply):
        return Observation(Image.new("RGB", (16, 16), GREEN))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_vision.save("idefics3", tmp_path_factory.mktemp("idefics3"))


@pytest.fixture
def data():
    """Rows that differ only in their picture: a file, a data URI, and none."""
    Path("data").mkdir()
    Image.new("RGB", (400, 200), RED).save("data/red.png")
    images = ["red.png", seeing.uri(Image.new("RGB", (400, 200), BLUE)), None]
    Path("data/rows.jsonl").write_text("".join(json.dumps({"prompt": "so?", "image": x}) + "\n" for x in images))
    return "data/rows.jsonl"


def colour(image):
    """JPEG shifts it a little."""
    return tuple(255 * (level > 128) for level in image.getpixel((0, 0)))


def on_page(path):
    return [seeing.opened(uri) for uri in re.findall(r'class="seen"[^>]* src="([^"]+)"', Path(path).read_text())]


def colours_read_by(algorithm, model, file):
    _, split = tiny.prepared(TextDataModule(file), algorithm, settings={"source": model})
    return [[colour(shown.open()) for shown in dict.fromkeys(record["pictures"])] for record in split.records]


@pytest.mark.parametrize(
    ("flag", "name", "algorithm"),
    [("--best", "a.jsonl", "SFT"), ("--best", "a.csv", "SFT"), ("--pairs", "a.jsonl", "DPO")],
)
def test_the_next_stage_reads_what_predict_writes(cli, model, data, flag, name, algorithm, monkeypatch):
    printed = cli(
        "predict", *GRPO, "--model.policy", model, "--input", data, "--candidates=4", flag, f"--output=out/{name}"
    )
    assert "user: [image]so?" in printed
    assert len(list(Path("out/a_images").iterdir())) == 1  # The user's own file is not copied.
    Path("out").rename("moved")
    assert colours_read_by(algorithm, model, f"moved/{name}") == [[RED], [BLUE], []]


def test_an_episodes_images_are_written_too(cli, model, data):
    episodes = [f"--model.environment={__name__}.Lamp", "--model.max_turns=2", "--prompts", "so?"]
    cli("predict", *GRPO, "--model.policy", model, *episodes, "--images=data/red.png", "--output=a.jsonl")
    assert colours_read_by("SFT", model, "a.jsonl") == [[RED, GREEN]]
    assert next(read_rows(Path("a.jsonl")))["images"] == ["data/red.png"]
    assert "--images goes with --prompts" in cli("predict", *GRPO, "--model.policy", model, "--images=a", fails=True)


def test_preview_counts_and_draws_them(cli, model, data, monkeypatch):
    flags = ["preview", *GRPO, "--model.policy", model, "--data.train", data, "--data.batch_size=3"]
    printed = cli(*flags)
    plain = tiny_vision.plain_inputs(
        tiny_vision.processor("idefics3"), tiny_vision.chat(), [Image.open("data/red.png")]
    )
    tokens = int((plain["input_ids"] == tiny_vision.IMAGE_TOKEN).sum())
    assert f"Image 1: 400 by 200 pixels, {tokens} tokens, {Path('data/red.png').absolute()}" in printed
    assert "⟨image × 4⟩" in printed and "▀" not in printed
    for name, value in {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm", "NO_COLOR": ""}.items():
        monkeypatch.setenv(name, value)
    assert cli(*flags, "--rows=1").count("\x1b[38;2;255;0;0;48;2;255;0;0m▀") == 32 * 8


def counts(images):
    return list(map(len, images))


def test_preview_of_an_episode_whose_images_are_all_its_environments(cli, model):
    episodes = [f"--model.environment={__name__}.Lamp", "--model.max_turns=2", f"--model.reward={__name__}.counts"]
    printed = cli("preview", *GRPO, "--model.policy", model, *episodes, '--data.train=["a"]', "--data.as_chat=true")
    assert "Image 1: 16 by 16 pixels" in printed and "failed" not in printed


def test_the_report_and_the_comparison_show_them_small(cli, model, data):
    flags = ["--data.train", data, "--data.validation", data, "--data.batch_size=3", "--trainer.max_steps=1"]
    flags += [f"--model.environment={__name__}.Lamp", "--model.max_turns=2", "--model.lr=0.1"]
    flags += ['--model.processor_kwargs={"do_image_splitting": false}', "--trainer.default_root_dir=run"]
    cli("fit", *GRPO, "--model.policy", model, *flags)
    cli("report", "run", "--output=report.html")
    shown = on_page("report.html")
    assert list(map(colour, shown)) == [RED, *[GREEN] * 4, BLUE, *[GREEN] * 8] and shown[0].size == (192, 96)
    assert Path("run/samples.jsonl").stat().st_size < 30_000 and "Picture" not in Path("run/samples.jsonl").read_text()
    cli("compare", "run", "--candidates=2", "--output=compared.json")
    assert {RED, GREEN, BLUE} == set(map(colour, on_page("compared.html")))
    assert json.loads(Path("compared.json").read_text())["kl"]["b"] > 0
    shutil.copytree(model, "tiled")  # It gives an image more tokens than the run did.
    cli("compare", "tiled", "run", "--output=compared.json")
    assert "kl" not in json.loads(Path("compared.json").read_text())


def test_a_run_keeps_its_earliest_and_its_latest_thumbnails():
    data = TextDataModule([{"prompt": "so", "image": picture(i)} for i in range(5)], batch_size=1, shuffle=False)
    tiny.fit(seeing.module(group_size=2), data, 5, callbacks=[SampleLogger(max_images=3)])
    names = [row["prompt"][0]["content"][0]["image"] for row in read_rows(Path("samples.jsonl"))][::2]
    assert [Path(name).exists() for name in names] == [True, False, False, True, True]


def test_a_plan_counts_them_as_the_run_does(cli, model, data):
    def planned(rows, *flags):
        printed = cli(
            "plan",
            *GRPO,
            "--model.policy",
            model,
            "--data.train",
            rows,
            "--data.batch_size=3",
            *flags,
            "--output=plan.json",
        )
        return json.loads(Path("plan.json").read_text()) | {"printed": printed}

    frozen = planned(data)
    assert "12 tokens of a row are images. The largest image, of 400 by 200 pixels, takes 12." in frozen["printed"]
    module = tiny.module("GRPO", source=model, group_size=2, sampling=lit_rl.Sampling(5))
    tiny.fit(module, TextDataModule(data, batch_size=3), accelerator="cpu")
    assert frozen["phases"] == peaks(module.room.run, module.room.limits) and "encode images" in frozen["phases"]
