"""From rows with images, in every layout and source, to the ids that the model's own processor gives."""

import base64
import csv
import functools
import http.server
import io
import json
import threading
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet
import pytest

import lit_rl
from lit_rl import UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.datamodules.reading import files, media
from lit_rl.datamodules.serving import preparing, streams
from lit_rl.datamodules.serving.loader import Loader
from lit_rl.datamodules.serving.store import MappedRecords
from lit_rl.text.pictures import picture_of
from lit_rl.types import FIRST_PICTURE_ID, Example
from tests import tiny, tiny_vision
from tests.tiny_vision import FAMILIES, IMAGE_TOKEN, picture

A, B = picture(1), picture(2, (32, 16))
SLOT = {"type": "image"}


def png(image):
    image.save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def uri(image):
    return "data:image/png;base64," + base64.b64encode(png(image)).decode()


def said(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


@functools.cache
def module(algorithm="GRPO", family="idefics3"):
    settings = {"reward": tiny.vowels, "sampling": {"max_new_tokens": 4}} if algorithm == "GRPO" else {}
    return getattr(lit_rl, algorithm)(tiny_vision.model(family), processor=tiny_vision.processor(family), **settings)


def split(rows, algorithm="GRPO", family="idefics3", **options):
    data = rows if isinstance(rows, TextDataModule) else TextDataModule(rows, **options)
    data.prepare_for(module(algorithm, family), "fit")
    return data.splits["train"][""]


def batch(*args, **options):
    return next(iter(Loader(split(*args, **options), 8, 0, 1)))


def seen(ids):
    """The ids as plain transformers has them, and the pixels of each picture that they name."""
    pixels = [picture_of(i).open().tobytes() for i in dict.fromkeys(ids) if i >= FIRST_PICTURE_ID]
    return [min(i, IMAGE_TOKEN) if i >= FIRST_PICTURE_ID else i for i in ids], pixels


def plain(messages, images, family="idefics3", cue=True):
    each = iter(images)
    filled = [m | {"content": [p | {"image": next(each)} if p == SLOT else p for p in m["content"]]} for m in messages]
    ids = tiny_vision.processor(family).apply_chat_template(filled, add_generation_prompt=cue, tokenize=True)
    return list(ids[0]), [image.tobytes() for image in images]


def between(first, second):
    return {"prompt": [said("user", "a", first, "b", second, "c")]}


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_are_those_of_the_processors_own_template(family):
    rows = [between(SLOT, SLOT) | {"images": [A, B]}, {"prompt": "a"}, {"prompt": "a", "image": B}]
    prompts = batch(rows, family=family).prompts
    chats = [(rows[0]["prompt"], [A, B]), ([said("user", "a")], []), ([said("user", SLOT, "a")], [B])]
    assert list(map(seen, prompts.prompt_lists())) == [plain(*chat, family) for chat in chats]
    assert list(map(len, prompts.pictures)) == [2, 0, 1]


def test_every_layout_gives_the_same_ids():
    marked = "a<image>b<image>c"
    rows = [
        between(SLOT | {"index": 1, "text": None}, SLOT | {"index": 0}) | {"Images": [B, A]},
        between({"type": "image", "image": np.asarray(A)}, SLOT) | {"image": png(B)},
        between(*({"type": "image_url", "image_url": {"url": uri(image)}} for image in (A, B))),
        between({"type": "input_image", "image_url": uri(A)}, {"type": "image", "base64": uri(B).split(",")[1]}),
        {"prompt": marked, "images": [{"bytes": png(A), "path": None}, uri(B).split(",")[1]], "image": A},
        {"prompt": [{"role": "user", "content": marked}], "images": json.dumps([uri(A), uri(B)])},
        {"conversations": [{"from": "human", "value": marked}, {"from": "gpt", "value": "d"}], "image": [A, B]},
        {"instruction": marked, "output": "d", "images": [A, B]},
    ]
    prompts = batch(rows).prompts
    assert list(map(seen, prompts.prompt_lists())) == [plain(between(SLOT, SLOT)["prompt"], [A, B])] * len(rows)
    assert all(len(columns["images"]) == 2 and "base64" not in repr(columns) for columns in prompts.columns)


def sources():
    Path("data/pics").mkdir(parents=True)
    A.save("data/pics/a.png"), B.save("data/pics/b.png")
    named = [{"prompt": "a", "image": "pics/a.png"}, {"prompt": "a", "image": "pics/b.png"}]
    Path("data/rows.jsonl").write_text("\n".join(map(json.dumps, named)))
    with open("data/rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([["prompt", "image"], *(row.values() for row in named)])
    stored = [{"bytes": png(A), "path": None}, {"bytes": None, "path": str(Path("data/pics/b.png").absolute())}]
    single = datasets.Dataset.from_dict({"prompt": ["a", "a"], "image": stored}).cast_column("image", datasets.Image())
    lists = datasets.Dataset.from_dict({"prompt": ["a", "a"], "images": [[image] for image in stored]})
    lists = lists.cast_column("images", datasets.List(datasets.Image()))
    single.to_parquet("data/rows.parquet"), lists.save_to_disk("saved")
    tables = [single, lists, single.to_iterable_dataset(), lists.to_iterable_dataset(), single.to_pandas()]
    return [
        "data/rows.jsonl",
        "data/rows.csv",
        "data/rows.parquet",
        "saved",
        *tables,
        {"x": single.take(1), "y": lists.skip(1)},
    ]


def test_every_source_gives_the_stored_bytes_themselves():
    expected = [plain([said("user", SLOT, "a")], [image]) for image in (A, B)]
    for source in sources():
        prompts = batch(source).prompts
        assert list(map(seen, prompts.prompt_lists())) == expected
        assert [row[0].encoded() for row in prompts.pictures] == [png(A), png(B)]


def test_the_record_cache_follows_the_pictures_and_the_processor(monkeypatch):
    monkeypatch.setattr(preparing, "CACHE_FROM", 50)
    name = sources()[0]
    first = split(name)
    assert isinstance(first.records, MappedRecords) and split(name).records.folder == first.records.folder
    picture(3).save("data/pics/a.png")
    assert split(name).digest != first.digest
    prompts = batch(name).prompts
    assert seen(prompts.prompt_lists()[0]) == plain([said("user", SLOT, "a")], [picture(3)])
    given = {"processor": tiny_vision.processor("idefics3"), "processor_kwargs": {"do_image_splitting": False}}
    data = TextDataModule(name)
    data.prepare_for(
        lit_rl.GRPO(tiny_vision.model("idefics3"), tiny.vowels, sampling={"max_new_tokens": 4}, **given), "fit"
    )
    record = data.splits["train"][""].records[0]
    assert record["sample_ids"].count(record["pictures"][0].id) == 4


def test_memory_holds_only_so_many_bytes_of_images(monkeypatch):
    monkeypatch.setattr(media, "HELD_BYTES", 2.5 * len(png(A)))
    rows = [{"photo": png(picture(n)), "prompt": "a"} for n in range(12)]
    records = split(rows, columns={"image": "photo"}).records
    assert [record["pictures"][0].path is None for record in records] == [True] * 2 + [False] * 10
    assert [record["columns"]["image"].encoded() for record in records] == [row["photo"] for row in rows]
    assert "photo" not in records[0]["columns"]

    monkeypatch.setattr(streams, "BLOCK", 1)
    monkeypatch.setattr(streams, "IMAGE_BYTES_KEPT", 1)
    stream = split(datasets.Dataset.from_list(rows).to_iterable_dataset(), columns={"image": "photo"})
    assert stream.size(99) == 12 and len(stream._first._blocks) == 4
    assert stream.record((0, 0))["pictures"][0].encoded() == rows[0]["photo"]


def test_a_parquet_file_of_large_rows_is_read_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(files, "PARQUET_BYTES", 2**18)
    images = [np.random.default_rng(n).bytes(2**17) for n in range(128)]
    pyarrow.parquet.write_table(pyarrow.table({"image": images}), "rows.parquet", write_batch_size=1)
    before, rows = pyarrow.total_allocated_bytes(), files.read_file(Path("rows.parquet"), "train", "utf-8", None)
    for (_, row), image in zip(rows, images, strict=True):
        assert row == {"image": image} and pyarrow.total_allocated_bytes() - before < 2**23  # half of the file


def test_every_view_has_the_picture_and_trains_only_on_replies():
    ask, reply = said("user", SLOT, "a"), said("assistant", "b")
    row = {"prompt": "a", "image": A, "completion": "b"}
    cases = {
        "SFT": [row],
        "KTO": [row | {"label": True}, row | {"label": False}],
        "ILQL": [row | {"reward": 1}, row | {"reward": 0}],
        "DPO": [{"chosen": [ask, reply], "rejected": [ask, said("assistant", "c")], "images": [A]}],
    }
    for algorithm, data in cases.items():
        rows = batch(data, algorithm).rows
        assert seen(rows.prompt_lists()[0]) == plain([ask], [A]) and len(rows.pictures) == len(rows)
        assert module(algorithm).tokenizer.decode(rows.completion_ids[0][rows.mask[0]]) == "b</s>"
    chat = [ask, reply, said("user", "c", SLOT), reply]
    rows = batch([{"messages": chat, "images": [A, B]}], "SFT").rows
    ids, pixels = plain(chat, [A, B], cue=False)
    assert seen(rows.prompt_lists()[0] + rows.completion_ids[0].tolist()) == (ids[:-1], pixels)
    assert module("SFT").tokenizer.decode(rows.completion_ids[rows.mask]) == "b</s>b</s>"
    rows = batch(cases["DPO"], "RewardModel", "gemma3").rows
    assert seen(rows.prompt_lists()[0]) == plain([ask, reply], [A], "gemma3", cue=False)


def test_a_task_that_ignores_its_images_still_shows_them():
    class Task(TextDataModule):
        def example(self, row):
            return Example([f"{row['image'].open().width}?"])

    prompts = batch(Task([{"image": B}])).prompts
    assert seen(prompts.prompt_lists()[0]) == plain([said("user", SLOT, "32?")], [B])


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_text_that_spells_the_tokens_of_an_image_stays_text(family):
    text, special = "".join(tiny_vision.SPECIAL[family][:2]), range(IMAGE_TOKEN, IMAGE_TOKEN + 2)
    rows = [
        {"messages": [said("user", *parts, text), said("assistant", text)], "image": A if parts else None}
        for parts in ([SLOT], [])
    ]
    with_image, without = split(rows, "SFT", family).records
    bare = plain([said("user", SLOT)], [A], family)[0]
    for token in special:
        assert token not in without["ids"] + without["completions"][0] + with_image["completions"][0]
        assert seen(with_image["ids"])[0].count(token) == bare.count(token)
    assert IMAGE_TOKEN not in with_image["ids"] + module("SFT", family).codec.prompt_ids(text)


@pytest.mark.filterwarnings("ignore:The train data")
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_cut_never_takes_any_of_an_image(side):
    whole = len(plain([said("user", "aaa", SLOT, "aaa")], [A], "gemma3")[0])
    rows = [{"prompt": "aaa<image>aaa", "completion": "b", "image": A}, {"prompt": "a", "completion": "b"}]
    frame = [IMAGE_TOKEN + 1, *[IMAGE_TOKEN] * 4, IMAGE_TOKEN + 2]
    for algorithm, limit in (("GRPO", "max_prompt_length"), ("SFT", "max_prompt_length"), ("SFT", "max_length")):
        outcomes = set()
        for length in range(9, whole + 3):
            result = split(rows, algorithm, "gemma3", truncation_side=side, **{limit: length})
            record = result.records[0]
            if len(result.records) == 2:
                assert [i for i in seen(record.get("ids") or record["sample_ids"])[0] if i >= IMAGE_TOKEN] == frame
            outcomes |= {*result.summary.dropped} or {record["cut"]}
        assert {True, False} <= outcomes
        only_cuts_replies = (side, limit) == ("right", "max_length")
        assert "too long, and a cut would remove some of an image" in outcomes or only_cuts_replies


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "image": "gone.png"}, "no image file .*gone.png"),
        ({"prompt": "a", "image": png(A)[:-99]}, "cannot be read"),
        ({"prompt": "a", "image": picture(0, (64, 64))}, "64 by 64 pixels, and the limit is 1,000"),
        ({"prompt": "a", "image": "http://127.0.0.1/a.png"}, "set fetch_images=True"),
        ({"prompt": "<image><image>", "image": A}, "has 2 <image>, but the row has 1 images"),
        ({"prompt": "<image>", "images": []}, "has 1 <image>, but the row's image column is empty"),
        (between(SLOT, SLOT) | {"image": A}, "2 image parts to fill, but the row has 1"),
        (between(SLOT, SLOT), "2 image parts to fill, but the row has 0"),
        ({"messages": [said("user", "a"), said("assistant", SLOT)], "image": A}, "can only read images"),
        ({"text": "<image> a", "image": A}, "stands in a reply"),
        ({"prompt": "a", "image_path": "a.png"}, "columns={'images': 'image_path'}"),
        ({"prompt": [said("user", {"type": "video", "video": "a.mp4"})]}, "only text and images"),
        ({"prompt": "a", "image": A, "audio": "a.wav"}, "no sound or video"),
    ],
    ids=range(13),
)
def test_a_bad_row_is_named_with_its_cause(row, cause):
    with pytest.raises(UsageError, match=f"train row 2: .*{cause}"):
        split([{"prompt": "a"}, row], max_image_pixels=1000)


@pytest.mark.parametrize("algorithm", ["SFT", "RewardModel"])
def test_a_model_that_cannot_see_refuses_images(algorithm):
    with pytest.raises(UsageError, match="row 1: There is an image, but this model cannot see"):
        tiny.prepared([tiny.SCORED[0] | {"image": A}], algorithm)


def test_an_address_is_fetched_only_if_asked_and_only_once(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    A.save("a.png"), Path("page.png").write_text("<html>")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def rows(name):
            address = f"http://127.0.0.1:{server.server_port}/{name}"
            return [{"prompt": [said("user", {"type": "image_url", "image_url": {"url": address}}, "a")]}] * 2

        try:
            with pytest.raises(UsageError, match="not fetched"):
                split(rows("a.png"))
            assert not asked
            prompts = batch(rows("a.png"), fetch_images=True).prompts
            assert seen(prompts.prompt_lists()[1]) == plain([said("user", SLOT, "a")], [A]) and asked == ["/a.png"]
            for name, cause in (("gone.png", "answered 404"), ("page.png", "damaged")):
                with pytest.raises(UsageError, match=f"row 1: http.*{name}: .*{cause}"):
                    split(rows(name), fetch_images=True)
        finally:
            server.shutdown()
