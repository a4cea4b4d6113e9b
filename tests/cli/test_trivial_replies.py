"""What `preview` says that replies without content earn."""

import json
import re

import pytest

from lit_rl import Observation
from tests.rewards.judges.server import replies_in, serving, verdict


@pytest.fixture
def preview(cli, saved):
    def run(*rewards, flags=(), prompt="so"):
        model = "--model=GRPO", f"--model.policy={saved('gpt2')}", f"--model.reward={json.dumps(rewards)}"
        sizes = "--model.group_size=2", "--model.sampling={max_new_tokens: 3, min_new_tokens: 3}"
        output = cli("preview", *model, *sizes, f"--data.train={json.dumps([prompt, prompt + ' it'])}", *flags)
        shown = output.partition("What trivial replies earn")[2]
        table = [[cell.strip() for cell in line.split("│")[1:-1]] for line in re.findall("│.*", shown)]
        return {label: cells for label, *cells in table}, shown

    return run


def judge(server, **settings):
    return {"class_path": "Judge", "init_args": {"model": "m", "rubric": "Good?", "url": server.url} | settings}


def fussy(completions):
    return [1 / len(text) for text in completions]


def test_a_judge_that_likes_a_colon_is_found_out_and_a_failure_is_shown(preview):
    with serving() as server:
        server.answer = lambda question: verdict({":": 5, "": 1}.get(replies_in(question)[0], 2))
        table, shown = preview(judge(server, weight=2), f"{__name__}.fussy")
    assert list(table.values()) == [["0.000", "0.000"], ["2.000", "1.000"], ["0.500", "0.250"], ["0.500", "0.250"]]
    assert "the policy may learn them: ':'\n" in shown
    assert "fussy failed on a trivial reply" in shown and "ZeroDivisionError" in shown


class Again:
    def step(self, reply):
        return Observation("again")


def looks(environments):
    return [1] * len(environments)


@pytest.mark.parametrize("episodes", [False, True])
def test_a_judge_that_ranks_sees_them_among_the_samples(preview, episodes):
    def empty_first(question):
        sections = question.split("# Reply ")[1:]
        return verdict({f"reply_{n}": 1 + any(replies_in(own)) for n, own in enumerate(sections, 1)})

    flags = [f"--model.environment={__name__}.Again", "--model.max_turns=2"] * episodes
    with serving() as server:
        server.answer = empty_first
        table, shown = preview(judge(server, per_group=True), *[f"{__name__}.looks"] * episodes, flags=flags)
    assert list(table.values()) == [["1.000"] * 2, *[["0.375"] * 2] * 3] and "failed" not in shown
    assert server.questions[-1].count("\nagain\n") == 2 * episodes


def says(parsed_replies):
    return [len(replies[-1].text) for replies in parsed_replies]


def test_they_come_after_a_thought_that_the_prompt_opened(preview):
    assert preview(f"{__name__}.says", prompt="<think>")[0][":"] == ["1.000"] * 2
