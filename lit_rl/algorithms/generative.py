"""Algorithms whose model is a policy: it can sample, be scored by rewards, and be compared with its start."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from lit_rl.algorithms.base import Algorithm
from lit_rl.errors import require, require_at_least, require_choice
from lit_rl.internals import has_trainer
from lit_rl.models.head import TokenStats
from lit_rl.models.load import Lora, Source, load_model, resolve_dtype
from lit_rl.models.policy import Policy
from lit_rl.rewards.base import Rewards
from lit_rl.rewards.combined import WeightedSum
from lit_rl.rollouts.episode_rules import Rules
from lit_rl.rollouts.prompts import Row, split_row, tokenise
from lit_rl.rollouts.refusals import check_agent_worked
from lit_rl.runs.fsdp import will_shard
from lit_rl.runs.manifest import inherited
from lit_rl.runs.processor import giver_of_tokenizer, tokenizer_and_processing, with_bos
from lit_rl.runs.stored_start import ExportedStart, leave_exported_start
from lit_rl.sampling import Sampling
from lit_rl.sampling.constraints import Stops
from lit_rl.sampling.responses import Guide
from lit_rl.sampling.turn_stream import only_calls_the_sampler
from lit_rl.text.codec import Codec
from lit_rl.text.own_templates import read_template
from lit_rl.text.served import without_header
from lit_rl.training.divergence import ROWS_PER_CALL, sequence_log_probs
from lit_rl.training.evaluation import Evaluation
from lit_rl.training.labels import choose_labels, label_metrics
from lit_rl.training.lightning_habits import back_to_its_device, running_fit
from lit_rl.training.losses import early_loss
from lit_rl.training.metrics import deciding_reward, pass_at_k, response_metrics
from lit_rl.training.needs import Findings, PolicyNeeds
from lit_rl.training.source import RolloutSource
from lit_rl.training.updates import Update
from lit_rl.types import Batch, Completions, MicroBatch, Prompts, Sample, Sequences, padded


class GenerativeAlgorithm(Algorithm):
    """The base of every algorithm that trains a language model.

    Args:
        policy: A hub name, a folder, an earlier export or adapter, or a transformers model.
        reward: A function, a `Reward`, or a list of them. Offline algorithms use it for validation only.
        tokenizer: A name, a folder or an object; by default the policy's.
        processor: Makes tokens and pixels of images: a name, a folder or an object; by default the policy's.
        processor_kwargs: Settings of its image processor, such as `{"do_image_splitting": False}`.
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
        vision: Whether a vision part is "frozen", as it is by default, or "trained". Giving either also loads the
            vision part of a model such as Qwen3.5, of which otherwise only the language model is loaded.
        activation_checkpointing: Recompute each layer in the backward pass, to save memory.
        cuda_graphs: On a GPU, replay each step of sampling as a CUDA graph. It checks itself at start-up.
        trust_remote_code: Whether to run code that comes with the model.
    """

    needs_reference: Any = False
    samples_itself = False  # whether its own `evaluate` samples, with or without a reward
    group_size, importance_cap = 1, 2.0  # Only online algorithms set these.

    def __init__(
        self,
        policy: Source,
        reward: Rewards | None = None,
        *,
        tokenizer: Any = None,
        processor: Any = None,
        processor_kwargs: dict[str, Any] | None = None,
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
        vision: Literal["frozen", "trained"] | None = None,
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
        self.source = RolloutSource(self, Rules())
        self.exported_start: ExportedStart | None = None  # of a loaded export, until it is trained further
        self.reward = WeightedSum(reward)
        self._task_reward: WeightedSum | None = None
        precision = resolve_dtype(dtype)
        loaded = load_model(
            policy, lora=lora, quantize=quantize, dtype=precision, trust_remote_code=trust_remote_code, vision=vision
        )
        self.policy = Policy(loaded, precision, freeze_encoder, activation_checkpointing)
        given = tokenizer, processor, processor_kwargs, trust_remote_code
        own, self.policy.processing = tokenizer_and_processing(self.policy.core, policy, *given)
        own, framing, _ = inherited(policy, own)
        self.tokenizer_source = self.hparams[giver_of_tokenizer(tokenizer, processor) or "policy"]
        if chat_template is not None:  # Its text is what is saved, since a file may move.
            text = self.hparams["chat_template"] = without_header(read_template(chat_template))[0]
            self.arguments |= {"chat_template": text} if "chat_template" in self.arguments else {}
            framing = replace(framing, chat_template=with_bos(own, text) if self.policy.processing else text)
        self._given_variables = chat_template_kwargs
        self.codec = Codec(own, self.policy, framing.with_variables(chat_template_kwargs), self.policy.processing)
        self.tokenizer = self.codec.tokenizer
        for settings in (self.sampling, self.eval_sampling):
            Stops(settings, self.codec)

    def needs(self) -> PolicyNeeds:
        rules = self.source.rules
        require(
            self.policy.rope_switch is None or rules.max_turns == 1 or rules.max_tokens or rules.agent,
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
            samples_in_validation=self.samples_itself or bool(self.reward),
            reward=self.reward,
            earlier_fits=self.earlier_fits,
            episode_tokens=None if rules.agent else rules.max_tokens,  # An agent's may be in several sequences.
            has_environment=bool(rules.author),
        )

    def adopt(self, findings: Findings, stage: str) -> None:
        if stage == "fit":
            self.codec = self.codec.framed(findings.framing)
        if findings.reward and (not self.reward or self.reward is self._task_reward):
            self.reward = self._task_reward = WeightedSum(findings.reward)
        for part in self.reward.parts.values() if findings.image_tokens else ():
            require(not (refusal := part.unwrapped.refusal_of_images), f"The data has images. {refusal}")
        if names := [*self.reward.parts, *filter(None, [self.source.rules.author])]:
            require_choice("pass_by", self.pass_by, [*names, None])

    def keep_reference(self) -> None:
        """Freeze a copy of the policy before anything changes it. Later calls keep that first copy."""
        if self.needs_reference and self.reference is None and self.exported_start:
            self.reference = self.exported_start.reference
        elif self.needs_reference and self.reference is None:
            self.reference = self.policy.frozen_copy(deferred=has_trainer(self) and will_shard(self.trainer))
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
        self.codec = self.codec.framed(framing if running_fit(self) else saved, stop_ids=stops)

    def forward_pass(self, rows: Sequences, update: Update) -> MicroBatch:
        hidden = self.policy(rows)

        def batch_of(stats: TokenStats) -> MicroBatch:
            return MicroBatch(rows=rows, mask=rows.mask, log_probs=stats.log_probs, hidden=hidden, **update.totals)

        return batch_of(self.policy.token_stats(rows, hidden, loss=early_loss(self, batch_of)))

    @only_calls_the_sampler
    def sample(
        self, prompts: Prompts, sampling: Sampling, seeds: Sequence[Sequence[int]], guide: Guide | None = None
    ) -> Completions:
        """One response per row. In an episode it is called for each turn, and a row's prompt is its history."""
        return self.source.sampler.sample(prompts, sampling, seeds, guide)

    def evaluate(self, batch: Batch) -> Evaluation:
        result = Evaluation() if self.needs_reference and self.reference is None else super().evaluate(batch)
        if batch.prompts and self.reward and not self.samples_itself:
            result.samples += self.source.for_evaluation(batch.prompts).samples
        chosen = choose_labels(self, self.policy, batch)
        result.samples += [sample | {"label": sample["columns"]["label"]} for sample in chosen]
        return result

    def predict(self, batch: Batch) -> list[Sample]:
        if batch.prompts and not batch.choices:
            return self.source.for_evaluation(batch.prompts).samples
        return choose_labels(self, self.policy, batch)

    def summarise(self, means: dict[str, float], samples: list[Sample]) -> dict[str, float]:
        check_agent_worked(samples)
        samples = self.reward.without_ranks(samples)
        passes = pass_at_k(samples, deciding_reward(self.reward, self.pass_by, samples))
        return means | response_metrics(samples) | passes | label_metrics(samples)

    def as_prompts(self, prompts: Sequence[Row], new_tokens: Sampling | None = None) -> Prompts:
        """Tokenise strings, chats or rows, checking that each leaves room for its response."""
        back_to_its_device(self)
        rows = tokenise(self.codec, prompts, prompt_is_optional=bool(self.source.rules.author))
        if new_tokens is not None:
            needs = self.needs()
            for origin, length in zip(rows.origins, rows.sizes.tolist(), strict=True):
                needs.check_room(length, new_tokens, origin)
        return rows.to(self.policy.device)

    @torch.no_grad()
    def generate(self, prompts: Sequence[Row], **sampling: Any) -> list[str]:
        """One response per prompt, without the prompt. Keywords change fields of `eval_sampling`.

        A prompt is a string, a list of chat messages, a list of turns that ends with a prompt, or a dict with
        `prompt` and other columns, such as `images`. After several turns, the response is the whole episode as text.
        `torch.manual_seed` makes the result repeatable.
        """
        settings = _as_sampling(sampling.pop("sampling", None), self.eval_sampling).changed(**sampling)
        seed = (int(torch.randint(2**62, ())),)
        samples = [
            sample
            for piece in self.as_prompts(prompts, settings).split(ROWS_PER_CALL)
            for sample in self.source.play(piece, settings, 1, seed, scored=False).samples
        ]
        check_agent_worked(samples)
        return [sample["response"] for sample in samples]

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
            result[nonempty] = sequence_log_probs(self.policy, rows.select(nonempty), self.micro_batches)
        return result


def _as_sampling(given: Sampling | dict[str, Any] | None, base: Sampling) -> Sampling:
    """A `Sampling` stands as it is. A dict changes some settings of `base`, and the rest follow it."""
    if isinstance(given, Sampling):
        return given
    changes = dict(given or {})
    if changes.get("temperature") == 0 or changes.get("num_beams", 1) != 1:
        changes.setdefault("exploration", 0.0)  # It cannot follow, as nothing is drawn at random.
    return base.changed(**changes)
