"""A module's processor, from its arguments to checkpoints, exports and rewards."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers.processors import TemplateProcessing
from torch.testing import assert_close

import lit_rl
from lit_rl import UsageError
from lit_rl.rewards import Classifier, Product
from lit_rl.rewards.combined import WeightedSum
from lit_rl.text.pictures import Picture
from lit_rl.types import FIRST_PICTURE_ID
from tests import tiny, tiny_vision
from tests.tiny_vision import IMAGE_TOKEN, picture

A, B = picture(1, (32, 16)), picture(2)
ROWS = [{"prompt": "a", "image": image, "completion": "b"} for image in (A, B)]
WHOLE = {"do_image_splitting": False}
SHORT = {"max_new_tokens": 3}


def chat(image, *replies):
    asked = {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "a"}]}
    return [asked, *({"role": "assistant", "content": [{"type": "text", "text": reply}]} for reply in replies)]


def assert_reads_as(module, processor):
    """Returns what plain transformers is given."""
    plain = processor.apply_chat_template(
        chat(A), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    ours = module.as_prompts([{"prompt": "a", "image": A}])
    ids = ours.prompt_ids.cpu()
    assert torch.equal(ids.masked_fill(ids >= FIRST_PICTURE_ID, IMAGE_TOKEN), plain["input_ids"])
    assert torch.equal(module.codec.processing.inputs(ours.pictures[0][0])["pixel_values"], plain["pixel_values"])
    return plain


def pixels(value):
    return list(map(pixels, value)) if isinstance(value, list) else value and (value.size, value.tobytes())


def run_card(folder):
    names = {}
    for code in re.findall("(?s)```python\n(.*?)```", Path(folder, "README.md").read_text()):
        exec(code.replace("path/to/this/folder", folder), names)
    return names


@pytest.mark.parametrize("given", ["by name", "as objects"])
def test_checkpoints_and_exports_keep_the_processor_and_its_settings(given):
    source = tiny_vision.save("idefics3", "base") if given == "by name" else tiny_vision.model("idefics3")
    own = {"lora": {"r": 2}} if given == "by name" else {"processor": tiny_vision.processor("idefics3")}
    module = lit_rl.SFT(source, processor_kwargs=WHOLE, lr=1e-2, **own)
    tiny.fit(module, lit_rl.datamodules.TextDataModule(ROWS, system_prompt="so"))
    module.trainer.save_checkpoint("last.ckpt")
    module.export("out")
    card = run_card("out")
    plain = assert_reads_as(module, card["processor"])
    assert (plain["input_ids"] == IMAGE_TOKEN).sum() == 4
    reply = module.tokenizer.encode("b")
    expected = tiny_vision.plain_logits(card["model"], plain, reply).log_softmax(1)[0, reply]
    for again in (module, lit_rl.load("last.ckpt"), lit_rl.load("out"), lit_rl.SFT("out")):
        assert_reads_as(again, card["processor"])
        assert_close(again.log_probs([chat(A)], ["b"]).cpu(), expected, atol=1e-4, rtol=0)


def test_a_template_that_only_the_processor_has_is_used_and_gets_the_bos_that_the_processor_adds():
    processor = tiny_vision.processor("llava")
    processor.tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", None, [("<s>", tiny.BOS)])
    tiny_vision.model("llava").save_pretrained("base"), processor.save_pretrained("base")
    Path("base/chat_template.jinja").unlink()
    Path("base/chat_template.json").write_text(json.dumps({"chat_template": processor.chat_template}))
    module = lit_rl.SFT("base")
    assert "processor" not in vars(module.codec.processing)  # No picture has come yet.
    assert assert_reads_as(module, transformers.AutoProcessor.from_pretrained("base"))["input_ids"][0, 0] == tiny.BOS
    module.export("out")
    assert_reads_as(module, transformers.AutoProcessor.from_pretrained("out"))
    assert_reads_as(lit_rl.load("out"), processor)


def test_generate_takes_images_in_a_column_or_in_the_messages():
    model, processor = tiny_vision.model("llava"), tiny_vision.processor("llava")
    module = lit_rl.SFT(tiny_vision.model("llava"), processor=processor)
    A.save("a.png")
    prompts = [{"prompt": "a", "image": A}, {"prompt": "<image>a", "images": ["a.png"]}, chat(A)]
    inputs = assert_reads_as(module, processor)
    lengths = {"min_new_tokens": 6, "max_new_tokens": 6}
    plain = model.generate(**inputs, do_sample=False, suppress_tokens=[IMAGE_TOKEN], **lengths)[0, -6:].tolist()
    *shown, unshown = module.generate([*prompts, [{"role": "user", "content": "a"}]], temperature=0, **lengths)
    assert shown == [module.codec.decode(plain)] * 3 and unshown not in shown
    with pytest.raises(UsageError, match="prompt 2: There is no image file"):
        module.generate(["a", {"prompt": "a", "image": "gone.png"}])
    with pytest.raises(UsageError, match="prompt 1: .*cannot see"):
        tiny.module("SFT").generate([chat(A)])
    with pytest.raises(UsageError, match="are for a model that sees"):
        tiny.module("SFT", processor_kwargs=WHOLE)


@pytest.mark.parametrize("combined", [list, Product])
def test_rewards_get_pillow_images_and_prompts_that_are_text(combined):
    got = {}

    def named(prompts, images, image):
        got.update(prompts=prompts, images=pixels(images), image=pixels(image))
        return [1.0] * len(prompts)

    def general(completions, **others):
        got["others"] = others
        return [1.0] * len(completions)

    blind = Classifier(tiny.model("classifier"), 0, tokenizer=tiny.tokenizer_for("classifier"))
    given = {"processor": tiny_vision.processor("llava"), "sampling": SHORT, "group_size": 2}
    module = lit_rl.GRPO(tiny_vision.model("llava"), combined([named, general, blind]), **given)
    data = lit_rl.datamodules.TextDataModule([ROWS[0], {"prompt": "c"}], shuffle=False)
    tiny.fit(module, data)
    assert got["prompts"] == [[{"role": "user", "content": text}] for text in "aacc"]
    assert (got["images"], got["image"]) == (pixels([[A], [A], [], []]), pixels([A, A, None, None]))
    assert "data" not in vars(got["others"]["images"])  # Nothing was decoded for it.
    assert pixels(list(got["others"]["images"])) == got["images"]


def test_a_reward_model_scores_images_as_plain_transformers_does():
    module = lit_rl.RewardModel(tiny_vision.save("gemma3", "base"))
    tiny.fit(module, [row | {"reward": n} for n, row in enumerate(ROWS)])
    module.export("out")
    card = run_card("out")
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = [card["processor"].apply_chat_template(chat(image, "b"), **options) for image in (A, B)]
    expected = torch.cat([card["model"](**row).logits[:, 0].sigmoid() for row in inputs])
    assert expected[0] != expected[1]
    assert_close(module.score(["a", "a"], ["b", "b"], images=[[A], [B]]), expected)
    assert_close(module.score([chat(A), chat(B)], ["b", "b"]), expected)
    classifier, chats = Classifier("out"), [chat(Picture.read(image)) for image in (A, B)]
    for reward in (classifier, Product([classifier])):
        totals, _ = WeightedSum(reward)(chats, ["b", "b"], [{}, {}], ["1", "2"])
        assert_close(torch.tensor(totals), expected)


def test_a_data_modules_scorer_gets_the_images():
    def width(images):
        return [float(row[0].width) for row in images]

    data = lit_rl.datamodules.TextDataModule(ROWS, scorer=width, shuffle=False)
    data.prepare_for(lit_rl.ILQL(tiny_vision.model("llava"), processor=tiny_vision.processor("llava")), "fit")
    assert [record["scores"] for record in data.splits["train"][""].records] == [[32], [16]]
