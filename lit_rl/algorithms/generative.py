"""Algorithms whose model is a policy: it can sample, be scored by rewards, and be compared with its start."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from lit_rl.algorithms.base import Algorithm, Evaluation
from lit_rl.errors import require, require_at_least, require_choice
from lit_rl.models.head import TokenStats
from lit_rl.models.load import Lora, Source, load_model, load_tokenizer, resolve_dtype
from lit_rl.models.policy import Policy
from lit_rl.rewards.base import Rewards
from lit_rl.rewards.combined import WeightedSum
from lit_rl.rollouts.collector import ENVIRONMENT, Collector
from lit_rl.rollouts.divergence import in_pieces
from lit_rl.rollouts.environments import Rules
from lit_rl.rollouts.prompts import Row, split_row, tokenise
from lit_rl.runs.manifest import inherited
from lit_rl.runs.stored_start import ExportedStart, leave_exported_start
from lit_rl.sampling import Sampling
from lit_rl.sampling.constraints import Stops
from lit_rl.sampling.responses import Guide
from lit_rl.sampling.sampler import Sampler
from lit_rl.text.codec import Codec
from lit_rl.text.own_templates import read_template
from lit_rl.text.served import without_header
from lit_rl.training.labels import choose_labels, label_metrics
from lit_rl.training.metrics import deciding_reward, pass_at_k, response_metrics
from lit_rl.training.needs import Findings, PolicyNeeds
from lit_rl.training.step import Update
from lit_rl.types import Batch, Completions, MicroBatch, Prompts, Rollout, Sample, Sequences, padded

# A sequence being sampled holds only its cache, so several fit in the memory of one being trained on.
SAMPLED_PER_TRAINED = 4
ROWS_PER_CALL = 64  # in generate and log_probs, whose lists may be of any length
EVALUATION_STREAM = 2**32  # Evaluation draws the same random numbers at every step, and none of training's.
B = TypeVar("B", bound=MicroBatch)


class GenerativeAlgorithm(Algorithm):
    """The base of every algorithm that trains a language model.

    Args:
        policy: A hub name, a folder, an earlier export or adapter, or a transformers model.
        reward: A function, a `Reward`, or a list of them. Offline algorithms use it for validation only.
        tokenizer: A name, a folder or an object; by default the policy's.
        chat_template: Replaces the tokenizer's: Jinja text, a file, or "chatml_tools", which can call tools.
        chat_template_kwargs: Variables for the chat template, such as `{"enable_thinking": False}`.
        sampling: How training samples.
        eval_sampling: How validation and `generate` sample. A dict, such as `{"temperature": 0.6}`, changes those
            settings of `sampling`.
        eval_samples: Responses per validation prompt. `val/pass@k` is logged for k = 1, 2, 4 … up to this.
        pass_by: The name of the reward that decides `val/pass@k`. By default a `FinalAnswer`, or a lone reward.
        lora: Arguments of peft's `LoraConfig`, or a peft config. It adapts all linear layers by default.
        quantize: "nf4" holds the frozen weights in 4 bits. It needs `lora`.
        dtype: The type of the frozen weights, and NF4's compute type; by default fp32.
        freeze_encoder: Also freezes the embeddings that the encoder shares, and so a tied head.
        activation_checkpointing: Recompute each layer in the backward pass, to save memory.
        cuda_graphs: On a GPU, replay each step of sampling as a CUDA graph. It checks itself at start-up.
        trust_remote_code: Whether to run code that comes with the model.
    """

    def __init__(
        self,
        policy: Source,
        reward: Rewards | None = None,
        *,
        tokenizer: Any = None,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        sampling: Sampling = Sampling(),  # noqa: B008
        eval_sampling: dict[str, Any] | Sampling | None = None,
        eval_samples: int = 1,
        pass_by: str | None = None,
        lora: Lora = None,
        quantize: str | None = None,
        dtype: Any = None,
        freeze_encoder: bool = False,
        activation_checkpointing: bool = False,
        cuda_graphs: bool = False,
        trust_remote_code: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_at_least(1, eval_samples=eval_samples)
        self.sampling = _as_sampling(sampling, Sampling())
        self.eval_sampling = _as_sampling(eval_sampling, self.sampling)
        self.eval_samples, self.pass_by, self.cuda_graphs = eval_samples, pass_by, cuda_graphs
        self.episode_rules = Rules()
        self._sampler: Sampler | None = None
        self.exported_start: ExportedStart | None = None  # of a loaded export, until it is trained further
        self.reward = WeightedSum(reward)
        self._task_reward: WeightedSum | None = None
        precision = resolve_dtype(dtype)
        loaded = load_model(policy, lora=lora, quantize=quantize, dtype=precision, trust_remote_code=trust_remote_code)
        self.policy = Policy(loaded, precision, freeze_encoder, activation_checkpointing)
        own, framing, _ = inherited(policy, load_tokenizer(tokenizer, policy, trust_remote_code))
        self.tokenizer_source = self.hparams["policy" if tokenizer is None else "tokenizer"]
        if chat_template is not None:  # Its text is what is saved, since a file may move.
            text = self.hparams["chat_template"] = without_header(read_template(chat_template))[0]
            self.arguments |= {"chat_template": text} if "chat_template" in self.arguments else {}
            framing = replace(framing, chat_template=text)
        self._given_variables = chat_template_kwargs
        self.codec = Codec(own, self.policy, framing.with_variables(chat_template_kwargs))
        self.tokenizer = self.codec.tokenizer
        for settings in (self.sampling, self.eval_sampling):
            Stops(settings, self.codec)

    @property
    def needs_reference(self) -> bool:
        return False

    @property
    def samples_in_validation(self) -> bool:
        return bool(self.reward)

    def needs(self) -> PolicyNeeds:
        require(
            self.policy.rope_switch is None or self.episode_rules.max_turns == 1 or self.episode_rules.max_tokens,
            f"This model's longrope cannot sample across {self.policy.rope_switch} tokens. Set max_episode_tokens, so "
            "that a prompt and its episode stay within them.",
        )
        return PolicyNeeds(
            algorithm=type(self).__name__,
            view=self.view,
            codec=self.codec,
            context=self.policy.context,
            overflows=self.policy.overflows,
            check_sampling=self.policy.check_sampling,
            sampling=self.sampling,
            eval_sampling=self.eval_sampling,
            samples_in_validation=self.samples_in_validation,
            reward=self.reward,
            tools=self.codec.framing.tools,
            episode_tokens=self.episode_rules.max_tokens,
            has_environment=bool(self.episode_rules.factories),
        )

    def adopt(self, findings: Findings, stage: str) -> None:
        if stage == "fit":
            self.codec = self.codec.framed(findings.framing)
        if findings.reward and (not self.reward or self.reward is self._task_reward):
            self.reward = self._task_reward = WeightedSum(findings.reward)
        if names := [*self.reward.parts, *[ENVIRONMENT] * bool(self.episode_rules.factories)]:
            require_choice("pass_by", self.pass_by, [*names, None])

    def keep_reference(self) -> None:
        """Freeze a copy of the policy before anything changes it. Later calls keep that first copy."""
        if self.needs_reference and self.reference is None and self.exported_start:
            self.reference = self.exported_start.reference
        elif self.needs_reference and self.reference is None:
            self.reference = self.policy.frozen_copy()
            self.reference.is_start = True  # so that checkpoints know that the policy's source gives it again

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            leave_exported_start(self)
        if stage != "predict":
            self.keep_reference()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        leave_exported_start(self)
        self.keep_reference()
        super().on_load_checkpoint(checkpoint)

    def saved_state(self) -> dict[str, Any]:
        return super().saved_state() | self.codec.framing.saved()

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        framing = self.codec.framing
        saved = framing.restored(state).with_variables(self._given_variables)
        # In a fit, the data module has said how prompts are framed.
        stops = (*framing.stop_ids, *saved.stop_ids)
        self.codec = self.codec.framed(framing if self._fitting else saved, stop_ids=stops)

    def forward_pass(self, rows: Sequences, update: Update) -> MicroBatch:
        hidden = self.policy(rows)

        def batch_of(stats: TokenStats) -> MicroBatch:
            return MicroBatch(rows=rows, mask=rows.mask, log_probs=stats.log_probs, hidden=hidden, **update.totals)

        return self.through_head(rows, hidden, batch_of)

    @property
    def loss_by_token(self) -> bool:
        """Whether `loss` is a sum of one term per token, and may be called many times for one micro-batch.

        The output head can then form its gradient while it has the logits, and need not compute them again.
        """
        return False

    def through_head(self, rows: Sequences, hidden: Tensor, batch_of: Callable[[TokenStats], B], **options: Any) -> B:
        """Compute the actions' log-probs, and make the batch that `loss` receives."""
        loss = (lambda stats: self.loss(batch_of(stats))) if self.loss_by_token else None
        return batch_of(self.policy.token_stats(rows, hidden, loss=loss, **options))

    def guide(self) -> Guide | None:
        """Something that reshapes the next-token logits while sampling, as ILQL's heads do."""
        return None

    @property
    def active_sampler(self) -> Sampler:
        """The built-in engine. It is made again when sharding has replaced the policy, or the framing is new."""
        if self._sampler is None or self._sampler.policy is not self.policy or self._sampler.codec is not self.codec:
            slots = self.micro_batch_size and self.micro_batch_size * SAMPLED_PER_TRAINED
            self._sampler = Sampler(self.policy, self.codec, slots, self.cuda_graphs)
        return self._sampler

    def sample(
        self, prompts: Prompts, sampling: Sampling, seeds: Sequence[Sequence[int]], guide: Guide | None = None
    ) -> Completions:
        """One response per row. In an episode it is called for each turn, and a row's prompt is its history."""
        return self.active_sampler.sample(prompts, sampling, seeds, guide)

    def respond(
        self,
        prompts: Prompts,
        sampling: Sampling,
        count: int,
        seed: Sequence[int],
        guide: Guide | None = None,
        rewarded: bool = True,
        states: bool = False,
    ) -> tuple[Rollout, list[Sample]]:
        """`count` episodes for each prompt, as tokens and as scored text. `states` keeps their hidden states."""
        reward = self.reward if rewarded else WeightedSum(None)
        reward.to(self.policy.device)
        reward.progress = self._progress()

        def sample(rows: Prompts, sampling: Sampling, seeds: Sequence[Sequence[int]]) -> Completions:
            return self.sample(rows, sampling, seeds, guide)

        collector = Collector(self.codec, sample, reward, self.episode_rules, self.policy.context, self.timed)
        with self.active_sampler.session(turns=self.episode_rules.interactive, states=states):
            rollout = collector.collect(prompts, sampling, count, seed)
        return rollout, rollout.samples

    def _progress(self) -> dict[str, Any]:
        """What rewards are told in `trainer_state`."""
        if not self._fitting:
            return {"global_step": self.global_step, "max_steps": max(self.global_step, 1), "epoch": 0.0}
        trainer = self.trainer
        return {
            "global_step": self.global_step,
            "max_steps": trainer.estimated_stepping_batches,
            "epoch": self.global_step / trainer.num_training_batches,
            "is_world_process_zero": trainer.is_global_zero,
            "is_local_process_zero": trainer.local_rank == 0,
        }

    def respond_to_evaluate(self, prompts: Prompts, guide: Guide | None, states: bool = False) -> Rollout:
        seed = self.seed, EVALUATION_STREAM
        return self.respond(prompts, self.eval_sampling, self.eval_samples, seed, guide, states=states)[0]

    def evaluation_samples(self, prompts: Prompts) -> list[Sample]:
        return self.respond_to_evaluate(prompts, self.guide()).samples

    def evaluate(self, batch: Batch) -> Evaluation:
        result = Evaluation() if self.needs_reference and self.reference is None else super().evaluate(batch)
        if batch.prompts and self.samples_in_validation:
            result.samples += self.evaluation_samples(batch.prompts)
        if batch.prompts and batch.choices:
            chosen = choose_labels(batch.prompts, self.labels, self.sequence_log_probs(batch.choices))
            result.samples += [sample | {"label": sample["columns"]["label"]} for sample in chosen]
        return result

    def predict(self, batch: Batch) -> list[Sample]:
        if batch.prompts and batch.choices:
            return choose_labels(batch.prompts, self.labels, self.sequence_log_probs(batch.choices))
        return self.respond_to_evaluate(batch.prompts, self.guide()).samples if batch.prompts else []

    @property
    def labels(self) -> list[str]:
        return list(getattr(getattr(self.trainer, "datamodule", None), "labels", None) or ())

    def summarise(self, means: dict[str, float], samples: list[Sample]) -> dict[str, float]:
        passes = pass_at_k(samples, deciding_reward(self.reward, self.pass_by, samples))
        return means | response_metrics(samples) | passes | label_metrics(samples, self.labels)

    def sequence_log_probs(self, rows: Sequences) -> Tensor:
        """`[N]`: each row's summed log-prob, at temperature 1."""

        def divide(rows: Sequences) -> list[Sequences]:
            return [piece for part in self.micro_batches(rows) for piece in part.split(ROWS_PER_CALL)]

        def log_probs(piece: Sequences) -> dict[str, Tensor]:
            return {"log_probs": self.policy.token_stats(piece, self.policy(piece)).log_probs}

        return in_pieces(rows, divide, log_probs)["log_probs"].sum(1)

    def as_prompts(self, prompts: Sequence[Row], new_tokens: Sampling | None = None) -> Prompts:
        """Tokenise strings, chats or rows, checking that each leaves room for its response."""
        rows = tokenise(self.codec, prompts, prompt_is_optional=bool(self.episode_rules.factories))
        if new_tokens is not None:
            needs = self.needs()
            for origin, length in zip(rows.origins, rows.sizes.tolist(), strict=True):
                needs.check_room(length, new_tokens, origin)
        return rows.to(self.policy.device)

    @torch.no_grad()
    def generate(self, prompts: Sequence[Row], **sampling: Any) -> list[str]:
        """One response per prompt, without the prompt. Keywords change fields of `eval_sampling`.

        A prompt is a string, a list of chat messages, a list of turns that ends with a prompt, or a dict with
        `prompt` and other columns. With an environment or tools, the response is the whole episode as text.
        `torch.manual_seed` makes the result repeatable.
        """
        return self._generate(prompts, self.guide(), sampling)

    def _generate(self, prompts: Sequence[Row], guide: Guide | None, changes: dict[str, Any]) -> list[str]:
        sampling = _as_sampling(changes.pop("sampling", None), self.eval_sampling).changed(**changes)
        seed = (int(torch.randint(2**62, ())),)
        return [
            sample["response"]
            for piece in self.as_prompts(prompts, sampling).split(ROWS_PER_CALL)
            for sample in self.respond(piece, sampling, 1, seed, guide, rewarded=False)[1]
        ]

    @torch.no_grad()
    def log_probs(self, prompts: Sequence[Row], completions: Sequence[str]) -> Tensor:
        """`[N]`: each completion's summed log-prob at temperature 1. No stop token is added."""
        require(len(prompts) == len(completions), "log_probs needs one completion for each prompt.")
        start = self.as_prompts(prompts)
        framed = (self.codec.like_training(split_row(prompt)[0]) for prompt in prompts)
        ids, mask = padded([self.codec.reply_ids(*row) for row in zip(framed, completions, start.columns, strict=True)])
        rows = Sequences(prompt_ids=start.prompt_ids, prompt_mask=start.prompt_mask, completion_ids=ids, mask=mask)
        rows = rows.to(self.policy.device)
        for origin, *lengths in zip(start.origins, start.sizes.tolist(), mask.sum(1).tolist(), strict=True):
            require(not self.policy.overflows(*lengths), f"{origin} and its completion overflow the model's context.")
        result, nonempty = torch.zeros(len(rows), device=self.policy.device), rows.mask.any(1)
        if nonempty.any():
            result[nonempty] = self.sequence_log_probs(rows.select(nonempty))
        return result


def _as_sampling(given: Sampling | dict[str, Any] | None, base: Sampling) -> Sampling:
    """A `Sampling` stands as it is. A dict changes some settings of `base`, and the rest follow it."""
    if isinstance(given, Sampling):
        return given
    changes = dict(given or {})
    if changes.get("temperature") == 0 or changes.get("num_beams", 1) != 1:
        changes.setdefault("exploration", 0.0)  # It cannot follow, as nothing is drawn at random.
    return base.changed(**changes)
