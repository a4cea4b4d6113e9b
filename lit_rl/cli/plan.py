"""`lit-rl plan`: the memory and the disk that `fit` would take. It reads configs and data, and no weights."""

import copy
import json
import math
import shutil
import warnings
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning.pytorch.cli import LightningArgumentParser

from lit_rl.algorithms.base import Algorithm
from lit_rl.cli.app import App
from lit_rl.cli.arguments import STORED
from lit_rl.errors import UsageError, require, require_positive
from lit_rl.models.outline import NO_TOKENIZER, without_weights
from lit_rl.rewards.combined import WeightedSum
from lit_rl.runs.folder import replacing
from lit_rl.terminal import show, show_table
from lit_rl.training import memory
from lit_rl.training.host_memory import disk_bytes, host_bytes
from lit_rl.training.memory import Devices, Run
from lit_rl.training.needs import Findings
from lit_rl.training.room import free_memory, limits_for
from lit_rl.training.workload import run_of

GB = 1e9
ASSUMED_GPU, ASSUMED_TOKENS = 80, 512  # where nothing says: GB, and the length of a prompt or a reply
# What saves memory, with what changes a run least first. "trainer." marks what is not the module's.
SAVINGS: list[dict[str, Any]] = [
    {"activation_checkpointing": True},
    {"trainer.precision": "bf16-mixed", "dtype": "bf16"},
    {"trainer.strategy": "fsdp2"},
    {"lora.r": 16},
    {"quantize": "nf4"},
]


class Planner(App):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--device_memory", type=float | None, help="Of one device, in GB. By default what is free.")
        parser.add_argument("--output", type=str | None, help="A JSON file to write the plan to.")

    def _build_module(self, cls: Any, /, **arguments: Any) -> Algorithm:
        require(arguments.get(cls.network_argument) != STORED, f"Give the model as --model.{cls.network_argument}.")
        self.build = lambda **changes: cls(**arguments | changes)
        return self.build()

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        """None, as Lightning would refuse devices that this machine lacks."""

    def run(self) -> None:
        require_positive(device_memory=self.config["device_memory"])
        self.notes: list[str] = []
        self.findings, devices = self._findings(), self._devices()
        run = run_of(self.model, self.findings, devices)
        if self.model.network.processing and self.model.view == "prompts" and self.model.source.rules.interactive:
            self.notes.append("Images that come up in an episode count only as tokens, through max_episode_tokens.")
        limits = limits_for(run)
        phases, fits = memory.peaks(run, limits), memory.fits(run, limits)
        saves = self.config["trainer.enable_checkpointing"] is not False
        plan: dict[str, Any] = {
            "device_bytes": max(phases.values()),
            "host_bytes": host_bytes(run, limits),
            "disk_bytes": disk_bytes(run, saves * (1 + bool(self.config["checkpoint.monitor"]))),
            "resume_host_bytes": host_bytes(run, limits, resuming=True),
            "phases": phases,
            "image_tokens": self.findings.image_tokens,
            "limits": asdict(limits),
            "fits": fits,
            "would_fit": [] if fits else [_flags(changes) for changes in self._mends(run)],
            "notes": self.notes,
        }
        if self.config["output"]:
            with replacing(self.home / Path(self.config["output"]).expanduser()) as file:
                file.write(json.dumps(plan, indent=2).encode())
        _show(run, plan, self.root)

    def _devices(self) -> Devices:
        trainer = self.config["trainer"]
        kind, asked, strategy = str(trainer["accelerator"]).lower(), trainer["devices"], str(trainer["strategy"])
        here = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
        accelerator = bool(here) if kind == "auto" else "cpu" not in kind
        if str(asked) in ("auto", "-1"):
            local = max(here * accelerator, 1)
        elif isinstance(asked, list) or "," in str(asked):
            local = len(asked if isinstance(asked, list) else asked.strip(",").split(","))
        else:
            local = int(asked)
        require_positive(devices=local)
        if given := self.config["device_memory"]:
            size = given * GB
        elif accelerator and not here:
            size = ASSUMED_GPU * GB
            self.notes.append(f"There is no GPU here, so one of {ASSUMED_GPU} GB is assumed. Give --device_memory.")
        else:
            device = torch.accelerator.current_accelerator() if accelerator else None
            size = free_memory(device or torch.device("cpu"), local)
        if kind == "auto" and not here:
            self.notes.append("This machine would train on its CPU. To plan for GPUs, add --trainer.accelerator gpu.")
        sharded = any(name in strategy.lower() for name in ("fsdp2", "modelparallel"))
        return Devices(
            size, accelerator, local * trainer["num_nodes"], local, sharded, "16" in str(trainer["precision"])
        )

    def _findings(self) -> Findings:
        """The rows are measured if they can be. Otherwise they are taken to be as long as the settings allow."""
        module, data = self.model, self.datamodule
        cause = "The model has no tokenizer."
        if module.tokenizer.name_or_path != NO_TOKENIZER:
            if data.scorer:  # It has no weights, and a row is as long with any score.
                data.scorer = WeightedSum(lambda completions, **_: list(range(len(completions))))
            try:
                data.prepare_for(module, "fit")
                module.adopt(data.findings, "fit")
                return data.findings
            except UsageError as error:
                cause = str(error)
        prompt = data.max_prompt_length or min(ASSUMED_TOKENS, (data.max_length or 2 * ASSUMED_TOKENS) // 2)
        row, online = data.max_length or prompt + ASSUMED_TOKENS, module.view == "prompts"
        if online and data.max_length and not data.max_prompt_length:
            prompt = max(row - module.needs().room(module.sampling), 1)
        taken = f"prompts are taken to have {prompt}" if online else f"they are taken to have {row}"
        self.notes.append(
            f"The rows were not measured, so {taken} tokens. --data.max_prompt_length and --data.max_length set "
            f"that. {cause}"
        )
        lengths: dict[str, Any] = {"longest_prompt": prompt * online, "longest_row": row, "longest_reply": row - prompt}
        return Findings(batches=data, kind="pairs" if module.view == "texts" else None, **lengths)

    def _mends(self, run: Run) -> Iterator[dict[str, Any]]:
        """Each least set of changes with which the run fits, and then the fewest devices that hold it as it is."""
        found: list[set[int]] = []
        options = [{"micro_batch_size": None, "micro_batch_tokens": None}] * bool(run.size or run.tokens) + SAVINGS
        options += [{"vision": "frozen"}] * self.model.network.trains_vision
        given = self.model.hparams | {"lora.r": self.model.network.adapter_config and 16}
        given |= {"trainer.precision": run.devices.mixed and "bf16-mixed", "dtype": run.narrow == 2 and "bf16"}
        given["trainer.strategy"] = (run.devices.sharded or run.devices.count == 1) and "fsdp2"
        options = [new for option in options if (new := {k: v for k, v in option.items() if given.get(k) != v})]
        for size in range(1, len(options) + 1):
            for chosen in map(set, combinations(range(len(options)), size)):
                changes = {name: value for i in sorted(chosen) for name, value in options[i].items()}
                if not any(fewer <= chosen for fewer in found) and self._fits(run.devices, changes):
                    found.append(chosen)
                    yield changes
        for count in (2**power for power in range(1, 10) if 2**power > run.devices.count):
            data = copy.copy(self.datamodule)  # The same global batch is divided among more devices.
            data.batch_size = math.ceil(data.batch_size * run.devices.count / count)
            devices = replace(run.devices, count=count, sharded=True)
            larger = run_of(self.model, replace(self.findings, batches=data), devices)
            if memory.fits(larger, limits_for(larger)):
                more = {"trainer.strategy": "fsdp2", "trainer.devices": min(count, 8)}
                more |= {"trainer.num_nodes": count // 8} if count > 8 else {}
                yield more | {"data.batch_size": data.batch_size}
                return

    def _fits(self, devices: Devices, changes: dict[str, Any]) -> bool:
        mixed, sharded = (
            devices.mixed or "trainer.precision" in changes,
            devices.sharded or "trainer.strategy" in changes,
        )
        own = {name: value for name, value in changes.items() if "." not in name}
        try:
            with warnings.catch_warnings(action="ignore"):
                module = self.build(**own | ({"lora": {"r": changes["lora.r"]}} if "lora.r" in changes else {}))
        except UsageError:  # such as `quantize` without `lora`
            return False
        run = run_of(module, self.findings, replace(devices, mixed=mixed, sharded=sharded))
        return memory.fits(run, limits_for(run))


def _flags(changes: dict[str, Any]) -> str:
    values = {name: value if isinstance(value, str) else json.dumps(value) for name, value in changes.items()}
    return " ".join(
        f"--{'' if name.startswith(('trainer.', 'data.')) else 'model.'}{name} {x}" for name, x in values.items()
    )


def _gb(size: float) -> str:
    return f"{size / GB:,.{1 if size >= GB else 2}f}"


def _show(run: Run, plan: dict[str, Any], root: Path) -> None:
    devices, batch, limits, whole = run.devices, run.batch, plan["limits"], run.model.whole
    kind = "GPU" if devices.accelerator else "CPU process"
    show(f"The model has {whole.count / 1e6:,.0f} million weights, and {run.trained / 4e6:,.1f} million train.")
    show(f"An update puts {batch.rows} rows of up to {batch.length:,} tokens through each {kind}.")
    if images := run.images:
        largest = "The largest image, of {1} by {2} pixels, takes {0:,}.".format(*images.largest)
        show(f"Up to {images.tokens:,} tokens of a row are images. {largest}")
    rows = [[f"Held throughout: {name}", _gb(size)] for name, size in memory.held(run).items() if size]
    rows += [[f"Peak: {phase}", _gb(size)] for phase, size in plan["phases"].items()]
    show_table(f"\nEach {kind}, of {devices.count}", ["", "GB"], rows)
    free = shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists())).free
    rows = [["Memory", _gb(plan["host_bytes"])], ["Memory, to resume", _gb(plan["resume_host_bytes"])]]
    show_table("\nEach machine", ["", "GB"], [*rows, [f"Disk ({_gb(free)} free here)", _gb(plan["disk_bytes"])]])
    if limits["tokens"]:
        show(f"A micro-batch has at most {limits['tokens']:,} tokens. A longer row goes alone.")
    if limits["slots"] and run.sampled and not run.served:
        show(f"At most {limits['slots']} responses are sampled at once.")
    for note in plan["notes"]:
        show(note)
    verdict = f"in {_gb(devices.memory)} GB, of which tensors can use {_gb(max(devices.usable, 0))}"
    show(f"\nIt {'fits' if plan['fits'] else 'does not fit'} {verdict}. The peak is {_gb(plan['device_bytes'])} GB.")
    if plan["disk_bytes"] > free:
        show(f"The run folder needs {_gb(plan['disk_bytes'])} GB, which is more than is free on this disk.")
    if plan["resume_host_bytes"] > (installed := psutil.virtual_memory().total):
        show(f"The run needs a machine with more memory than this one's {_gb(installed)} GB.")
    if plan["would_fit"]:
        show("It would fit with any one of these lines:\n" + "\n".join(f"  {flags}" for flags in plan["would_fit"]))
    elif not plan["fits"]:
        show("No setting would make it fit. It needs a smaller model, shorter rows or larger devices.")


def run(command: str, args: list[str]) -> None:
    with without_weights():
        Planner(command, args)
