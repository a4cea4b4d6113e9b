"""Tiny random models that see, with their families' real processors, and small pictures for them."""

import functools
import importlib.util
import random

import torch
import transformers
from PIL import Image

from tests import tiny

FAMILIES = ["llava", "idefics3", "gemma3", "qwen2_5_vl", "qwen3_vl"]
SAVEABLE = FAMILIES if importlib.util.find_spec("torchvision") else FAMILIES[:3]  # whose processors load from a folder

_QWEN = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
SPECIAL = {  # The first of each list is the token that is repeated for a picture.
    "llava": ["<image>"],
    "idefics3": ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *_TILES],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": _QWEN,
}
MARKER = {"llava": "<image>", "idefics3": "<image>", "gemma3": "<start_of_image>"}  # what a template writes
MARKER |= dict.fromkeys(FAMILIES[3:], "<|vision_start|><|image_pad|><|vision_end|>")
IMAGE_TOKEN = len(tiny.SYMBOLS)
CHAT = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}</s>\n{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def picture(seed=0, size=(16, 16)):
    """Coloured noise of that width and height, the same for the same seed."""
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def chat(text="what is it?", pictures=1):
    """A user's message with that many image parts before its text."""
    return [
        {"role": "user", "content": [*({"type": "image"} for _ in range(pictures)), {"type": "text", "text": text}]}
    ]


def tokenizer(family):
    result = tiny.tokenizer(chat=CHAT.replace("MARKER", MARKER[family]))
    result.add_tokens(SPECIAL[family], special_tokens=True)
    if family != "gemma3":
        return result
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=result.backend_tokenizer,
        chat_template=result.chat_template,
        extra_special_tokens=dict(zip(["image_token", "boi_token", "eoi_token"], SPECIAL[family], strict=True)),
        **{name: getattr(result, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")},
    )


def processor(family):
    """A new processor. A picture of 16 by 16 pixels takes four tokens.

    Idefics3 cuts a picture into up to four tiles and a global view, of four tokens each, unless it is given
    `do_image_splitting=False`. Qwen takes a token for every 8 by 8 pixels.
    """
    words, square = tokenizer(family), {"height": 16, "width": 16}
    shared = {"tokenizer": words, "chat_template": words.chat_template}
    if family == "llava":
        pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=square)
        counts = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return transformers.LlavaProcessor(pixels, **counts, **shared)
    if family == "idefics3":
        pixels = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        return transformers.Idefics3Processor(pixels, image_seq_len=4, **shared)
    if family == "gemma3":
        pixels = transformers.Gemma3ImageProcessorPil(size=square)
        return transformers.Gemma3Processor(pixels, image_seq_length=4, **shared)
    pixels = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
    kind = transformers.Qwen2_5_VLProcessor if family == "qwen2_5_vl" else transformers.Qwen3VLProcessor
    if family not in SAVEABLE:
        return _without_videos(kind)(pixels, **shared)
    videos = transformers.Qwen2VLVideoProcessor if family == "qwen2_5_vl" else transformers.Qwen3VLVideoProcessor
    return kind(pixels, video_processor=videos(), **shared)


@functools.cache
def _without_videos(kind):
    """The processor less its video part, which needs torchvision. transformers reads the parts off the signature."""

    class PicturesOnly(kind):
        def __init__(self, image_processor, tokenizer, chat_template=None):
            super().__init__(image_processor, tokenizer, chat_template=chat_template)

    return PicturesOnly


def config(family, **changes):
    """`changes` go to the language model."""
    tokens = {"pad_token_id": tiny.PAD, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
    text = tiny.LLAMA | tokens | {"vocab_size": len(tiny.SYMBOLS) + len(SPECIAL[family])}
    tower = {"hidden_size": 16, "intermediate_size": 32, "patch_size": 4, "initializer_range": 0.1}
    square = tower | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
    if family == "llava":
        text["model_type"], tower = "llama", square | {"model_type": "clip_vision_model", "patch_size": 8}
        whole = {"image_token_index": IMAGE_TOKEN, "image_seq_length": 4, "vision_feature_layer": -1}
    elif family == "idefics3":
        text["model_type"], tower = "llama", square
        whole = {"image_token_id": IMAGE_TOKEN, "pad_token_id": tiny.PAD}
    elif family == "gemma3":
        layers = ["sliding_attention", "full_attention"]
        text |= {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 3, "layer_types": layers}
        tower = square | {"model_type": "siglip_vision_model", "vision_use_head": False}
        whole = {f"{name}_token_index": IMAGE_TOKEN + i for i, name in enumerate(["image", "boi", "eoi"])}
        whole["mm_tokens_per_image"] = 4
    else:  # A small theta makes all three axes of a position count.
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 1, 1]}
        tower |= {"depth": 2, "num_heads": 2, "out_hidden_size": 32}
        if family == "qwen3_vl":
            text["head_dim"] = 8
            tower |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        else:
            tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
        names = ["image", "video", "vision_start", "vision_end"]
        whole = {f"{name}_token_id": IMAGE_TOKEN + i for i, name in enumerate(names)}
    return transformers.AutoConfig.for_model(family, text_config=text | changes, vision_config=tower, **whole)


def model(family, seed=0, **changes):
    """The same weights at every call, large enough that a picture changes what the model says."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        result = transformers.AutoModelForImageTextToText.from_config(config(family, **changes)).eval()
        for parameter in result.parameters():
            if parameter.ndim > 1:  # Gemma's projector would start at zero.
                parameter.normal_(std=0.15)
    return result


def save(family, folder):
    """Write a model with its processor, as the Hub holds them, and return the folder's name."""
    model(family).save_pretrained(folder)
    processor(family).save_pretrained(folder)
    return str(folder)


def plain_inputs(processor, messages, pictures=(), **settings):
    """What plain transformers gives a model for one chat that awaits a reply."""
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    images = {"images": [list(pictures)]} if pictures else {}
    return processor(text=[text], **images, add_special_tokens=False, return_tensors="pt", **settings)


def plain_logits(model, inputs, completion):
    """`[T, V]`: the logits before each completion token, from transformers with pixels, on one unpadded row."""
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    more = torch.tensor([completion[:-1]], dtype=torch.long, device=model.device)
    tails = {"input_ids": more, "attention_mask": torch.ones_like(more)}
    tails |= dict.fromkeys(["token_type_ids", "mm_token_type_ids"], torch.zeros_like(more))
    inputs |= {name: torch.cat([inputs[name], tail], 1) for name, tail in tails.items() if name in inputs}
    return model(**inputs).logits[0, -len(completion) :]


def module(algorithm, family, source=None, **settings):
    """An algorithm, by name or class, on a new tiny model or on `source`."""
    made = processor(family)
    given = {"tokenizer": made.tokenizer, "processor": made}
    return tiny.module(algorithm, source=model(family) if source is None else source, **given | settings)


def rows_for(view):
    """Two rows that differ only in their picture, one without any, and one with two."""
    first, second, tall = picture(1, (24, 16)), picture(2, (24, 16)), picture(3, (16, 40))
    rows = [{"prompt": chat("so?", len(images)), "images": images} for images in ([first], [second], [], [tall, first])]
    for i, row in enumerate(rows):
        good, bad = ([{"role": "assistant", "content": text}] for text in (tiny.REPLIES[i], tiny.REPLIES[-i - 1][1:]))
        pair, single = {"chosen": good, "rejected": bad}, {"completion": good}
        views = {"prompts": {}, "pairs": pair, "texts": pair, "labelled": single | {"label": i % 2 == 0}}
        row |= views.get(view, single | {"reward": (i + 1) / 4})
    return rows
