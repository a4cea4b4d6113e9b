"""Finds the argument that a user meant, after a typo or under the name that TRL has for it."""

import inspect
from collections.abc import Collection, Iterable
from difflib import get_close_matches

from lit_rl.errors import UsageError

# TRL's name for a setting, and ours.
RENAMED = {
    "beta": "kl_coef",
    "epsilon": "clip",
    "epsilon_high": "clip_high",
    "eval_dataset": "validation",
    "gradient_checkpointing": "activation_checkpointing",
    "importance_sampling_level": "ratio",
    "learning_rate": "lr",
    "lr_scheduler_type": "scheduler",
    "max_seq_length": "max_length",
    "max_tool_calling_iterations": "max_turns",
    "num_generations": "group_size",
    "num_iterations": "update_epochs",
    "peft_config": "lora",
    "per_device_train_batch_size": "micro_batch_size",
    "processing_class": "tokenizer",
    "ref_model": "reference",
    "reward_funcs": "reward",
    "train_dataset": "train",
    "warmup_ratio": "warmup_steps",
}
# Settings that belong to another object here.
ELSEWHERE = {
    "Give the settings as keywords, and the length of the run to Lightning's Trainer.": ("args", "config"),
    "Give the rows to the data module: trainer.fit(model, TextDataModule(train, validation)).": (
        "train_dataset",
        "eval_dataset",
    ),
    "It is a setting of the data module, TextDataModule.": ("batch_size", "max_prompt_length", "max_length"),
    "Use sampling=Sampling(max_new_tokens=...).": ("max_completion_length", "max_new_tokens"),
    "It is a setting of `sampling`, as in sampling=Sampling(temperature=0.7).": ("temperature", "top_k", "top_p"),
    "Use Lightning's Trainer(gradient_clip_val=...).": ("max_grad_norm",),
    "Use Lightning's Trainer(max_steps=...) or Trainer(max_epochs=...).": ("max_steps", "num_train_epochs"),
    "Raise the data's batch_size, and set micro_batch_size.": ("gradient_accumulation_steps",),
    "Give each reward its weight: Reward(function, weight=...).": ("reward_weights",),
    "Use engine=VLLM(url).": ("use_vllm",),
}


class UnknownArgument(UsageError, TypeError):
    """It is a TypeError too, as Python's own complaint would be."""


def arguments_of(cls: type) -> set[str]:
    """The keywords that the constructors of `cls` and of its bases name."""
    constructors = [vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base)]
    parameters = [p for constructor in constructors for p in inspect.signature(constructor).parameters.values()]
    return {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)} - {"self"}


def closest(name: str, known: Collection[str]) -> str | None:
    """Which of the `known` names was probably meant."""
    if RENAMED.get(name) in known:
        return RENAMED[name]
    return next(iter(get_close_matches(name, known, 1, 0.75)), None)


def refuse_unknown(cls: type, names: Iterable[str]) -> None:
    """Raise if there are `names`, which no constructor of `cls` has taken."""
    if problems := [f"{cls.__name__} has no argument `{name}`. {_mend(cls, name)}" for name in names]:
        raise UnknownArgument("\n".join(problems))


def _mend(cls: type, name: str) -> str:
    known = arguments_of(cls)
    if RENAMED.get(name) in known:
        return f"Here it is called `{RENAMED[name]}`."
    for advice, names in ELSEWHERE.items():
        if name in names:
            return advice
    meant = closest(name, known)
    return f"Did you mean `{meant}`?" if meant else f"Its arguments are {', '.join(sorted(known))}."
