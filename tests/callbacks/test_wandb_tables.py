"""The real client, offline, judged by the files that it writes."""

import json
from pathlib import Path

import pytest
import wandb
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from PIL import Image

from lit_rl.callbacks import SafeCheckpoint, WandbTables
from lit_rl.datamodules import TextDataModule
from lit_rl.rewards import Reward
from tests import tiny
from tests.distributed.launching import free_port
from tests.rollouts import seeing

pytestmark = pytest.mark.xdist_group("wandb")


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    yield
    wandb.teardown()


def logged(name, root=Path()):
    files = root.glob(f"wandb/offline-run-*/files/media/table/{name}*.table.json")
    tables = [json.loads(file.read_text()) for file in files]
    rows = [dict(zip(table["columns"], row, strict=True)) for table in tables for row in table["data"]]
    return sorted(rows, key=lambda row: row["step"])


def test_rows_beside_other_loggers_up_to_a_bound():
    module = tiny.module("RLOO", reward=[tiny.vowels, Reward(lambda prompts: [None, 1] * (len(prompts) // 2), "some")])
    loggers = [CSVLogger("."), TensorBoardLogger("board"), WandbLogger(offline=True)]
    tables = WandbTables(every_n_steps=1, max_samples=3, max_rows=8)
    history = tiny.fit(module, steps=4, callbacks=[tables], logger=loggers, log_every_n_steps=1)
    wandb.finish()
    expected = [
        {"step": step, "reward/vowels": s["rewards"]["vowels"], "reward/some": s["rewards"]["some"]}
        | {name: s[name] for name in ("prompt", "response", "reward", "kl", "length", "row")}
        for step, samples in enumerate(history.samples, 1)
        for s in samples[:3]
    ]
    assert logged("train/samples") == expected[:8]
    assert "train/reward" in next(Path("lightning_logs").glob("*/metrics.csv")).read_text()
    assert b"train/reward" in next(Path("board").rglob("events.*")).read_bytes()


def test_a_table_for_each_strength_and_the_same_id_after_a_resume():
    for steps, resume in ((1, None), (2, "last")):
        module, data = tiny.module("ILQL", guidance=2, reward=tiny.vowels), TextDataModule(tiny.SCORED, ["a", "b"])
        tiny.fit(module, data, steps, callbacks=[WandbTables(), SafeCheckpoint()], ckpt_path=resume)
    for strength in (0, 2):
        assert [row["step"] for row in logged(f"val/guidance_{strength}/samples")] == [1, 1, 2, 2]
    first, second = Path("wandb").glob("offline-run-*/run-*.wandb")
    assert first.name == second.name


def test_images_are_small_and_beside_their_rows():
    rows = [{"prompt": "none"}, {"prompt": "two", "images": [Image.new("RGB", (400, 200), c) for c in ("red", "blue")]}]
    data = TextDataModule(rows, batch_size=2, shuffle=False)
    tiny.fit(seeing.module(group_size=2), data, callbacks=[WandbTables()])
    plain, _, shown, _ = logged("train/samples")
    assert (plain["images"], shown["prompt"]) == (None, "user: [image][image]two")
    images = [Image.open(f) for f in Path().rglob("*") if f.is_file() and f.read_bytes().startswith(b"\xff\xd8")]
    assert {(image.size, image.getpixel((0, 0))[0] > 128) for image in images} == {
        ((192, 96), x) for x in (True, False)
    }
    assert len(shown["images"]) == 2


def test_without_a_login_it_goes_offline_instead_of_asking(monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
    with pytest.warns(match="no login"):
        tiny.fit(tiny.module("RLOO"), callbacks=[WandbTables()])
    assert len(logged("train/samples")) == 16
