"""With an engine, each turn's request goes out by itself."""

import itertools
import math
import threading

import pytest

from lit_rl import Engine, Observation, Sampling
from lit_rl.rollouts import Reply
from tests import tiny


class Scripted(Engine):
    tolerance, concurrency, pause = math.inf, 4, 0.0

    def __init__(self, before):
        self.before = before

    def load(self, weights):
        pass

    def generate(self, request):
        self.before(request)
        return Reply([5], [-1.0], finished=False, version=request.weights.version)


def fit(before):
    """`before` is called for each request of an episode, and not for those of the checks at start-up."""
    games = []

    class Game:
        def reset(self):
            games.append(self)

        def step(self, reply):
            return Observation("a", 1)

    engine = Scripted(lambda request: games and before(request))
    settings = {"environment": Game, "max_turns": 3, "sampling": Sampling(1), "group_size": 2, "reward": None}
    return tiny.fit(tiny.module("RLOO", engine=engine, **settings), ["a"], batch_size=1)


def test_a_slow_request_delays_only_its_own_episode():
    calls, last_turn, waited = itertools.count(), threading.Event(), []

    def before(request):
        if len(request.prompt) >= 5:
            last_turn.set()
        if next(calls) == 0:
            waited.append(last_turn.wait(20))

    assert fit(before)["reward"] == [3] and waited == [True]


def test_a_request_that_fails_is_repeated():
    calls = itertools.count()
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        assert fit(lambda request: 1 / (next(calls) not in (2, 3, 4)))["reward"] == [3]
