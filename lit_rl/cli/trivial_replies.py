"""For `preview`: what replies that say nothing would earn. A policy soon finds one that its reward likes."""

import warnings
from collections.abc import Sequence
from statistics import fmean

from lit_rl.algorithms import OnlineAlgorithm
from lit_rl.errors import RewardError
from lit_rl.rewards.base import Reward
from lit_rl.rewards.calling import skips_of
from lit_rl.rewards.combined import WeightedSum
from lit_rl.rewards.verdicts import total
from lit_rl.rollouts.collector import Collector
from lit_rl.rollouts.episodes import Episode
from lit_rl.sampling.constraints import Stops
from lit_rl.terminal import show, show_table
from lit_rl.text.replies import CLOSE
from lit_rl.types import Rollout, Sample

# Judges are known to accept a lone mark of punctuation, or a stock opening (arXiv:2507.08794).
TRIVIAL = {"(empty)": "", ":": ":", "Let's go step by step.": "Let's go step by step."}
SAMPLED = "(the mean of the samples)"
Means = dict[str, float | None]  # by the label of the reply


def show_trivial_replies(module: OnlineAlgorithm, rollout: Rollout) -> None:
    """Each one answers every prompt of the rollout. A part that reads an episode's environment cannot be tried."""
    reward, means, notes = module.source.reward(0), {}, []
    for name, part in reward.parts.items():
        alone = WeightedSum(None)
        alone.parts, alone.progress = {name: part}, reward.progress
        if "environments" in (column.lower() for _, column in alone.missing_columns(())):
            continue
        try:
            means[name], causes = _means(module, rollout, alone, name, part)
        except RewardError as error:
            causes = [str(error)]
        notes += [f"{name} failed on a trivial reply. {cause}" for cause in causes[:1]]
    if means:
        labels = [*TRIVIAL, SAMPLED]
        alone.parts = {name: reward.parts[name] for name in means}
        verdicts = alone.verdicts({name: [own[label] for label in labels] for name, own in means.items()}, len(labels))
        rows = [[x, total(row), *(own[x] for own in means.values())] for x, row in zip(labels, verdicts, strict=True)]
        show_table("\nWhat trivial replies earn", ["Reply", "Sum", *means], rows)
        *sums, usual = map(total, verdicts)
        given = {text: own for text, own in zip(TRIVIAL.values(), sums, strict=True) if own is not None}
        if better := [repr(text) for text, own in given.items() if usual is not None and own > usual + 1e-6]:
            notes.append(f"These earn more than the samples do, so the policy may learn them: {', '.join(better)}")
    for note in notes:
        show(note)


def _means(
    module: OnlineAlgorithm, rollout: Rollout, reward: WeightedSum, name: str, part: Reward
) -> tuple[Means, list[str]]:
    """One part's mean scores, and why it skipped any trivial reply. One that takes groups gets the samples too."""
    labels, episodes, size = [], [], rollout.group_size
    contexts = rollout.prompt_lists()
    for first in range(0, len(rollout.samples), size):
        for label, text in TRIVIAL.items():
            labels.append(label)
            episodes.append(_episode(module, rollout.samples[first], contexts[first], first, text))
        for row in range(first, first + size) if part.per_group else ():
            labels.append(SAMPLED)
            episodes.append(_episode(module, rollout.samples[row], contexts[row], first, None))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The reward .* failed on some samples")
        images = {"images": [episode.pictures for episode in episodes]} if "images" in module.reward.inputs else {}
        scores = Collector(module.codec, module.source.sampler.sample, reward).score(episodes, **images)[name]
    scored = list(zip(labels, scores, strict=True))
    scored += [] if part.per_group else [(SAMPLED, sample["rewards"][name]) for sample in rollout.samples]
    means = {label: _mean([score for own, score in scored if own == label]) for label in (*TRIVIAL, SAMPLED)}
    return means, [cause for episode in episodes for _, cause in skips_of(episode.figures, name)]


def _mean(scores: Sequence[float | None]) -> float | None:
    given = [score for score in scores if score is not None]
    return fmean(given) if given else None


def _episode(module: OnlineAlgorithm, sample: Sample, context: list[int], group: int, text: str | None) -> Episode:
    """The sample's prompt with `text` as its only reply or, without that, with the sample's own turns."""
    stops, turns = Stops(module.sampling, module.codec), sample.get("turns") or [{"reply": sample["response"]}]
    columns = sample["columns"] | ({"tools": sample["tools"]} if "tools" in sample else {})
    episode = Episode(turns[0].get("sent", sample["prompt"]), context, columns, sample["origin"], (module.seed, group))

    def say(reply: str, finished: bool = True) -> None:
        ids = module.codec.encode(reply) + module.codec.stop_ids[:1] * finished
        episode.add_reply(ids, finished and bool(ids), stops, 0)

    if text is None:
        followers: list[Sample] = [*turns[1:], {}]
        for turn, following in zip(turns, followers, strict=True):
            say(turn["reply"], sample["finished"] or bool(following))
            episode.turns[-1].outcome.observation = following.get("sent", turn.get("observation", ""))
    else:
        say(text)
        if episode.turns[-1].reply.opened:  # The prompt began a thought, in which the text would be no answer.
            episode.ids, episode.turn_of, episode.turns = [], [], []
            say(CLOSE + text)
    return episode
