"""The two ways to sample from the policy as it was at some step: a copy in this process, or an engine's servers.

`publish` takes the weights as they are now. It returns their sampler, and queues the switch to them, which must run
before that samples.
"""

import copy
import shutil
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import cached_property, partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError

from lit_rl.engines.publishing import current_weights, published_names, write_weights
from lit_rl.engines.remote_sampler import NO_PICTURES, EngineSampler
from lit_rl.engines.startup import check_again, check_context, check_features, check_servers, published_dtype
from lit_rl.errors import EngineError, require
from lit_rl.models.adapters import is_adapted
from lit_rl.models.sharing import sharing_copy
from lit_rl.rollouts.engine import VERSION_PREFIX, Engine, Weights
from lit_rl.runs.fsdp import FSDP2Strategy
from lit_rl.runs.ranks import on_first_rank
from lit_rl.sampling.sampler import Sampler
from lit_rl.sampling.slots import takes_slots
from lit_rl.training.needs import findings_of
from lit_rl.training.source import Owner, RolloutSource

Queue = Callable[[Callable[[], None]], object]
RECHECK_INTERVAL = 32  # versions of the weights. The first rechecks come sooner.


def _most_tokens(module: Owner) -> int:
    """The longest prompt of the data, with its response or its whole episode."""
    findings = findings_of(module.trainer)
    settings = [module.sampling, *[module.eval_sampling] * findings.evaluates]
    room = max(int(sampling.limits(torch.tensor(findings.longest_prompt))) for sampling in settings)
    return findings.longest_prompt + (module.source.rules.max_tokens or room)


class Snapshots:
    """The built-in sampler on a copy of the policy, which holds only the weights that train."""

    def __init__(self, usual: RolloutSource) -> None:
        require(
            not isinstance(usual.owner.trainer.strategy, FSDP2Strategy),
            "A sharded model cannot sample while it trains. Give an `engine`, set max_lag to 0, or use strategy='ddp'.",
        )
        self.usual = usual

    @cached_property
    def sampler(self) -> Sampler:
        """Made at the first step, when the policy is on its device."""
        sampler = copy.copy(self.usual.built_in)
        policy = sampler.policy
        # A trial changes PyTorch's settings for all threads, so it is made on this one.
        takes_slots(policy, policy.try_pictures())
        sampler.policy = sharing_copy(policy, same=[policy.lost, policy.shortcuts, policy.sight]).requires_grad_(False)
        sampler.cuda_graphs = False  # A graph cannot be captured while another thread uses the device.
        return sampler

    def publish(self, queue: Queue) -> Sampler:
        sampler, policy = self.sampler, self.usual.owner.policy
        weights = {name: p.detach().clone() for name, p in policy.named_parameters() if p.requires_grad}

        def switch() -> None:
            for name, value in weights.items():
                sampler.policy.get_parameter(name).data = value

        queue(switch)
        return sampler

    def close(self) -> None:
        """There is nothing to tidy."""


class Servers:
    """An engine that all ranks share. The first rank writes the weights, and the last to finish sampling loads them."""

    def __init__(self, module: Owner, engine: Engine, stopping: threading.Event, wait: Callable[[], None]) -> None:
        require(not findings_of(module.trainer).image_tokens, NO_PICTURES.format(engine, "in the data"))
        check_features(
            engine, module.policy, module.codec, sampling=module.sampling, eval_sampling=module.eval_sampling
        )
        self.module, self.engine, self.stopping = module, engine, stopping
        self.trainer, self.wait_for_queue = module.trainer, wait
        on_first_rank(self.trainer, lambda: check_context(engine, _most_tokens(module), stopping))
        root = Path(engine.folder or self.trainer.default_root_dir).expanduser().resolve()
        self.folder = on_first_rank(self.trainer, lambda: root / f"{VERSION_PREFIX}{uuid.uuid4().hex[:12]}")
        self.dtype = on_first_rank(self.trainer, lambda: published_dtype(engine, stopping))
        self.names, self.published = published_names(module.policy), 0

    def publish(self, queue: Queue) -> EngineSampler:
        """All ranks must call it. Now and then, and always at first, it compares the servers with the policy."""
        if not self.published:
            return check_servers(self._write, self.module.policy, partial(on_first_rank, self.trainer))
        sampler, number = self._write(), self.published

        def switch() -> None:
            self._once_all_are_idle(sampler.weights.version, sampler.load)
            for earlier in (number - 2, number - 3) if self.trainer.is_global_zero else ():
                shutil.rmtree(self.folder / str(earlier), ignore_errors=True)

        queue(switch)
        if number % RECHECK_INTERVAL == 0 or number in (4, 8, 16):
            self.wait_for_queue()
            on_first_rank(self.trainer, partial(check_again, sampler, self.module.policy))
        return sampler

    def _write(self) -> EngineSampler:
        policy, number = self.module.policy, self.published
        weights = Weights(self.folder / str(number), f"{self.folder.name}-{number}", is_adapted(policy.model))
        state = current_weights(policy, self.names, self.dtype, self.trainer, self.folder)

        def write() -> None:
            try:
                write_weights(policy, state, weights.folder)
            except (OSError, SafetensorError) as error:
                mend = "Make room, or give the engine another `folder`."
                raise EngineError(f"The weights cannot be written to {weights.folder}. {mend} ({error})") from error

        on_first_rank(self.trainer, write)
        self.published += 1
        return EngineSampler(self.engine, self.module.codec, weights, self.stopping)

    def _once_all_are_idle(self, name: str, action: Callable[[], None]) -> None:
        """The ranks meet in their store. A collective could not be given up, and would tangle with training's."""
        if self.trainer.world_size == 1:
            return action()
        assert dist.group.WORLD is not None
        store = dist.group.WORLD.get_group_store()
        if store.add(name, 1) == self.trainer.world_size:
            action()
            store.add(name, 1)
        while store.add(name, 0) <= self.trainer.world_size:
            if self.stopping.wait(0.005):
                raise CancelledError

    def close(self) -> None:
        if self.trainer.is_global_zero:
            shutil.rmtree(self.folder, ignore_errors=True)
