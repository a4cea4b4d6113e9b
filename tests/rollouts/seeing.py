"""A tiny model that sees and can call tools."""

import base64
import functools
import io

import torch
import transformers
from PIL import Image

from lit_rl.cli.drawing import decoded
from lit_rl.text.own_templates import CHATML_TOOLS
from tests import tiny, tiny_vision
from tests.rollouts import games

TEMPLATE = CHATML_TOOLS.replace(
    "{{- message.content or '' }}",
    "{%- if message.content is string %}{{ message.content }}{% else %}{% for part in message.content or [] %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}",
)


@functools.cache
def processor():
    words, usual = games.chat_tokenizer(TEMPLATE), tiny_vision.processor("llava")
    words.add_tokens(["<image>"], special_tokens=True)
    counts = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(usual.image_processor, words, chat_template=TEMPLATE, **counts)


def model():
    size = len(processor().tokenizer)
    result = tiny_vision.model("llava", vocab_size=size, max_position_embeddings=2048, num_hidden_layers=1)
    result.config.image_token_id = size - 1
    return result


def module(algorithm="GRPO", **settings):
    given = {"tokenizer": processor().tokenizer, "processor": processor()}
    return tiny.module(algorithm, source=model(), **given | settings)


@functools.cache
def codec():
    return module().codec


def ids_of(rollout, row=0):
    return rollout.prompt_lists()[row] + rollout.completion_ids[row][rollout.present[row]].tolist()


def text_of(rollout):
    return decoded(ids_of(rollout), processor().tokenizer)


def plain_log_probs(rollout, images, row=0):
    """Those of an episode's actions, from transformers with the pixels of these images."""
    plain, ids = model(), torch.tensor(ids_of(rollout, row))
    token = plain.config.image_token_id
    pixels = processor().image_processor(images, return_tensors="pt") if images else {}
    logits = plain(input_ids=ids.clamp(max=token)[None], **pixels).logits[0, :-1, :token]
    places = rollout.mask[row].nonzero()[:, 0] + len(rollout.prompt_lists()[row])
    return logits.log_softmax(1)[places - 1, ids[places]]


def png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def uri(image):
    return f"data:image/png;base64,{base64.b64encode(png(image)).decode()}"


def opened(uri):
    return Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])))
