"""The sampler for episodes, against the one that takes a batch from start to end."""

import pytest
import torch
from torch.testing import assert_close

from lit_rl import Sampling
from lit_rl.sampling import slot_decoding
from lit_rl.sampling.sampler import Sampler
from lit_rl.sampling.slots import Slots
from lit_rl.sampling.turn_stream import Ask
from tests import tiny
from tests.sampling.test_slots import fed, rows_of

LONG = Sampling(9, min_new_tokens=9)


def drained(stream):
    done = []
    while stream.pending:
        done += stream.advance()
    stream.rest()
    return done


def assert_as_alone(module, done):
    for ask, turn in done:
        alone = Sampler(module.policy, module.codec).sample(
            rows_of([ask.ids], limits=[ask.limit]), ask.sampling, [ask.seed]
        )
        assert (turn.ids, turn.finished) == (alone.completion_ids[0].tolist(), alone.finished.item())
        assert_close((turn.log_probs, turn.hidden), (alone.old_log_probs[0], alone.hidden[0]), atol=1e-4, rtol=0)


def test_a_turn_is_admitted_and_answered_while_another_decodes_and_keeps_its_cache():
    module = tiny.module("SFT")
    shapes, stream = fed(module), Sampler(module.policy, module.codec).stream(3, LONG)
    stream.add([Ask(0, [4] * 7, 9, LONG, [0])])
    assert stream.advance() == []
    stream.add([Ask(1, [5] * 6, 1, LONG, [1]), Ask(2, [4] * 7, 1, LONG, [2])])
    first = stream.advance()
    assert {ask.episode for ask, _ in first} == {1, 2} and stream.pending == 1
    stream.add([Ask(1, [5] * 6 + [7, 8, 9], 2, LONG, [3])])
    rest = drained(stream)
    assert [ask.episode for ask, _ in rest] == [1, 0]
    assert [shape for shape in shapes if shape[1] > 1] == [(1, 7), (1, 6), (1, 3)]
    assert_as_alone(module, first + rest)


@pytest.mark.parametrize(("family", "slots", "interval"), [("llama", 2, 1), ("gemma2", None, 3)])
def test_turns_with_their_own_settings_and_several_of_one_episode(family, slots, interval, monkeypatch):
    monkeypatch.setattr(slot_decoding, "CPU_CHECK_INTERVAL", interval)
    module, done = tiny.module("SFT", family), []
    stream = Sampler(module.policy, module.codec, slots).stream(4, LONG)
    kinds = LONG, Sampling(7, stop=["a", "e", "o"]), Sampling(8, temperature=0.5)
    for i in range(12):
        stream.add([Ask(i % 3, [4 + i % 2] * (1 + i % 5) + [6], 1 + i * 5 % 7, kinds[i % 3], [i])])
        done += stream.advance() if i % 4 else []
    done += drained(stream)
    assert len(done) == 12
    assert_as_alone(module, done)


def test_it_goes_on_with_fewer_slots_when_memory_runs_out(monkeypatch):
    module, step = tiny.module("SFT"), Slots.step
    stream = Sampler(module.policy, module.codec).stream(4, LONG)

    def small(self, tokens):
        if len(tokens) > 2:
            raise torch.OutOfMemoryError
        return step(self, tokens)

    monkeypatch.setattr(Slots, "step", small)
    stream.add([Ask(i, [4 + i], 3, LONG, [i]) for i in range(4)])
    with pytest.warns(UserWarning, match="ran out of memory"):
        done = drained(stream)
    assert len(done) == 4
    assert_as_alone(module, done)
