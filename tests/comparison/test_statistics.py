import math
from itertools import combinations

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from lit_rl.comparison.statistics import best_of, of_samples, paired, perplexities

COMPARISONS, SAMPLES = 1000, 4


def simulated(random, shape, level, binary):
    """Two models' scores `[*shape, SAMPLES]`. Prompts differ in how hard they are, and in how much B gains on them.

    Half of the samples share their luck, as samples with the same seed do.
    """
    ease = random.normal(level, 1.5, (*shape, 1))
    skills = ease, ease + random.normal(0.5, 0.5, ease.shape)
    luck = random.logistic(size=(*shape, SAMPLES))
    lucks = luck, np.where(random.random(luck.shape) < 0.5, luck, random.logistic(size=luck.shape))
    return [(skill + own > 0) * 1.0 if binary else expit(skill + own) for skill, own in zip(skills, lucks, strict=True)]


def coverage(prompts, level, binary, k):
    random = np.random.default_rng(0)
    a, b = (x[:, :k].max(1).mean() for x in simulated(random, (200_000,), level, binary))
    trials = zip(*(x.tolist() for x in simulated(random, (COMPARISONS, prompts), level, binary)), strict=True)
    intervals = [of_samples(*trial, k).interval() for trial in trials]
    return sum(low <= b - a <= high for low, high in intervals) / COMPARISONS


@pytest.mark.parametrize(
    ("prompts", "level", "binary", "k"),
    [(20, 0, False, 1), (20, 0, False, 2), (20, -2, True, 1), (40, -2, True, 4)],
)
def test_intervals_cover_the_true_difference(prompts, level, binary, k):
    assert 0.93 <= coverage(prompts, level, binary, k) <= 0.97


def test_where_few_prompts_differ_intervals_are_wide_rather_than_wrong():
    assert coverage(10, 0, True, 1) >= 0.95 and coverage(8, -3, True, SAMPLES) >= 0.95
    low, high = of_samples([[0]] * 3, [[1]] * 3).interval()
    assert low < 0 < 1 < high


def test_the_interval_is_that_of_the_paired_t_test():
    a, b = [[0.1, 0.3], [0.5, None], [0.9, 0.7], [None, None]], [[0.4, 0.4], [0.5, 0.7], [0.6, 0.8], [0.2, 0.2]]
    found = of_samples(a, b)
    assert (found.a, found.b, found.count) == pytest.approx((0.5, 1.7 / 3, 3))
    assert found.interval() == pytest.approx(stats.ttest_rel([0.4, 0.6, 0.7], [0.2, 0.5, 0.8]).confidence_interval())
    assert of_samples(a, b, k=2).count == 2 and of_samples(a, b, k=3) is None
    assert paired([0], [1]).interval() == (-math.inf, math.inf)


def test_equal_scores_are_sure_only_if_the_responses_are_the_same():
    scores = [[0, 1], [0, 0], [1, 1]]
    assert of_samples(scores, scores, alike=True).interval() == (0, 0)
    assert of_samples(scores, scores).interval()[1] > 0


def test_best_of_k_is_the_mean_over_all_choices():
    scores = [0.3, -1, 2, 0.3, 0.9]
    for k in range(1, 6):
        assert best_of(scores, k) == pytest.approx(np.mean([max(chosen) for chosen in combinations(scores, k)]))
    assert [best_of([0, 1, 0, 0], k) for k in (1, 2, 4)] == [0.25, 0.5, 1]


def test_perplexity_weighs_texts_by_size_and_its_interval_covers():
    found = perplexities([math.log(2), 3 * math.log(2)], [math.log(32), 3 * math.log(2)], [1, 3])
    assert (found.a, found.b) == pytest.approx((2, 4))
    random, covered = np.random.default_rng(0), 0
    for _ in range(COMPARISONS):
        sizes = random.integers(10, 100, 40)
        low, high = perplexities(3.0 * sizes, random.normal(3.2, 0.3, 40) * sizes, sizes).interval()
        covered += low <= math.exp(3.2) - math.exp(3) <= high
    assert 930 <= covered <= 970


if __name__ == "__main__":  # the manual's table
    for kind in [(0, False, 1), (0, True, 1), (-2, True, 1), (-2, True, 4)]:
        print(kind, [f"{coverage(prompts, *kind):.1%}" for prompts in (10, 20, 50, 200)])
