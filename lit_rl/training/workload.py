"""From a module and what its data module found to the `Run` whose memory is planned."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch
from torch import nn

from lit_rl.models.network import Network
from lit_rl.models.policy import Policy
from lit_rl.models.reference import Reference
from lit_rl.rewards.base import Reward, held_by
from lit_rl.rollouts.episode_rules import Rules
from lit_rl.training.anatomy import Anatomy, weigh
from lit_rl.training.memory import Devices, Run, Sequences
from lit_rl.training.needs import Findings, Needs, PolicyNeeds

if TYPE_CHECKING:
    from lit_rl.training.image_memory import Images

FEW_WEIGHTS = 2**24  # So few take little memory with any optimiser.


class _Optimisers(Protocol):
    @property
    def make(self) -> Callable[..., torch.optim.Optimizer] | None: ...


class _Source(Protocol):
    rules: Rules


class Planned(Protocol):
    """What the plan reads of every algorithm, with or without its weights."""

    reference: Policy | None
    whole_groups: bool
    micro_batch_size: int | None
    micro_batch_tokens: int | None

    @property
    def network(self) -> Network: ...
    @property
    def optimisers(self) -> _Optimisers: ...
    @property
    def hparams(self) -> Any: ...
    def needs(self) -> Needs: ...
    def children(self) -> Iterator[nn.Module]: ...


class _Generative(Planned, Protocol):
    """One whose needs are `PolicyNeeds`."""

    needs_reference: bool
    group_size: int
    eval_samples: int
    source: _Source


class _Online(_Generative, Protocol):
    """One that trains on prompts."""

    updates_per_epoch: int
    kl_estimator: str
    keeps_states: bool
    in_pairs: bool
    engine: object
    max_lag: int


def run_of(module: Planned, findings: Findings, devices: Devices, trains: bool = True) -> Run:
    network, needs = module.network, module.needs()
    online = cast(_Online, module) if needs.view == "prompts" else None
    model, given = Anatomy(network.core), module.reference
    reference = Anatomy(given.core) if isinstance(given, Reference) else None
    heads = weigh(nn.ModuleList(part for part in module.children() if not isinstance(part, Network)))
    rows = findings.batches.batch_size if findings.batches else 1
    group = 2 if needs.view == "pairs" or findings.kind == "pairs" else 1
    reply = max(findings.longest_reply, 1)
    batch, sampled = Sequences(rows * group, max(findings.longest_row - reply, 0), reply, group), None
    rewards, truncates = [], False
    if isinstance(needs, PolicyNeeds):
        generative = cast(_Generative, module)
        reference = reference or (model if generative.needs_reference else None)
        rewards = [found for part in needs.reward.parts.values() for found in _models_of(part)]
        truncates = any(s.top_p < 1 or s.exploration for s in (needs.sampling, needs.eval_sampling))
        if online or findings.longest_prompt:
            sampled = _sampled(generative, needs, findings, rows, trains)
        if online and sampled:
            group, trained = online.group_size, _sampled(online, needs, findings, rows, trains, evaluates=not trains)
            size = math.ceil(trained.rows / online.updates_per_epoch)
            if trains and online.in_pairs:
                group, size = 2, 2 * math.ceil(rows / online.updates_per_epoch)
            batch = Sequences(size, trained.prompt, trained.reply, group)
    exact_kl = bool(online and reference and online.kl_estimator == "exact")
    served = bool(trains and online and online.engine)
    make = module.optimisers.make
    return Run(
        devices=devices,
        model=model,
        reference=reference,
        rewards=tuple(rewards),
        heads=heads.count,
        trained_heads=heads.trained,
        moments=_moments(make) if make and model.whole.trained > FEW_WEIGHTS else 2.0,
        narrow=network.frozen_dtype.itemsize,
        checkpointing=bool(module.hparams.get("activation_checkpointing")),
        packs=_packs(network),
        trains=trains,
        online=bool(online),
        exact_kl=exact_kl,
        batch=batch,
        unit=group if module.whole_groups or (trains and online and online.in_pairs) else 1,
        size=module.micro_batch_size,
        tokens=module.micro_batch_tokens,
        sampled=sampled,
        served=served,
        truncates=truncates,
        states=2 if exact_kl else int(bool(online and online.keeps_states)),
        lag=(lag := online.max_lag if online and trains and not served else 0),
        images=_images(module, findings, rows * (lag + 1), model.width),
    )


def _images(module: Planned, findings: Findings, rows: int, width: int) -> "Images | None":
    """Those of the data. Any that come up in an episode count only as its tokens."""
    networks = [module.network, *[module.reference] * isinstance(module.reference, Reference)]
    seeing = [network for network in networks if network and network.processing and network.sight]
    if not (findings.image_tokens and seeing):
        return None
    from lit_rl.training.image_memory import Images, Tower

    towers = tuple(Tower(network, *findings.largest_image[1:]) for network in seeing)
    return Images(towers, findings.image_tokens, findings.largest_image, rows, width, module.network.trains_vision)


def _sampled(
    module: _Generative, needs: PolicyNeeds, findings: Findings, rows: int, trains: bool, evaluates: bool = True
) -> Sequences:
    """The larger of a rollout and a batch of evaluation. Observations count only through `max_episode_tokens`."""
    kinds = [(module.group_size, needs.sampling)] * (trains and needs.view == "prompts")
    kinds += [(module.eval_samples, needs.eval_sampling)] * (evaluates and (findings.evaluates or not kinds))
    count, sampling = max(kinds, key=lambda kind: kind[0] * kind[1].max_new_tokens)
    prompt, rules = max(findings.longest_prompt, 1), module.source.rules
    reply = rules.max_tokens or rules.max_turns * int(sampling.limits(torch.tensor(prompt)))
    if needs.context and needs.overflows(prompt, reply):
        reply = max(needs.context - prompt, 1)
    return Sequences(rows * count, prompt, reply, 1 if rules.interactive else count)


def _packs(network: Network) -> bool:
    """Only a trial can tell for certain, and that needs weights."""
    if network.device.type != "meta":
        return network.packs
    return isinstance(network, Policy) and network.takes_positions and not network.has_encoder


def _models_of(reward: Reward) -> Iterator[tuple[Anatomy, int]]:
    for value in held_by(reward):
        model = value.core if isinstance(value, Network) else value
        if isinstance(model, Reward):
            yield from _models_of(model)
        elif isinstance(model, nn.Module) and hasattr(model, "get_input_embeddings"):
            with suppress(NotImplementedError, AttributeError):  # It may be no model of text.
                yield Anatomy(model), getattr(reward, "batch_size", None) or 32


def _moments(make: Callable[..., torch.optim.Optimizer]) -> float:
    """How much state this optimiser keeps for each byte of weights, found by one step on one matrix."""
    weight = nn.Parameter(torch.ones(128, 128))
    weight.grad = torch.ones_like(weight)
    with suppress(Exception):  # One that refuses the trial is taken to be like the default, AdamW.
        optimizer = make([{"params": [weight]}])
        optimizer.step()
        return sum(x.nbytes for x in optimizer.state[weight].values() if torch.is_tensor(x)) / weight.nbytes
    return 2.0
