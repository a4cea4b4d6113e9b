import itertools
import random

import pytest

from lit_rl.datamodules.serving.truncation import cut_prompt, fit

BOS, EOS = -1, -2


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_cut_dialogue_is_a_window_of_the_whole(side):
    generator, kept = random.Random(0), 0
    for _ in range(3000):
        ids = itertools.count()
        turns = [[next(ids) for _ in range(generator.randint(1, 6))] for _ in range(generator.choice([2, 4, 6]))]
        whole, outputs = list(itertools.chain(*turns)), set(itertools.chain(*turns[1::2]))
        opening, closing = [BOS] * generator.randint(0, 1), [EOS] * generator.randint(0, 1)
        limit = generator.randint(2, 30)
        fitted = fit([opening + turns[0] + closing, *turns[1:-1]], turns[-1:], limit, side, {BOS, EOS}, bool(closing))
        room = limit - len(opening + closing)
        if fitted is None:
            needed = len(turns[-1]) + (not opening + closing) if side == "left" else len(turns[0]) + 1
            assert room < needed
            continue
        kept += 1
        (completion,), (mask,) = fitted.completions, fitted.masks
        assert [i for i in fitted.prompt + completion if i >= 0] == (whole[-room:] if side == "left" else whole[:room])
        assert [i for i in fitted.prompt if i < 0] == opening + closing
        assert fitted.prompt and mask[0]
        assert fitted.cut == (len(whole) > room)
        trained = set(itertools.compress(completion, mask))
        assert trained <= outputs
        assert trained >= (set(turns[-1]) if side == "left" else outputs & set(completion))
    assert kept > 2000


def test_a_cut_prompt_keeps_its_frame():
    prompt = [BOS, 1, 2, 3, 4, EOS]
    assert cut_prompt(prompt, 4, "left", {BOS, EOS}, True) == [BOS, 3, 4, EOS]
    assert cut_prompt(prompt, 4, "right", {BOS, EOS}, True) == [BOS, 1, 2, EOS]
