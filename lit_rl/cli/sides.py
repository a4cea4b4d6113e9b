"""The two models of `compare`: what their names stand for, and how each becomes a module for the same task."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from lit_rl.algorithms import ILQL, SFT, GenerativeAlgorithm, OnlineAlgorithm
from lit_rl.cli.arguments import run_folder_of
from lit_rl.errors import require
from lit_rl.loading import locate, stored_class
from lit_rl.models.load import Loaded, load_model, resolve_dtype, resolve_name
from lit_rl.models.policy import Policy
from lit_rl.rewards.combined import WeightedSum
from lit_rl.rollouts.episode_rules import Rules
from lit_rl.rollouts.refusals import check_chat
from lit_rl.runs.best import best_of
from lit_rl.runs.folder import CONFIG, EXPORT, LAST
from lit_rl.runs.manifest import MANIFEST_FILE
from lit_rl.runs.processor import tokenizer_and_processing
from lit_rl.sampling import Sampling

# The arguments of a module that say what it is to do, rather than what it is.
TASK = ("reward", "pass_by", "sampling", "eval_sampling")
EPISODES = ("environment", "environment_factory", "tools", "agent", "tool_timeout", "plain_calls", "max_concurrent")
LIMITS = ("max_turns", "max_episode_tokens", "max_observation_tokens")
DATA_FRAMING = ("as_chat", "system_prompt", "prompt_template", "add_special_tokens")


@dataclass(frozen=True)
class Side:
    """A plain model, or a checkpoint or an export that was `found`, or with `is_start` the start of its run."""

    name: str
    found: Path | None = None
    manifest: dict[str, Any] = field(default_factory=dict)
    is_start: bool = False

    @classmethod
    def named(cls, name: str) -> "Side":
        path = Path(name).expanduser()
        marks = (MANIFEST_FILE, f"{EXPORT}/{MANIFEST_FILE}", LAST, Path(LAST).name, CONFIG)
        if not (path.is_file() or any((path / mark).is_file() for mark in marks)):
            return cls(name)
        found = (best_of(path) or locate(path)).resolve()
        kind, manifest = stored_class(found)
        require(
            issubclass(kind, GenerativeAlgorithm),
            f"{name} is a {kind.__name__}, which writes no responses to compare. Use `lit-rl validate` on each.",
        )
        return cls(name, found, manifest)

    @property
    def source(self) -> str | None:
        """The name of the model that its run started from."""
        return (self.manifest.get("start") or self.manifest).get("source")

    def start(self) -> "Side":
        require(self.found, f"{self.name} is no run and no export, so it has no start. Give two models: compare A B.")
        return replace(self, is_start=True)

    def __str__(self) -> str:
        if self.is_start:
            return f"the start of {self.name}" + (f" ({self.source})" if self.source else "")
        step = self.manifest.get("state", {}).get("step")
        return self.name + (f" (step {step})" if step else "")

    def knows(self) -> tuple[bool, ...]:
        """How much of a task its stored settings hold: a reward, rows, sampling settings."""
        run = self.found and run_folder_of(self.found)
        model = yaml.safe_load((run / CONFIG).read_bytes()).get("model") if run else None
        arguments = model.get("init_args", {}) if isinstance(model, dict) else {}
        return any(arguments.get(name) for name in ("reward", *EPISODES[:4])), bool(run), bool(self.found)


def sides_of(names: list[str]) -> tuple[Side, Side]:
    require(
        len(names) in (1, 2),
        "Name one run, or two models, before any option: lit-rl compare RUN, or lit-rl compare A B.",
    )
    b = Side.named(names[-1])
    if len(names) == 1:
        return b.start(), b
    a = Side.named(names[0])

    def or_start(side: Side, other: Side) -> Side:
        """The plain model that a run started from is framed and quantised as that run had it."""
        return other.start() if not side.found and resolve_name(side.name) == other.source else side

    return or_start(a, b), or_start(b, a)


def open_plain(name: str, settings: dict[str, Any]) -> GenerativeAlgorithm:
    """Its weights are frozen, so they take `dtype` and `quantize` without an adapter."""
    settings = dict(settings)
    trusted, dtype = settings.get("trust_remote_code", False), resolve_dtype(settings.get("dtype"))
    loaded = _frozen(name, settings.pop("quantize", None), settings.pop("vision", None), dtype, trusted)
    tokenizer = tokenizer_and_processing(loaded.model, name, None, None, None, trusted)[0]
    return SFT(loaded.model, tokenizer=tokenizer, **settings)


def _frozen(name: str | os.PathLike, quantize: str | None, vision: str | None, dtype: Any, trusted: bool) -> Loaded:
    loaded = load_model(
        name, quantize=quantize, dtype=dtype, trust_remote_code=trusted, frozen=True, vision=vision and "frozen"
    )
    loaded.model.requires_grad_(False)
    return loaded


def go_to_start(module: GenerativeAlgorithm, side: Side) -> None:
    """Put the start of its run in the place of the policy. The framing, and any hooks of a subclass, stay."""
    start = module.reference if module.reference and module.reference.is_start else None
    if start is None and module.exported_start and module.exported_start.record:
        start = module.exported_start.reference
    if start is None:
        require(
            side.source and resolve_name(side.source) != str(side.found),
            f"The start of {side.name} has no name, and was not kept. Save that model, and give it as A.",
        )
        dtype, settings = module.policy.frozen_dtype, side.manifest["settings"]
        del module.policy  # before the other is loaded
        loaded = _frozen(
            str(side.source),
            settings.get("quantize"),
            settings.get("vision"),
            dtype,
            module.hparams["trust_remote_code"],
        )
        require(
            loaded.fingerprint == side.manifest["fingerprint"],
            f"{side.name} started from {side.source!r}, which has other weights now. Give the original as A.",
        )
        start = Policy(loaded, dtype)
        start.processing = module.codec.processing
    module.policy = start
    if isinstance(module, ILQL):
        module.guidance = 0.0


def frame_like(module: GenerativeAlgorithm, other: Side) -> None:
    """A plain model has no framing of its own, and takes that of the run that it is compared with."""
    state = other.manifest.get("state", {})
    framing = module.codec.framing
    taken = framing.restored({name: state[name] for name in (*DATA_FRAMING, "chat_template_kwargs") if name in state})
    module.codec = module.codec.framed(taken.with_variables(framing.chat_template_kwargs))


@dataclass
class Task:
    """What both models are given to do."""

    reward: WeightedSum
    pass_by: str | None
    eval_sampling: Sampling
    rules: Rules

    @classmethod
    def of(cls, module: GenerativeAlgorithm) -> "Task":
        return cls(module.reward, module.pass_by, module.eval_sampling, module.source.rules)

    @classmethod
    def from_arguments(cls, module: GenerativeAlgorithm, kind: type, arguments: dict[str, Any]) -> "Task":
        """What a module of this `kind` would make of them. The one that is made here shares the model's weights."""
        given = {name: arguments[name] for name in (*TASK, *EPISODES, *LIMITS) if name in arguments}
        given |= {"tokenizer": module.tokenizer, "dtype": module.policy.frozen_dtype}
        if issubclass(kind, OnlineAlgorithm):
            return cls.of(OnlineAlgorithm(module.policy.model, kl_coef=0, **given))
        return cls.of(SFT(module.policy.model, **given))

    @property
    def weights(self) -> dict[str, float]:
        """Of each part of the reward, with the one that an environment or an agent gives."""
        own = {self.rules.author: 1.0} if self.rules.author else {}
        return {name: part.weight for name, part in self.reward.parts.items()} | own

    def give_to(self, module: GenerativeAlgorithm, side: Side) -> None:
        rules = self.rules
        if not (rules.interactive or rules.declined):
            module.source.rules.check_whole()
        module.reward, module.pass_by, module.eval_sampling = self.reward, self.pass_by, self.eval_sampling
        module.source.rules, module.codec = rules, module.codec.framed(tools=rules.tools.schemas)
        require(
            not (rules.interactive and module.policy.has_encoder),
            f"{side} is an encoder-decoder model, which cannot play episodes. Compare decoder-only models.",
        )
        require(
            module.tokenizer.chat_template or not (rules.agent or rules.tools),
            f"{side} has no chat template, which tools and agents need. Give both one with --model.chat_template.",
        )
        check_chat(module.codec, rules.tools.schemas, steps=False)
