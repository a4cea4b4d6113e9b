"""Which calls go on from sampled ids, and which start another sequence."""

import json

import pytest

from lit_rl.models.splitting import one_sequence_per_row
from lit_rl.terminal import response_of
from tests.rollouts.agents.scripted import ADD, CALL, TOKENIZER, chat, play, said, user, whole_text

REPLY = f"<think>hm</think> Let me  see. {CALL}"


def rewritten(message, content="Let me  see.", **arguments):
    text = json.dumps({"a": 1, "b": False} | arguments, indent=2)
    call = {"id": "mine", "type": "function", "function": {"name": "add", "arguments": text}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def after(write_back):
    def agent(endpoint):
        message = chat(endpoint)(messages=[user("hi")], tools=[ADD]).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "2"}
        chat(endpoint)(messages=[user("hi"), write_back(message), result], tools=[ADD])

    return play(agent, REPLY, "two")


@pytest.mark.parametrize(
    "write_back",
    [
        lambda message: message,
        lambda message: message.model_dump(),
        rewritten,
        lambda message: rewritten(message, None),
        lambda message: rewritten(message, [{"type": "text", "text": "<think>hm</think>\nLet me see.\n"}]),
    ],
)
def test_an_agent_that_only_appends_keeps_the_sampled_ids(write_back):
    rollout = after(write_back)
    following = "\n<|im_start|>tool\n2<|im_end|>\n<|im_start|>assistant\n⟦two<|im_end|>⟧"
    assert whole_text(rollout).endswith(f"⟦{REPLY}<|im_end|>⟧{following}") and rollout.samples[0]["sequences"] == 1


@pytest.mark.parametrize("change", [{"content": "Something else."}, {"a": 2}])
def test_a_reply_that_was_changed_starts_a_sequence(change):
    rollout = after(lambda message: rewritten(message, **change))
    second = TOKENIZER.decode(one_sequence_per_row(rollout)[0].prompt_lists()[1])
    assert rollout.samples[0]["sequences"] == 2 and "hm" not in second and str(*change.values()) in second


def test_chats_may_interleave_branch_and_be_tried_again():
    def agent(endpoint):
        create = chat(endpoint)
        main = [user("main"), said(create(messages=[user("main")]))]
        side = [user("side"), said(create(messages=[user("side")]))]
        create(messages=[*main, user("1")])
        create(messages=[*side, user("2")])
        again = said(create(messages=[*main, user("1")]))
        create(messages=[*main, user("1"), again, user("3")])

    rollout = play(agent, *"ABCDEF")
    assert [turn["sequence"] for turn in rollout.samples[0]["turns"]] == [0, 1, 0, 1, 2, 2]
    apart, places = one_sequence_per_row(rollout)
    texts = [whole_text(row) for row in apart.split(1)]
    for word in ("<|im_start|>", "<|im_end|>", "user", "assistant", "\n"):
        texts = [text.replace(word, "") for text in texts]
    assert texts == ["main⟦A⟧1⟦C⟧", "side⟦B⟧2⟦D⟧", "mainA1⟦E⟧3⟦F⟧"]
    assert apart.completion_ids[apart.mask][places].equal(rollout.completion_ids[rollout.mask])
    assert "(call 4, sequence 2)\nuser: 2\n⟦D⟧" in response_of(rollout.samples[0])
