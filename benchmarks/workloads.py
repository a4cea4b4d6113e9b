"""The work that both sides of the benchmark do, and the models and rows that they do it on."""

import io
import json
import random
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from lit_rl.datamodules.tasks.shapes import draw_circles

GPT2, SMOL, T5 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
LLAMA = "Llama 3.2 1B's shape"  # always from its config
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The same architectures, for machines without a hub.
SMOL_SIZES: dict[str, Any] = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOL_SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3}
CONFIGS = {
    GPT2: transformers.GPT2Config(n_layer=6),
    SMOL: transformers.LlamaConfig(vocab_size=49152, tie_word_embeddings=True, **SMOL_SIZES),
    LLAMA: transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    ),
    VLM: transformers.Idefics3Config(
        text_config=SMOL_SIZES | {"model_type": "llama", "vocab_size": 49280},
        vision_config={"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16},
        scale_factor=4,
        image_token_id=49279,
        pad_token_id=0,
    ),
    T5: transformers.T5Config(
        d_ff=1024, num_layers=8, num_heads=6, feed_forward_proj="gated-gelu", decoder_start_token_id=0
    ),
}
# Each is one token in every tokenizer here, so a prompt has as many tokens as words.
WORDS = ["the", "film", "was", "and", "story", "of", "good", "people", "in", "time", "with", "that", "new", "life"]
IMAGE_TOKENS = ["<end_of_utterance>", "<global-img>", "<fake_token_around_image>", "<image>"]
CHAT = "{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}"
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
LR, KL_COEF = 1e-6, 0.04


@dataclass(frozen=True)
class Workload:
    algorithm: str
    model: str
    baseline: str  # "TRL", or "plain" for a transformers loop
    rows: int
    group: int = 1
    prompt: tuple[int, int] = (8, 8)  # the fewest and the most tokens
    response: int = 24  # for offline algorithms, the most tokens in a row
    stops: bool = False  # whether a full stop ends a response
    spread: int = 1  # how many times as long the longest response is as the shortest
    slots: int | None = None  # the most rows that lit_rl decodes at once; TRL decodes them all
    kl_coef: float = KL_COEF
    flat: bool = False  # whether the rewards of every second group are all equal
    lora: bool = False
    bf16: bool = False  # autocast, with fp32 weights
    steps: int = 2  # timed, after one that is not

    @property
    def online(self) -> bool:
        return self.algorithm in ("GRPO", "RLOO", "PPO")

    @property
    def reward(self) -> Callable[..., list[float]]:
        return reward_unless_flat if self.flat else reward

    @property
    def lengths(self) -> list[int]:
        """Each response's tokens, unless it `stops`. Their logarithms are evenly spaced, and their order is random."""
        count = self.rows * self.group
        lengths = [round(self.response / self.spread ** (i / max(count - 1, 1))) for i in range(count)]
        return random.Random(0).sample(lengths, count)


WORKLOADS = {
    "short": Workload("GRPO", GPT2, "TRL", 8, 8),
    "long": Workload("GRPO", SMOL, "TRL", 2, 8, (256, 256), 16),
    "reasoning": Workload("GRPO", SMOL, "TRL", 2, 8, (32, 32), 128),
    "verified": Workload("GRPO", SMOL, "TRL", 2, 8, (32, 32), 128, kl_coef=0, flat=True),
    "images": Workload("GRPO", VLM, "TRL", 2, 8, (8, 8), 16),
    "tail": Workload("GRPO", GPT2, "TRL", 8, 8, response=80, spread=10, slots=16),
    "ragged": Workload("GRPO", GPT2, "TRL", 4, 8, (4, 48), 32, stops=True),
    "lora": Workload("GRPO", SMOL, "TRL", 2, 8, (32, 32), 16, lora=True),
    "seq2seq": Workload("RLOO", T5, "plain", 4, 8, (32, 32), 16),
    "ppo": Workload("PPO", GPT2, "plain", 32, response=16),
    "sft": Workload("SFT", GPT2, "TRL", 8, prompt=(16, 256), response=512),
    "dpo": Workload("DPO", GPT2, "TRL", 4, prompt=(16, 256), response=512),
    "ilql": Workload("ILQL", GPT2, "plain", 16, response=40),
    "1b": Workload("GRPO", LLAMA, "TRL", 4, 8, (128, 128), 256),  # for a GPU
}


def load(work: Workload, from_config: bool) -> tuple[Any, Any]:
    """The model, and its tokenizer or processor."""
    task = {T5: "Seq2SeqLM", VLM: "ImageTextToText"}.get(work.model, "CausalLM")
    auto, from_config = getattr(transformers, f"AutoModelFor{task}"), from_config or work.model == LLAMA
    if from_config:
        with torch.device(DEVICE):
            model = auto.from_config(CONFIGS[work.model])
        names = ["<pad>", "</s>", ".", *WORDS]
        last = IMAGE_TOKENS if work.model == VLM else []
        names += [f"w{i}" for i in range(len(names), model.config.get_text_config().vocab_size - len(last))] + last
        core = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<pad>"))
        core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="<pad>")
    else:
        model = auto.from_pretrained(work.model, dtype="float32")
        tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if work.stops:
        tokenizer.eos_token = "."
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    if work.model != VLM:
        return model, tokenizer
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(False)
    return model, _processor(tokenizer, from_config)


def _processor(tokenizer: Any, from_config: bool) -> Any:
    """It makes one tile of each picture, which takes 64 tokens."""
    if not from_config:
        return transformers.AutoProcessor.from_pretrained(VLM, do_image_splitting=False)
    pixels = transformers.Idefics3ImageProcessorPil(do_image_splitting=False, max_image_size={"longest_edge": 512})
    tokenizer.chat_template = CHAT
    return transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=64, chat_template=CHAT)


def rows(work: Workload, pairs: Path | None, tokenizer: Any) -> list[dict[str, Any]]:
    """Enough for every step. SFT and DPO take theirs from `pairs`, if it is given."""
    generator, count = random.Random(0), work.rows * (work.steps + 1)

    def text(fewest: int, most: int) -> str:
        return "".join(f" {word}" for word in generator.choices(WORDS, k=generator.randint(fewest, most)))

    if work.model == VLM:
        pictures = (Image.open(io.BytesIO(draw_circles(5, generator))) for _ in range(count))
        return [{"prompt": [{"role": "user", "content": text(*work.prompt)}], "image": x} for x in pictures]
    if work.flat:
        return [{"prompt": text(*work.prompt), "flat": i % 2 == 1} for i in range(count)]
    if work.online:
        return [{"prompt": text(*work.prompt)} for _ in range(count)]
    if work.algorithm == "ILQL":
        return [{"prompt": text(8, 8), "completion": text(31, 31), "reward": i % 2} for i in range(count)]
    made = [{"prompt": text(*work.prompt), "chosen": text(8, 128), "rejected": text(8, 128)} for _ in range(count)]
    if pairs is not None:
        fitting = (
            row
            for row in map(_split, pairs.read_text(encoding="utf-8").splitlines())
            if max(len(tokenizer.encode(row["prompt"] + row[side])) for side in ("chosen", "rejected")) < work.response
        )
        made = list(islice(fitting, count))
    return made if work.algorithm == "DPO" else [{"prompt": r["prompt"], "completion": r["chosen"]} for r in made]


def _split(line: str) -> dict[str, str]:
    """A row of Anthropic's hh-rlhf, whose two transcripts differ in their last reply."""
    row = json.loads(line)
    end = row["chosen"].rindex("Assistant:") + len("Assistant:")
    return {"prompt": row["chosen"][:end], "chosen": row["chosen"][end:], "rejected": row["rejected"][end:]}


def reward(completions: list[Any], **_: Any) -> list[float]:
    return [len(reply if isinstance(reply, str) else reply[0]["content"]) / 100 for reply in completions]


def reward_unless_flat(completions: list[str], flat: list[bool], **_: Any) -> list[float]:
    """The row's own column says whether its group is flat, so the order of the calls does not matter.

    The other groups' rewards come from a hash, since a length could equal its group's mean and so have no advantage.
    """
    return [
        0.0 if is_flat else zlib.crc32(reply.encode()) / 2**32 for reply, is_flat in zip(completions, flat, strict=True)
    ]
