"""Random models, a tokenizer and a quiet way to train, none of which needs a download."""

import random
from collections.abc import Sequence
from typing import Any

import lightning as L
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from lit_rl.algorithms.base import Algorithm
from lit_rl.datamodules import TextDataModule

PAD, EOS = 0, 1
# Heads of 64 units, and fewer of them for keys, so that attention takes the kernels that real models do.
LLAMA = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA |= {"num_hidden_layers": 2}
BART = {"layers": 1, "attention_heads": 2, "ffn_dim": 256}
FAMILIES: dict[str, dict[str, Any]] = {
    "gpt2": {"n_embd": 128, "n_layer": 2, "n_head": 2},
    "llama": LLAMA | {"attention_dropout": 0.1},
    "gemma2": LLAMA | {"head_dim": 64, "sliding_window": 8, "final_logit_softcapping": 2.0},
    "t5": {"d_model": 128, "d_ff": 256, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": PAD},
    "bart": {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in BART.items()}
    | {"d_model": 128, "decoder_start_token_id": EOS, "forced_eos_token_id": None},
}
SEEING = ["gemma3", "qwen3_vl"]  # One attends both ways within an image, and the other has positions on three axes.


def auto_class(config: Any) -> Any:
    if config.model_type in SEEING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def random_model(family: str, device: torch.device, **sizes: Any) -> Any:
    """The same weights at every call."""
    tokens = {"pad_token_id": PAD, "bos_token_id": EOS, "eos_token_id": EOS}
    config = transformers.AutoConfig.for_model(family, **tokens, **sizes)
    torch.manual_seed(0)
    with device:
        return auto_class(config).from_config(config).eval()


def number_tokenizer(size: int) -> Any:
    """Reads "7 12" as the ids 7 and 12."""
    core = Tokenizer(models.WordLevel({"<pad>": PAD, "</s>": EOS} | {str(i): i for i in range(2, size)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def random_ids(lengths: Sequence[int], vocabulary: int) -> list[list[int]]:
    generator = random.Random(sum(lengths))
    return [generator.choices(range(2, vocabulary), k=length) for length in lengths]


def text(ids: Sequence[int]) -> str:
    return "".join(f" {token}" for token in ids)


def reward(completion_ids: Sequence[Sequence[int]]) -> list[float]:
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def fit(
    module: Algorithm, rows: list[Any], device: torch.device, steps: int = 1, resume: str | None = None, **options: Any
) -> None:
    """Train with all of `rows` in every batch."""
    quiet: Any = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(accelerator=device.type, max_steps=steps, **quiet | {"devices": 1} | options)
    trainer.fit(module, TextDataModule(rows, batch_size=len(rows), shuffle=False), ckpt_path=resume)
