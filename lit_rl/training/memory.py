"""The memory that a run takes, and the limits that make it fit. It is arithmetic, and touches no device.

`lit-rl plan` prints these figures, and a run that has no micro-batch setting takes its limits from them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from lit_rl.models.head import ACCELERATOR_TILE, CPU_TILE
from lit_rl.runs import stacks
from lit_rl.sampling.footprint import PREFILL_TOKENS, sampler_bytes
from lit_rl.sampling.prepared import GPU_SHARE, ROOM
from lit_rl.training.anatomy import Anatomy
from lit_rl.training.batching import CPU_TOKENS
from lit_rl.training.packed_batching import LEEWAY

if TYPE_CHECKING:  # A run on text does not import it.
    from lit_rl.training.image_memory import Images

# A larger pass is no faster, and a smaller one saves nothing to speak of.
MOST_TOKENS, LEAST_TOKENS = 2**15, 2**7
# The share of a device that tensors can fill, and the share that is planned for of what the least limits leave free.
USABLE, AIM = 0.95, 0.8
HOLES = 0.5  # A CPU's heap keeps what is freed, and so grows by this share of what comes and goes.
SMALL_COPIES = 2**28
PROCESS = 0.55e9  # Python with its libraries. CUDA's context takes about as much of a GPU.


@dataclass(frozen=True)
class Limits:
    """How much is done at once. None leaves the usual default.

    Args:
        tokens: The most tokens in a micro-batch.
        slots: The most responses that are sampled at once.
        prefill_tokens: The most tokens of prompts in one pass of the sampler.
        prepared_bytes: The most memory for the sampler's copies of the weights.
        states: Whether a rollout's hidden states may be kept, which saves computing them again.
    """

    tokens: int | None = None
    slots: int | None = None
    prefill_tokens: int | None = None
    prepared_bytes: int | None = None
    states: bool = True


@dataclass(frozen=True)
class Devices:
    """Where a run takes place. `memory` is the bytes of one device, and `local` counts those of one machine."""

    memory: float
    accelerator: bool = False
    count: int = 1
    local: int = 1
    sharded: bool = False
    mixed: bool = False

    @property
    def usable(self) -> float:
        return USABLE * self.memory - PROCESS


@dataclass(frozen=True)
class Sequences:
    """One device's rows at their longest. `group` adjacent rows share a prompt."""

    rows: int
    prompt: int
    reply: int
    group: int = 1

    @property
    def length(self) -> int:
        return self.prompt + self.reply


@dataclass(frozen=True, kw_only=True)
class Run:
    """All that decides a run's memory.

    Args:
        reference: The model that KL is measured against. It is `model` itself if that is the policy's start.
        rewards: The models of rewards, each with the texts that it reads at once.
        heads: How many weights lie outside the models, and `trained_heads` how many of those train.
        moments: The optimiser's bytes for each byte that trains.
        narrow: The bytes of a number in the frozen weights.
        batch: What one update puts through the model, in pieces of whole `unit`s of rows.
        size: The user's `micro_batch_size`, as `tokens` is their `micro_batch_tokens`.
        sampled: What is sampled in one call, if anything. If it is `served`, an engine does that.
        states: How many hidden states are wanted for each sampled token.
        lag: Above 0, the built-in sampler works while the model trains.
    """

    devices: Devices
    model: Anatomy
    reference: Anatomy | None = None
    rewards: tuple[tuple[Anatomy, int], ...] = ()
    heads: int = 0
    trained_heads: int = 0
    moments: float = 2.0
    narrow: int = 4
    checkpointing: bool = False
    packs: bool = True
    trains: bool = True
    online: bool = False
    exact_kl: bool = False
    batch: Sequences
    unit: int = 1
    size: int | None = None
    tokens: int | None = None
    sampled: Sequences | None = None
    served: bool = False
    truncates: bool = False
    states: int = 0
    lag: int = 0
    images: "Images | None" = None

    @property
    def element(self) -> int:
        """The bytes of a number in the type that products are computed in."""
        return 2 if self.devices.mixed else self.narrow

    @property
    def trained(self) -> int:
        """The bytes of the weights that train, which are those of their gradients too."""
        return 4 * (self.model.whole.trained + self.trained_heads)

    @property
    def weights(self) -> float:
        """The policy with its heads and its reference, whole. The policy's start shares all that is frozen."""
        own = self.model.whole.bytes + 4 * self.heads
        if self.reference is self.model:
            return own + self.model.whole.trained * self.narrow
        return own + (self.reference.whole.bytes if self.reference else 0)

    @property
    def shares(self) -> int:
        return self.devices.count if self.devices.sharded else 1


def held(run: Run) -> dict[str, float]:
    """What stays on a device through all phases."""
    buckets = run.trains and run.devices.count > 1 and not run.devices.sharded
    return {
        "weights": run.weights / run.shares,
        "optimiser": run.trains * run.moments * run.trained / run.shares,
        "reward models": sum(model.whole.bytes for model, _ in run.rewards),
        "DDP's buckets": buckets * run.trained,
        "copies for lag": (run.lag + 1) * run.trained if run.lag else 0,
        "images' features": 0 if run.devices.accelerator else image_features(run),
    }


def image_features(run: Run) -> float:
    return run.images.features(run.element) if run.images else 0


def peaks(run: Run, limits: Limits, full: bool = False) -> dict[str, int]:
    """A device's peak in each phase, when every row is at its longest.

    With `full`, a micro-batch has just its limit of tokens, as shorter rows could give it.
    """
    rows, tokens = _piece(run, limits)
    if full and (limit := _token_limit(run, limits)):
        tokens = min(limit, _tokens(run, min(run.size or run.batch.rows, run.batch.rows)))
    sampled, phases = run.sampled, {}
    states = limits.states * run.states * sampled.rows * sampled.reply * 4 * run.model.width if sampled else 0
    if sampled and not run.served:
        phases["sample"] = _sampling(run, sampled, limits)
    if run.images:  # It comes within sampling, or between two micro-batches.
        beside = max(phases.get("sample", 0), (run.trains and not run.online) * run.trained / run.shares)
        phases["encode images"] = beside + run.images.encoding(run.element)
    if sampled and run.rewards:
        length = sampled.length
        passes = (min(n, sampled.rows) * length * model.passing(4, length) for model, n in run.rewards)
        phases["score"] = states / max(run.states, 1) + max(passes)
    if run.reference or not run.trains:
        model = run.reference or run.model
        layers = tokens * model.passing(run.element, run.batch.length) + model.unpacked(run.element)
        phases["reference" if run.trains else "evaluate"] = 2 * states + max(layers, _head(run, tokens, False))
    if run.trains:  # The micro-batches are copies of the rollout's rows.
        update = 2 * states + _gradient_pass(run, tokens, later=rows < run.batch.rows)
        update += _trunk(run) * (run.packs and 2 * rows < run.batch.rows)
        phases["update"] = update + (phases.get("sample", 0) if run.lag else 0)
    base = sum(held(run).values()) + _gathered(run)
    return {phase: int(base + size + (phase != "update") * _kept_layers(run)) for phase, size in phases.items()}


def needed(run: Run, limits: Limits, full: bool = False) -> list[float]:
    """What each phase takes of the device. On a CPU that is more than its tensors."""
    base, holes = sum(held(run).values()), HOLES * (not run.devices.accelerator and not run.devices.sharded)
    return [peak + holes * (peak - base) for peak in peaks(run, limits, full).values()]


def _tokens(run: Run, rows: int) -> int:
    prompts = math.ceil(rows / run.batch.group) if run.packs else rows
    return prompts * run.batch.prompt + rows * run.batch.reply


def _token_limit(run: Run, limits: Limits) -> int | None:
    usual = CPU_TOKENS if run.packs and not run.devices.accelerator and not run.size else None
    return limits.tokens or run.tokens or usual


def _piece(run: Run, limits: Limits) -> tuple[int, int]:
    """The rows and the tokens of the largest micro-batch. Micro-batches are made as equal as they can be."""
    limit, units = _token_limit(run, limits) or math.inf, math.ceil(run.batch.rows / run.unit)
    if run.packs and (alone := _tokens(run, run.unit)) > limit:
        limit = alone + LEEWAY * limit
    most = min((run.size or run.batch.rows) // run.unit, units)
    fitting = next((n for n in range(most, 0, -1) if _tokens(run, n * run.unit) <= limit), 1)
    rows = run.unit * (fitting if limit == math.inf else math.ceil(units / math.ceil(units / fitting)))
    return rows, _tokens(run, rows)


def _trunk(run: Run) -> float:
    """A prompt's keys and values in fp32, or their gradients, which are held beside the prompt's own pass."""
    return run.batch.prompt * len(run.model.layers) * 2 * run.model.key_heads * run.model.head_width * 4


def _head(run: Run, tokens: int, gradient: bool) -> float:
    """A tile's logits with what is made of them, and the copies of the head that autocast needs."""
    if (head := run.model.head) is None:
        return 0
    trains, element = gradient and head.trains, run.element
    height = max((ACCELERATOR_TILE if run.devices.accelerator else CPU_TILE) // head.outputs, head.inputs // 4 * trains)
    actions = max(tokens - run.batch.prompt * math.ceil(tokens / _tokens(run, run.batch.group)), 1)
    tile = 4 * head.outputs * actions / math.ceil(actions / max(height, 1))
    casts = (head.element > element) * (1 + (run.exact_kl and run.narrow > element))
    own = head.size * (casts * element + trains * (4 + element * (element < 4)))
    return tile * (2 + run.online + run.exact_kl) + own + actions * head.inputs * 4 * (2 + run.exact_kl)


def _gradient_pass(run: Run, tokens: int, later: bool) -> float:
    """`later` is whether earlier micro-batches have left their gradients."""
    model, element, length = run.model, run.element, run.batch.length
    saved = [tokens * size for size in model.saved(element, length, run.devices.accelerator)]
    if not run.devices.sharded:  # Shards are gathered in the type that they are used in.
        saved = [size + copies for size, copies in zip(saved, model.copies(element), strict=True)]
    kept = tokens * len(saved) * model.width * model.residual if run.checkpointing else sum(saved)
    if images := run.images:
        shown = min(tokens, images.tokens * math.ceil(tokens / _tokens(run, run.batch.group)))
        kept += images.saved(shown, element, run.devices.accelerator, run.checkpointing)
    working = tokens * model.passing(element, length) / 2 + model.unpacked(element) + run.checkpointing * max(saved)
    gradients = run.trained / run.shares
    # The head's gradient is made first. It waits for that of the embeddings, if they are the same weights.
    head = 4 * model.head.size * model.head.trains if model.head else 0
    waiting, table = head * model.tied, 4 * model.trained_table
    if run.devices.sharded:  # A unit's whole gradient is copied once more, to be divided among the ranks.
        working += 8 * model.layer.trained
        ends = model.root.bytes + (run.reference is model) * model.root.trained * run.narrow  # released by then
        waiting, table = head, max(max(table * (1 + model.tied), 8 * model.root.trained) - head - ends, 0)
    elif not later:
        waiting, table = 0, waiting  # The first of each is the gradient itself.
    start = later * gradients + kept + tokens * model.width * 8 + max(_head(run, tokens, True), head + working)
    return max(start, gradients + waiting + max(table, working + (not run.checkpointing) * max(saved)))


def _gathered(run: Run) -> float:
    """What a sharded rank holds beyond its share: all that is not a layer, and a layer with its gather's buffer."""
    if not run.devices.sharded:
        return 0
    model, other = run.model, run.reference
    ends = model.root.bytes + (model.root.trained * run.narrow if other is model else other.root.bytes if other else 0)
    layer = max(_layer_bytes(run, each) for each in (model, other or model))
    return ends + (2 + run.devices.accelerator) * layer  # An accelerator fetches the next one meanwhile.


def _layer_bytes(run: Run, model: Anatomy) -> float:
    return min(model.layer.bytes, model.layer.count * run.element)


def _kept_layers(run: Run) -> float:
    """A sharded policy's layers stay gathered for a whole rollout, where there is room."""
    if not run.devices.sharded or not run.sampled or run.served:
        return 0
    size, free = len(run.model.layers) * _layer_bytes(run, run.model), run.devices.memory - sum(held(run).values())
    return size * (size <= (stacks.GPU_SHARE * (free - _gathered(run)) if run.devices.accelerator else stacks.CPU_ROOM))


def _prepared(run: Run, limits: Limits) -> float:
    usual = GPU_SHARE * run.devices.memory if run.devices.accelerator else ROOM
    room = 0 if run.devices.sharded else usual if limits.prepared_bytes is None else limits.prepared_bytes
    return min(run.model.prepared(run.element, run.devices.accelerator), room)


def _sampling(run: Run, sampled: Sequences, limits: Limits) -> float:
    model = run.model
    working = sampler_bytes(
        layers=len(model.layers),
        heads=model.heads,
        key_heads=model.key_heads,
        head_width=model.head_width,
        hidden_size=model.width,
        intermediate_size=model.setting("moe_intermediate_size", model.inner),
        vocabulary=model.head.outputs if model.head else 1,
        element_size=run.element,
        slots=limits.slots or sampled.rows,
        length=sampled.length,
        new_tokens=sampled.reply,
        prefill_tokens=limits.prefill_tokens,
        rows=sampled.rows,
        group_size=sampled.group,
        states=limits.states and run.states > 0,
        truncates=run.truncates,
        holds_scores=model.holds_scores,
        experts_per_token=model.experts_per_token,
        accelerator=run.devices.accelerator,
    )
    return working + _prepared(run, limits) + model.unpacked(run.element)


def fits(run: Run, limits: Limits) -> bool:
    return max(needed(run, limits)) <= run.devices.usable


def choose(run: Run, slots: int | None = None) -> Limits:
    """The usual limits, with whichever saves most halved until the run fits with some memory to spare."""
    is_free = run.devices.accelerator and not (run.size or run.tokens)
    limits = Limits(tokens=MOST_TOKENS if is_free else None, slots=slots)
    if run.model.unpacked(1) and not run.devices.accelerator:  # Beside 4-bit layers, a faster head saves little time.
        limits = replace(limits, prepared_bytes=SMALL_COPIES)
    least = Limits(None if run.size or run.tokens else LEAST_TOKENS, 1, LEAST_TOKENS, 0, False)
    floor = max(needed(run, least, full=True))
    # If nothing fits by this count, the count may be wrong. The run then gets a tenth of the device to try in.
    aim = floor + (AIM * (run.devices.usable - floor) if run.devices.usable > floor else run.devices.memory / 10)

    def excess(limits: Limits) -> float:
        return sum(max(peak - aim, 0) for peak in needed(run, limits, full=True))

    while (over := excess(limits)) and (better := [x for x in _halved(run, limits) if excess(x) < over]):
        limits = min(better, key=excess)
    return limits


def _halved(run: Run, limits: Limits) -> Iterator[Limits]:
    """Tokens stay a power of two, so that a little more or less free memory seldom changes them."""
    tokens = min(_token_limit(run, limits) or math.inf, _tokens(run, run.batch.rows))
    if tokens > LEAST_TOKENS and not (run.size or run.tokens):
        yield replace(limits, tokens=2 ** (math.ceil(math.log2(tokens)) - 1))
    if sampled := run.sampled:
        prefill = min(limits.prefill_tokens or PREFILL_TOKENS, sampled.rows // sampled.group * sampled.prompt)
        yield replace(limits, states=False)
        yield replace(limits, slots=math.ceil(min(limits.slots or sampled.rows, sampled.rows) / 2))
        yield replace(limits, prefill_tokens=max(prefill // 2, LEAST_TOKENS))
        yield replace(limits, prepared_bytes=int(_prepared(run, limits)) // 2**21 * 2**20)
