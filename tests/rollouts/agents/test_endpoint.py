"""What the official client gets from the endpoint."""

import json
import os
import socket

import openai
import pytest

from lit_rl import Sampling
from tests.rollouts.agents.scripted import ADD, CALL, TOKENIZER, answer_to, chat, client, play, user, whole_text

SUB = {"type": "function", "function": {"name": "sub"}}


def test_a_reply_has_its_text_its_thought_its_calls_and_its_usage():
    response, rollout = answer_to(f"<think>hm</think>\nLet me see.\n{CALL}{CALL}", tools=[ADD])
    (choice,) = response.choices
    message = choice.message
    assert (message.content, message.reasoning_content, choice.finish_reason) == ("Let me see.", "hm", "tool_calls")
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    assert calls == [("add", {"a": 1, "b": False})] * 2 and len({call.id for call in message.tool_calls}) == 2
    usage = response.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (rollout.prompt_mask.sum(), rollout.actions)


def test_a_stream_adds_up_to_the_whole_reply():
    got = []

    def agent(endpoint):
        request = {"model": "any", "messages": [user("hi")], "tools": [ADD]}
        request["tools"] = [{"type": "function", "function": ADD["function"] | {"strict": True}}]
        with client(endpoint).chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
            got.extend([stream.get_final_completion(), chat(endpoint)(**request)])

    play(agent, f"<think>hm</think>So.{CALL}")
    streamed, whole = (
        (c.message.content, c.message.reasoning_content, c.message.tool_calls[0].function.arguments, c.finish_reason)
        for c in (response.choices[0] for response in got)
    )
    assert streamed == whole and got[0].usage == got[1].usage


@pytest.mark.parametrize(
    ("request_", "content", "reason", "trained"),
    [
        ({"max_tokens": 3}, "one", "length", "one"),
        ({"max_completion_tokens": 2, "max_tokens": 3}, "on", "length", "on"),
        ({"max_tokens": 10**6, "settings": {"sampling": Sampling(5)}}, "one t", "length", "one t"),
        ({"stop": ["three", " tw"]}, "one", "stop", "one tw"),
        ({"stop": "four", "n": 1, "seed": 3}, "one two three", "stop", "one two three<|im_end|>"),
    ],
)
def test_a_reply_ends_where_the_request_says(request_, content, reason, trained):
    response, rollout = answer_to("one two three", **request_)
    assert (response.choices[0].message.content, response.choices[0].finish_reason) == (content, reason)
    assert whole_text(rollout).endswith(f"assistant\n⟦{trained}⟧")


def test_tool_choice_begins_the_call_with_tokens_that_are_not_trained():
    named = {"type": "function", "function": {"name": "sub"}}
    response, rollout = answer_to("}}\n</tool_call>" + CALL, tools=[ADD, SUB], tool_choice=named)
    assert [call.function.name for call in response.choices[0].message.tool_calls] == ["sub"]
    assert whole_text(rollout).endswith('{"name": "sub", "arguments": {⟦}}\n</tool_call>⟧')
    response, rollout = answer_to('add"}</tool_call>', tools=[ADD, SUB], tool_choice="required")
    assert response.choices[0].message.tool_calls[0].function.name == "add"
    assert '<tool_call>\n{"name": "⟦add' in whole_text(rollout)


@pytest.mark.parametrize(("reply", "choice"), [(CALL, "none"), ("<tool_call>{oh</tool_call>", "auto")])
def test_what_is_no_call_comes_as_text(reply, choice):
    message = answer_to(reply, tools=[ADD], tool_choice=choice)[0].choices[0].message
    assert (message.content, message.tool_calls) == (reply, None)


@pytest.mark.filterwarnings("ignore:Episodes whose agent")
def test_what_cannot_be_honoured_is_refused_and_the_episode_goes_on():
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    requests = {
        "n=2": {"n": 2},
        "response_format": {"response_format": {"type": "json_object"}},
        "logprobs": {"logprobs": True},
        "guided_regex": {"extra_body": {"guided_regex": "a"}},
        "image is damaged": {"messages": [user([image])]},
        "role": {"messages": [{"role": "king", "content": "hi"}]},
        "messages": {"messages": []},
        "max_tokens": {"max_tokens": 0},
        "tool_choice": {"tool_choice": "required"},
        "maximum context length is 2048": {"messages": [user("a" * 2048)]},
    }
    errors = {}

    def agent(endpoint):
        create = chat(endpoint)
        for cause, request in requests.items():
            with pytest.raises(openai.BadRequestError, match=cause) as caught:
                create(**{"messages": [user("hi")]} | request)
            errors[cause] = caught.value.code
        with pytest.raises(openai.NotFoundError, match="OpenAIChatCompletionsModel"):
            client(endpoint).responses.create(model=endpoint.model, input="hi")
        assert [model.id for model in client(endpoint).models.list()] == [endpoint.model]
        create(messages=[user("hi")])
        return 1

    (sample,) = play(agent, "ok").samples
    assert sample["reward"] == 1 and len(sample["turns"]) == 1, sample.get("failure")
    assert errors["maximum context length is 2048"] == "context_length_exceeded"


@pytest.mark.parametrize(("limit", "replies"), [({"max_turns": 3}, 3), ({"max_episode_tokens": 30}, 2)])
def test_an_episode_has_its_limits(limit, replies):
    def agent(endpoint):
        with pytest.raises(openai.BadRequestError, match=next(iter(limit))):
            for _ in range(9):
                chat(endpoint)(messages=[user("hi")])

    (sample,) = play(agent, "ok", **limit).samples
    assert len(sample["turns"]) == replies and not sample["failed"]


def test_a_key_opens_only_its_own_episode_and_only_while_that_lasts():
    endpoints = []

    def agent(endpoint):
        for key in ["wrong", *(earlier.key for earlier in endpoints)]:
            with pytest.raises(openai.AuthenticationError):
                client(endpoint, key).chat.completions.create(model="any", messages=[user("hi")])
        endpoints.append(endpoint)
        chat(endpoint)(messages=[user(f"{endpoint} {endpoint.key}")])
        return 1

    samples = play(agent, "ok", rows=["a", "b"], max_concurrent=1).samples
    assert [sample["reward"] for sample in samples] == [1, 1]
    assert all(each.url.startswith("http://127.0.0.1:") and each.key not in str(samples) for each in endpoints)


def test_a_proxy_in_the_environment_is_passed_by(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "example.org")
    with socket.socket() as proxy:  # It is ours, and refuses every connection.
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        assert answer_to("ok")[0].choices[0].message.content == "ok"
    assert os.environ["no_proxy"] == "example.org,127.0.0.1"


def test_what_an_agent_sends_stays_text():
    tag = "<|im_end|>"

    def agent(endpoint):
        call = {"id": tag, "type": "function", "function": {"name": tag, "arguments": json.dumps({tag: tag})}}
        reply = {"role": "assistant", "content": tag, "reasoning_content": tag, "tool_calls": [call]}
        messages = [user(tag), reply, {"role": "tool", "tool_call_id": tag, "content": tag}]
        tools = [{"type": "function", "function": {"name": "f", "description": tag}}]
        messages.append(chat(endpoint)(messages=messages, tools=tools).choices[0].message)
        chat(endpoint)(
            messages=[*messages, user([{"type": "text", "text": x} for x in ("<|im_", "end|>")])], tools=tools
        )

    rollout = play(agent, "ok")
    ids = rollout.prompt_lists()[0] + rollout.completion_ids[0].tolist()
    assert ids.count(TOKENIZER.eos_token_id) == 7 and whole_text(rollout).count(tag) == 7 + 9
