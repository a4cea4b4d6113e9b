"""Trains a random model of a real size with no micro-batch setting: two steps, a save, a resumed step and an export.

    python benchmarks/large.py 1.5B FOLDER    GRPO with LoRA, in the shape of Qwen2.5-1.5B. It writes 3 GB.
    python benchmarks/large.py 7B FOLDER      GRPO with QLoRA, in the shape of Qwen2.5-7B. It writes 15 GB.

The frozen weights are fp32, as a CPU without bf16 instructions is thirty times as slow in a bf16 backward pass.
Memory is the process's private memory, on Linux. The pages of the weights' files are the system's cache.
"""

import json
import re
import sys
import threading
import time
from pathlib import Path

import lightning as L
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from lit_rl import GRPO, Sampling
from lit_rl.datamodules import TextDataModule
from lit_rl.training.room import planned_peak

NAMES = "hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size tie_word_embeddings"
SHAPES = {"1.5B": (1536, 8960, 12, 2, 151936, True), "7B": (3584, 18944, 28, 4, 152064, False)}
SHARD = 2**29  # bytes


def write_model(folder: Path, config: transformers.PreTrainedConfig) -> None:
    """Random bf16 weights, a shard at a time, with a tokenizer whose words are the numbers of its tokens."""
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(config)
    outline.config.save_pretrained(folder)
    block, shard, index = (0.02 * torch.randn(2**20 + 7)).bfloat16(), {}, {}
    *_, last = weights = list(outline.named_parameters())
    for name, weight in weights:
        values = block.roll(len(index) * 1009).repeat(weight.numel() // len(block) + 1)[: weight.numel()]
        shard[name] = values.view(weight.shape) + 1 if "norm" in name else values.view(weight.shape)
        file = index[name] = index[next(iter(shard))] if len(shard) > 1 else f"model-{len(index):05}.safetensors"
        if name == last[0] or sum(x.nbytes for x in shard.values()) > SHARD:
            save_file(shard, folder / file, {"format": "pt"})
            shard = {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    core = Tokenizer(models.WordLevel({str(i): i for i in range(config.vocab_size)}, "0"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="0").save_pretrained(folder)


class Peak(threading.Thread):
    """Watches the process's private memory."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.bytes, self.began = 0, time.time()
        self.start()

    def run(self) -> None:
        while True:
            now = int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
            self.bytes = max(self.bytes, now)
            time.sleep(0.02)

    def report(self, what: object) -> None:
        print(f"{what}: {time.time() - self.began:.0f} s, {self.bytes / 1e9:.2f} GB at most so far", flush=True)


def checksum(completions: list[str], **_: object) -> list[int]:
    return [sum(map(ord, text)) % 11 for text in completions]


def main(size: str, folder: Path) -> None:
    model, run = folder / "model", folder / "run"
    if not model.exists():
        shape = dict(zip(NAMES.split(), SHAPES[size], strict=True))
        write_model(model, transformers.Qwen2Config(num_hidden_layers=28, eos_token_id=0, **shape))
    peak = Peak()
    settings = {"lora": {"r": 16}, "quantize": "nf4" if size == "7B" else None, "group_size": 2}
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    module = GRPO(model, checksum, tokenizer=tokenizer, sampling=Sampling(max_new_tokens=2), **settings)
    peak.report("loaded")

    def fit(steps: int, start: Path | None = None) -> L.Trainer:
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        report = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: peak.report(module.latest_metrics))
        trainer = L.Trainer(max_steps=steps, devices=1, default_root_dir=run, callbacks=[report], **quiet)
        trainer.fit(module, TextDataModule(["5 6", "7 8"], batch_size=2), ckpt_path=start)
        return trainer

    fit(2).save_checkpoint(run / "saved.ckpt")
    peak.report(f"saved, with {module.room.limits} and a planned peak of {planned_peak(module) / 1e9:.2f} GB")
    trained = [p for p in module.parameters() if p.requires_grad]
    before = [p.detach().clone() for p in trained[:2]]
    for parameter in trained:  # The base is kept, to quantise it only once. The adapter must come from the file.
        parameter.data.fill_(torch.nan)
    assert fit(3, run / "saved.ckpt").global_step == 3
    assert all(0 < (now - then).abs().max() < 1e-3 for now, then in zip(trained, before, strict=False))
    module.export(run / "export")
    assert all(x.isfinite().all() for x in load_file(run / "export" / "adapter_model.safetensors").values())
    peak.report("resumed and exported")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
