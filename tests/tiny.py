"""Tiny random models, tokenizers and data, and a quiet way to train on them."""

import functools
import string

import lightning as L
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import lit_rl
from lit_rl import Sampling
from lit_rl.datamodules import TextDataModule

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PAD, BOS, EOS, UNK = range(4)
SYMBOLS = ["<pad>", "<s>", "</s>", "<unk>", *string.ascii_lowercase, *"▁.:?\n0123456789"]
CHAT = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def tokenizer(frame="$A", pad="<pad>", symbols=SYMBOLS, merges=(), chat=CHAT):
    """A token for each character, and for each of `merges`."""
    names = [s.replace("▁", " ") for s in symbols] + ["".join(pair) for pair in merges]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, list(merges), unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(
        single=frame, pair="$A </s> $B:1" if frame == "$A" else "<s> $A </s> $B:1 </s>:1",
        special_tokens=[("<s>", BOS), ("</s>", EOS)],
    )  # fmt: skip
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": pad, "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat, **special)


def word_tokenizer(words):
    core = Tokenizer(models.WordLevel({w: i for i, w in enumerate([*SYMBOLS[:4], *words])}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


@functools.cache
def tokenizer_for(family):
    frames = {"t5": "$A </s>", "bart": "<s> $A </s>", "bert": "<s> $A </s>", "llama": "<s> $A"}
    frames["classifier"] = frames["nli"] = frames["bert"]
    return tokenizer(frames.get(family, "$A"), pad="</s>" if family == "gpt2" else "<pad>")


LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "attention_dropout": 0.2,
    "initializer_range": 0.1,
}
BERT = {k: v for k, v in LLAMA.items() if k not in ("num_key_value_heads", "attention_dropout")}
BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 64))
}
FAMILIES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512, "pad_token_id": None},
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 3},
    "qwen3": LLAMA | {"head_dim": 8},
    "gemma2": LLAMA | {"head_dim": 8, "sliding_window": 3, "final_logit_softcapping": 0.7},
    "cohere": LLAMA | {"logit_scale": 3.0},
    "granite": LLAMA | {"logits_scaling": 0.3},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "hidden_dropout": 0.2, "initializer_range": 0.1},
    "opt": BERT | {"ffn_dim": 64, "word_embed_proj_dim": 16, "init_std": 0.1},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": PAD},
    "bart": BART | {"d_model": 32, "max_position_embeddings": 512, "decoder_start_token_id": EOS},
}
CORE = ["gpt2", "llama", "t5", "bart"]


def model(family, seed=0, **changes):
    """The same weights at every call. All have dropout in their configs."""
    tokens = {"vocab_size": len(SYMBOLS), "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        if family in ("bert", "classifier", "nli"):
            names = ["contradiction", "entailment", "neutral"] if family == "nli" else ["NEGATIVE", "POSITIVE"]
            labels = {"id2label": dict(enumerate(names))}
            config = transformers.BertConfig(**tokens | BERT | labels | changes)
            kind = transformers.BertModel if family == "bert" else transformers.BertForSequenceClassification
            return kind(config).eval()
        config = transformers.AutoConfig.for_model(family, **tokens | FAMILIES[family] | changes)
        auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        result = auto.from_config(config).eval()
        if family == "bart":
            result.generation_config.forced_bos_token_id = BOS
            result.final_logits_bias.normal_(std=0.1)
        return result


def vowels(completions, **_):
    texts = [c if isinstance(c, str) else c[0]["content"] for c in completions]
    return [sum(c in "aeiou" for c in text) / max(len(text), 1) + len(text) / 100 for text in texts]


PROMPTS = ["a", "the cat", "hello there you", "so", "what is it?", "one two", "zebra"]
REPLIES = [" dog", " sat down.", " are", " it goes on", " a hat", " three", "s run"]
SCORED = [{"prompt": p, "completion": r, "reward": len(r) / 7} for p, r in zip(PROMPTS, REPLIES, strict=True)]
PAIRS = [{"prompt": p, "chosen": r, "rejected": r[::-1] + "x"} for p, r in zip(PROMPTS, REPLIES, strict=True)]
ONLINE = ["PPO", "GRPO", "RLOO", "REINFORCE", "OnlineDPO"]
POLICIES = [*ONLINE, "SFT", "DPO", "ILQL"]
ALGORITHMS = [*POLICIES, "RewardModel"]


def module(algorithm, family="gpt2", source=None, **settings):
    """An algorithm, by name or class, on a new tiny model or on `source`."""
    cls = getattr(lit_rl, algorithm) if isinstance(algorithm, str) else algorithm
    defaults = {} if isinstance(source, str) else {"tokenizer": tokenizer_for(family)}
    if cls.view != "texts":
        defaults["sampling"] = Sampling(max_new_tokens=6, temperature=0.7)
    if cls.view == "prompts":
        defaults["reward"] = vowels
    return cls(model(family) if source is None else source, **defaults | settings)


def rows_for(module):
    return {"prompts": PROMPTS, "pairs": PAIRS, "texts": PAIRS}.get(module.view, SCORED)


def trainer(steps=1, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "devices": 1}
    quiet["num_sanity_val_steps"] = 0
    saves = any(isinstance(c, L.pytorch.callbacks.Checkpoint) for c in settings.get("callbacks", ()))
    return L.Trainer(**quiet | {"max_steps": steps, "enable_checkpointing": saves} | settings)


class History(L.Callback):
    def __init__(self):
        self.metrics, self.samples = [], []

    def on_train_batch_end(self, trainer, module, *_):
        self.metrics.append(module.latest_metrics)
        self.samples.append(module.samples)

    def __getitem__(self, name):
        return [row[f"train/{name}"] for row in self.metrics]


def fit(module, data=None, steps=1, batch_size=4, callbacks=(), ckpt_path=None, **settings):
    """Train, and return each step's metrics and samples."""
    if not isinstance(data, TextDataModule):
        data = TextDataModule(rows_for(module) if data is None else data, batch_size=batch_size)
    history = History()
    trainer(steps, callbacks=[history, *callbacks], **settings).fit(module, data, ckpt_path=ckpt_path)
    return history


def sgd(lr=0.1):
    return functools.partial(torch.optim.SGD, lr=lr)


def weights(module):
    return torch.cat([p.detach().flatten().cpu() for p in module.parameters() if p.requires_grad])


def plain_logits(model, prompt, completion):
    """`[T, V]`: the logits before each completion token, from transformers on one unpadded row."""
    if model.config.is_encoder_decoder:
        prefix = [EOS, BOS] if model.config.model_type == "bart" else [PAD]
        ids = {"input_ids": [prompt], "decoder_input_ids": [prefix + completion[:-1]]}
    else:
        ids = {"input_ids": [prompt + completion[:-1]]}
    inputs = {name: torch.tensor(value, device=model.device) for name, value in ids.items()}
    return model(**inputs).logits[0, -len(completion) :]


def plain_log_probs(model, prompt, completion, temperature=1.0):
    log_p = (plain_logits(model, prompt, completion) / temperature).log_softmax(1)
    return log_p[range(len(completion)), completion]


def unpadded(rows):
    """Each row's prompt ids and action ids."""
    parts = zip(rows.prompt_ids, rows.prompt_mask, rows.completion_ids, rows.mask, strict=True)
    return [(prompt[real].tolist(), ids[mask].tolist()) for prompt, real, ids, mask in parts]


def weighed_by_chance(batch, group_size):
    """A batch that holds every possible group once, weighed so that its loss is the expected loss of one group."""
    groups = batch.old_log_probs.sum(1).view(-1, group_size)
    weight = (groups.sum(1).exp() * len(groups)).repeat_interleave(group_size)[:, None]
    batch.advantages, batch.kl = batch.advantages * weight, batch.kl * weight
    return batch


def constant_model(probabilities, eos=None, **changes):
    """A GPT-2 that gives the same next-token probabilities after any text."""
    result = model("gpt2", vocab_size=len(probabilities), tie_word_embeddings=False, eos_token_id=eos, **changes)
    with torch.no_grad():
        result.transformer.ln_f.weight.zero_()
        result.transformer.ln_f.bias.zero_()[0] = 1
        result.lm_head.weight.zero_()[:, 0] = torch.tensor(probabilities).log().clamp(min=-50)
    return result


def letters(count, eos=None):
    """A tokenizer of the first letters, and nothing else."""
    core = Tokenizer(models.BPE({c: i for i, c in enumerate(string.ascii_lowercase[:count])}, []))
    core.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos)


def prepared(rows, algorithm="SFT", family="gpt2", settings=None, **options):
    """A module, and the training split that a data module makes of `rows` for it."""
    result = module(algorithm, family, **settings or {})
    data = rows if isinstance(rows, TextDataModule) else TextDataModule(rows, **options)
    data.prepare_for(result, "fit")
    return result, data.splits["train"][""]
