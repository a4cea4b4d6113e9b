"""`lit-rl compare`: two models on the same rows, with the same seeds, and whether the second is the better.

B goes first, since A must read B's responses to measure KL. B is let go before A is loaded.
"""

import copy
import gc
import json
import re
import warnings
from collections.abc import Mapping
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from lightning import seed_everything
from lightning.pytorch.cli import LightningArgumentParser

from lit_rl import loading
from lit_rl.algorithms import ILQL, GenerativeAlgorithm
from lit_rl.cli import sides
from lit_rl.cli.arguments import STORED
from lit_rl.cli.responding import Responding, passes, respond
from lit_rl.cli.sides import DATA_FRAMING, Side, Task
from lit_rl.comparison import measures, showing, statistics, verdict
from lit_rl.comparison.measures import Pair
from lit_rl.comparison.passes import Turn, add_wins
from lit_rl.datamodules import TextDataModule
from lit_rl.datamodules.reading.sources import read_source
from lit_rl.errors import require, require_at_least
from lit_rl.models.load import load_tokenizer
from lit_rl.rewards import Judge
from lit_rl.runs.folder import replacing
from lit_rl.terminal import show
from lit_rl.training.metrics import deciding_reward
from lit_rl.types import Sample

USAGE = """lit-rl compare [A] B [options] says whether B is better than A, and whether anything got worse. Each is
a run, a checkpoint, an export or any model. With one run, A is that run's start."""
OPTIONS: dict[str, tuple[Any, Any, str]] = {
    "output": (str | None, None, "A .json file for the results. The HTML page goes beside it."),
    "min_reward": (float | None, None, "The reward at which a response passes, for pass@k."),
    "perplexity": (str | None, None, "A file of other text, on which to compare perplexity."),
    "judge": (Judge | None, None, "Says which of two responses is better: --judge.model, --judge.rubric and so on."),
    "decide_by": (str | None, None, "The measure that must be better for a go. By default reward, or else win_rate."),
    "tolerance": (dict[str, float], {}, "How much worse a measure may get: --tolerance.perplexity 2."),
}
LOADING = ("chat_template", "chat_template_kwargs", "processor_kwargs", "vision", "dtype", "trust_remote_code")
FEW_ROWS = 20


class Outcome(NamedTuple):
    """All that is kept of one model."""

    groups: dict[str, list[Sample]]
    losses: list[tuple[float, int]]
    vocabulary: dict[str, int]


class Compare(Responding):
    def __init__(self, command: str, args: list[str]) -> None:
        names = list(takewhile(lambda arg: not arg.startswith("-"), args))
        args = args[len(names) :]
        flags = [arg.partition("=")[0].replace(".init_args", "") for arg in args if arg.startswith("-")]
        # Typed settings are for both models. Those in a run's config are for that run's alone.
        self.typed = {".".join(flag[2:].split(".")[:2]) for flag in flags}
        require(not self.typed & {"ckpt_path", "model.policy"}, "Name the models first, as in lit-rl compare A B.")
        self.has_own_config = bool({"--config", "-c", "--model"} & set(flags))
        self.notes: list[str] = []
        self.task: Task | None = None
        if not any(re.fullmatch(r"-h|--(.*\.)?help", flag) for flag in flags):
            self.a, self.b = sides.sides_of(names)
            self.lead = max(self.b, self.a, key=Side.knows)
            if self.lead.found and not self.has_own_config:
                args = ["--ckpt_path", str(self.lead.found), *args]
            else:
                args = [*["--model=GRPO"] * (not self.has_own_config), *args, f"--model.policy={STORED}"]
        super().__init__(command, args)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.description = USAGE
        for name, (kind, default, text) in OPTIONS.items():
            parser.add_argument(f"--{name}", type=kind, default=default, help=text)
        parser.add_argument("--by", nargs="+", default=[], help="Columns by which to break the measures down.")
        parser.add_argument("--lower_is_better", nargs="+", default=[], help="Measures of which less is better.")

    def before_instantiate_classes(self) -> None:
        config = self.config
        require(
            not self.output or self.output.suffix.lower() == ".json",
            "End --output with .json. The page is written beside it, with .html.",
        )
        super().before_instantiate_classes()
        require_at_least(0, **{f"--tolerance.{name}": value for name, value in config["tolerance"].items()})
        self.standards = verdict.Standards(config["decide_by"], config["tolerance"], config["lower_is_better"])

    def _build_module(self, cls: Any, /, **arguments: Any) -> Any:
        """Each side's module is made when its turn comes."""
        self.kind, self.arguments = cls, arguments

    def run(self) -> None:
        self.judge: Judge | None = self.config_init["judge"]
        self.texts, self.seed = self._texts(), torch.initial_seed()
        if not self.a.found:  # A mistyped name should not wait for all of B's responses.
            load_tokenizer(None, self.a.name, self._loading(self.a).get("trust_remote_code", False))
        b = self._play(self.b, None)
        gc.collect()
        torch.cuda.empty_cache()
        a = self._play(self.a, b)
        gc.collect()
        torch.cuda.empty_cache()
        if self.trainer.is_global_zero:
            self._conclude(a, b)

    def _texts(self) -> list[str]:
        data, source, texts = self.datamodule, self.config["perplexity"], []
        for origin, row in read_source(source, "test", data.encoding, None) if source else ():
            cells = {name.lower(): x for name, x in row.items()} if isinstance(row, Mapping) else {"text": row}
            text = cells.get("text", cells) or ""
            require(isinstance(text, str), f"{origin}: --perplexity needs lines of text, or a `text` column.")
            texts += [text] * bool(text.strip())
        require(texts or not source, f"--perplexity {source} holds no text.")
        return texts

    # One model's turn

    def _loading(self, side: Side) -> dict[str, Any]:
        """The arguments for a model other than the one whose run gave the settings."""
        if side.found:
            names = [name for name in LOADING if f"model.{name}" in self.typed]
        else:
            names = ["dtype", *(n for n in (*LOADING, "quantize") if self.has_own_config or f"model.{n}" in self.typed)]
        return {name: self.arguments[name] for name in names if name in self.arguments}

    def _open(self, side: Side) -> tuple[GenerativeAlgorithm, TextDataModule]:
        data, is_lead = copy.copy(self.datamodule), side.found is not None and side.found == self.checkpoint
        module: Any
        own_framing: tuple[str, ...] = ()
        if is_lead:
            module = super()._build_module(self.kind, **self.arguments)
        elif side.found:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This model was trained with")  # It is about to get the task's.
                module, own_framing = loading.load(side.found, **self._loading(side)), DATA_FRAMING
        else:
            module = sides.open_plain(side.name, self._loading(side))
            sides.frame_like(module, self.lead)
            if not module.tokenizer.chat_template and (module.codec.framing.as_chat or data.as_chat):
                module.codec = module.codec.framed(as_chat=False, system_prompt=None)
                own_framing = ("as_chat", "system_prompt")
                self.notes.append(f"{side} has no chat template, so it read the prompts as plain text.")
        if side.is_start:
            sides.go_to_start(module, side)
        module.reference = module.exported_start = None
        for name in ("micro_batch_size", "micro_batch_tokens", "cuda_graphs"):
            setattr(module, name, self.arguments.get(name) or getattr(module, name))
        for name in own_framing:
            if f"data.{name}" not in self.typed:
                setattr(data, name, None)
        task = self.task or (Task.of(module) if is_lead else Task.from_arguments(module, self.kind, self.arguments))
        task.give_to(module, side)
        return module, data

    def _play(self, side: Side, b: Outcome | None) -> Outcome:
        module, data = self._open(side)
        weighted = [name for name, part in module.reward.parts.items() if part.weight]
        self.prepare(module, data)
        for name in (name for name in weighted if name not in module.reward.parts):
            self.notes.append(f"The rows lack a column that {name} needs, so it is left out of the reward.")
            self.standards.needed = [*self.standards.needed, f"reward/{name}"]
        require(
            not (self.texts and module.policy.has_encoder),
            f"{side} is an encoder-decoder model, which gives plain text no probability. Remove --perplexity.",
        )
        turn, vocabulary = Turn(module, self.texts), module.tokenizer.get_vocab()
        is_guided = isinstance(module, ILQL) and bool(module.guidance)
        if is_guided:
            self.notes.append(f"There is no KL, since {side} is steered by ILQL's values.")
        if b is None:
            self._settle_task(module, data)
            turn.leaves_traces = not is_guided
        elif vocabulary != b.vocabulary:
            require(
                not any(isinstance(stop, int) for stop in module.eval_sampling.stops),
                "`stop` has token ids, which mean other things to these two tokenizers. Give --sampling.stop as text.",
            )
            self.notes.append(
                "The tokenizers differ, so there is no KL, and each length is in that model's own tokens."
                + " Perplexity is per byte." * bool(self.texts)
            )
        elif not is_guided:
            turn.traces = {row: [s["trace"] for s in group] for row, group in b.groups.items() if "trace" in group[0]}
        trainer = self.instantiate_trainer()
        trainer.callbacks.append(turn)  # type: ignore[attr-defined]
        seed_everything(self.seed, workers=True, verbose=False)  # for environments and rewards too
        groups = respond(trainer, module, data)
        self.trainer = self.instantiate_trainer()  # It holds no model.
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            callback.log = callback.log_dict = None  # Lightning lent it these methods of the module.
        return Outcome({group[0]["origin"]: group for group in groups}, turn.losses, vocabulary)

    def _settle_task(self, module: GenerativeAlgorithm, data: TextDataModule) -> None:
        require(not data.findings.labels, "This task chooses among labels. Use `lit-rl validate` on each model.")
        self.task = Task.of(module)
        for name in module.reward.ranking:
            part = module.reward.parts.pop(name).unwrapped
            self.judge = self.judge or (part if isinstance(part, Judge) else None)
            instead = " It gives the win rate instead." * (self.judge is part)
            self.notes.append(f"{name} only ranks within a group, so it is left out of the reward.{instead}")
        columns = [name.lower() for name in data.splits["predict"][""].summary.columns]
        for name in (*self.config["by"], *(self.judge.needs if self.judge else ())):
            require(name.lower() in columns, f"The rows have no column `{name}`. They have: {', '.join(columns)}.")
        known = [*measures.all_measures(self.task.weights, self.config["candidates"], None), verdict.PERPLEXITY]
        for name in self.standards.names:
            require(name in known, f"There is no measure {name!r}. Choose among {', '.join(known)}.")
        sets = data.sources[data.predict_source()[1]]
        if isinstance(sets, Mapping) and len(sets) > 1:
            self.notes.append(f"Of the named sets, only {next(iter(sets))} was used. Give another as --input.")

    # After both

    def _conclude(self, a: Outcome, b: Outcome) -> None:
        config, task = self.config, self.task
        assert task is not None
        pairs = [Pair(a.groups[row], group) for row, group in b.groups.items() if row in a.groups]
        require(pairs, "No row fits both models. Raise --data.max_prompt_length, or let rows be cut.")
        if lost := len(a.groups.keys() ^ b.groups.keys()):
            self.notes.append(f"{lost} rows were too long for one of the models, and are left out for both.")
        if len(pairs) < FEW_ROWS:
            self.notes.append(f"With fewer than {FEW_ROWS} rows, the intervals are rough.")
        self._add_scores(pairs, task)
        samples = [sample for pair in pairs for side in pair for sample in side]
        pass_by = deciding_reward(task.reward, task.pass_by, samples) if config["min_reward"] is None else None
        every = measures.all_measures(task.weights, config["candidates"], pass_by)
        idle = measures.idle(samples, every, None if task.pass_by else pass_by) - set(self.standards.names)
        used = {name: measure for name, measure in every.items() if name not in idle}
        result = verdict.judge_all(pairs, used, self.standards, config["by"], self._perplexity(a, b))
        if "pass@1" in result:
            mark = f"{pass_by} is at least 1" if pass_by else f"its reward is at least {config['min_reward']:g}"
            self.notes.append(f"A response passes if {mark}.")
        result["about"] = {
            "a": str(self.a),
            "b": str(self.b),
            "summary": self._summary(task, pairs),
            "notes": self.notes,
        }
        showing.show_result(result)
        if output := self.output:
            texts = {
                output: json.dumps(result, indent=2) + "\n",
                output.with_suffix(".html"): showing.page(result, pairs),
            }
            for path, text in texts.items():
                with replacing(path) as file:
                    file.write(text.encode())
            show(f"\nWrote {' and '.join(map(str, texts))}")

    def _add_scores(self, pairs: list[Pair], task: Task) -> None:
        for pair in pairs:
            pair.drop_unlike_totals(task.weights)
            for first, second in zip(*pair, strict=True):
                if first.get("kl") is not None:  # A measured it, and it is B's distance from A.
                    first["kl"], second["kl"] = 0.0, first["kl"]
            for group in pair if self.config["min_reward"] is not None else ():
                for sample, passed in zip(
                    group, passes(group, task.reward.parts, self.config["min_reward"]), strict=True
                ):
                    sample["passed"] = passed
        if self.judge:
            self.judge.to(self.trainer.strategy.root_device)
            unread, swayed = add_wins(self.judge, pairs)
            matches = sum(len(pair.b) for pair in pairs)
            doubt = " So the win rate says little about the models. Use a stronger judge."
            self.notes.append(
                f"The judge saw each of {matches} matches in both orders. The order changed its verdict in {swayed}, "
                f"and {unread} had no verdict.{doubt * (2 * (swayed + unread) > matches)}"
            )

    def _perplexity(self, a: Outcome, b: Outcome) -> statistics.Difference | None:
        if not self.texts:
            return None
        sizes = [size for _, size in a.losses]
        if a.vocabulary != b.vocabulary:
            sizes = [len(text.encode(errors="replace")) for text in self.texts]
        return statistics.perplexities([loss for loss, _ in a.losses], [loss for loss, _ in b.losses], sizes)

    def _summary(self, task: Task, pairs: list[Pair]) -> str:
        sampling, usual = vars(task.eval_sampling), vars(type(task.eval_sampling)())
        shown = [f"{name} {x}" for name, x in sampling.items() if x != usual[name] or name == "temperature"]
        origin = f" The settings are those of {self.lead.name}." if self.checkpoint else ""
        return f"{len(pairs)} rows × {self.config['candidates']} candidates, with {', '.join(shown)}.{origin}"


def run(command: str, args: list[str]) -> None:
    Compare(command, args)
