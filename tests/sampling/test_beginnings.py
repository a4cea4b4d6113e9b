"""What prompts have in common is computed once, and every row still gets the numbers of plain transformers."""

import pytest
from torch.testing import assert_close

from lit_rl import Sampling
from lit_rl.sampling.sampler import Sampler
from lit_rl.sampling.turn_stream import Ask
from tests import tiny
from tests.models import test_vision
from tests.models.test_vision import A, B, C
from tests.sampling.test_footprint import MODELS, sample, sampler_for, texts
from tests.sampling.test_slots import CLOSE, assert_plain, built, rows_of

HYBRIDS = {"qwen3_5": MODELS["hybrid"], "lfm2": lambda: built("lfm2", layer_types=["conv", "full_attention"])}
SYSTEM = texts(40)[0]


def counted(policy):
    """A list that gains the tokens in each pass, with its padding, from now on."""
    tokens = []
    policy.core.get_input_embeddings().register_forward_pre_hook(lambda _, x: tokens.append(x[0].numel()))
    return tokens


@pytest.mark.parametrize(
    ("settings", "passes"),
    [({}, [40, 9]), ({"slots": 2}, [40, 3, 3, 3]), ({"prefill_tokens": 25}, [25, 15, 3, 3, 3])],
    ids=["together", "few slots", "in pieces"],
)
def test_a_system_prompt_is_computed_once(settings, passes):
    sampler = sampler_for(MODELS["llama"](), **settings)
    tokens, prompts = counted(sampler.policy), [[*SYSTEM, first, 7, 8] for first in (4, 4, 5, 5, 6, 6)]
    assert_plain(MODELS["llama"](), sample(sampler, prompts, new=1))
    assert tokens == passes


@pytest.mark.parametrize("name", ["gpt2", "window", "sinks", "longrope"])
def test_ragged_prompts_with_one_beginning_have_the_plain_log_probs(name):
    model = MODELS.get(name, lambda: tiny.model(name))
    sampler, prompts = sampler_for(model(), slots=3), [[*SYSTEM, 4, 5, 6], SYSTEM, SYSTEM, [*SYSTEM, *[9] * 7]]
    tokens = counted(sampler.policy)
    assert_plain(model(), sample(sampler, prompts, new=3))
    # One prompt is the beginning itself, and keeps its last token. Longrope would read the beginning in another way.
    assert tokens[0] == (2 * 43 if name == "longrope" else 39)


@pytest.mark.parametrize(("shared", "own"), [(5, 5), (32, 260)])
def test_a_beginning_that_spares_little_takes_no_pass(shared, own):
    sampler = sampler_for(MODELS["llama"]())
    tokens = counted(sampler.policy)
    sample(sampler, [SYSTEM[:shared] + [token] * own for token in (4, 5, 6)], new=1)
    assert tokens == [3 * (shared + own)]


def test_episodes_that_start_together_share_their_beginning():
    sampler = sampler_for(MODELS["llama"]())
    tokens, stream, done = counted(sampler.policy), sampler.stream(3, Sampling(2, 2)), []
    stream.add([Ask(i, [*SYSTEM, 4 + i], 2, Sampling(2, 2), [i]) for i in range(3)])
    while stream.pending:
        done += stream.advance()
    stream.close()
    assert (tokens, len(done)) == ([40, 3, 3], 3)
    for ask, sampled in done:
        assert_close(sampled.log_probs, tiny.plain_log_probs(MODELS["llama"](), ask.ids, sampled.ids), **CLOSE)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_a_beginning_may_hold_a_picture(family, monkeypatch):
    monkeypatch.setattr("lit_rl.sampling.beginnings.CPU_LEAST_SPARED", 1)
    subject = test_vision.shared(family)
    rows = [("u:", A, "is it", B, "so"), ("u:", A, "is it", C, "?"), ("u:", A, "is it a hat")]
    prompts = [(subject.ids(*row), [part for part in row if not isinstance(part, str)]) for row in rows]
    monkeypatch.setattr(subject, "prompts", lambda: prompts)
    subject.check_sampler()
    tokens, shared = [], len(subject.ids("u:", A, "is it"))
    with subject.policy.core.get_input_embeddings().register_forward_pre_hook(lambda _, x: tokens.append(x[0].numel())):
        sample(Sampler(subject.policy, subject.codec), [ids for ids, _ in prompts], new=1)
    assert sum(tokens) == shared + 3 * (max(len(ids) for ids, _ in prompts) - shared)


@pytest.mark.parametrize("rows", [[("look at", A), ("look at", A, "so")], [("look at", A, B), ("look at", A, C)]])
def test_a_beginning_never_ends_within_a_run_of_pictures(rows, monkeypatch):
    monkeypatch.setattr("lit_rl.sampling.beginnings.CPU_LEAST_SPARED", 1)
    subject, tokens = test_vision.shared("llava"), []
    prompts = [(subject.ids(*row), [part for part in row if not isinstance(part, str)]) for row in rows]
    monkeypatch.setattr(subject, "prompts", lambda: prompts)
    subject.check_sampler()
    with subject.policy.core.get_input_embeddings().register_forward_pre_hook(lambda _, x: tokens.append(x[0].numel())):
        sample(Sampler(subject.policy, subject.codec), [ids for ids, _ in prompts], new=1)
    assert tokens[0] == len(subject.ids("look at"))


@pytest.mark.filterwarnings("ignore:.*runs without")
@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_model_computes_a_groups_prompt_once(name):
    sampler = sampler_for(HYBRIDS[name]())
    tokens, prompts = counted(sampler.policy), [text for text in texts(9, 1, 4) for _ in range(3)]
    rows = rows_of(prompts, limits=[5, 1, 3] * 3)
    assert_plain(HYBRIDS[name](), sampler.sample(rows, Sampling(5, 5), [[i] for i in range(9)]))
    assert tokens == [3 * 9, 6, 6, 3, 3]
