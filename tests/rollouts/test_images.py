"""Images that come up in an episode: from tools, environments and agents."""

import numpy as np
import openai
import pytest
from torch.testing import assert_close

from lit_rl import Observation, RewardError, Sampling, Tool, UsageError
from lit_rl.cli.drawing import decoded
from lit_rl.rollouts.teacher_prompt import TeacherPrompt
from lit_rl.text import pictures
from tests import tiny
from tests.rollouts import games, seeing
from tests.rollouts.agents.scripted import chat, said, user
from tests.rollouts.seeing import png, text_of, uri
from tests.tiny_vision import picture

IMAGE, ONE, TWO = "⟨image × 4⟩", picture(1), picture(2)
CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
CLOSE = {"atol": 1e-4, "rtol": 1e-3}
NAMED = [
    {"type": "image", "path": "secret.png"},
    {"type": "image", "image": "secret.png"},
    {"type": "image_url", "image_url": {"url": "file://secret.png"}},
    {"type": "image_url", "image_url": {"url": "http://127.0.0.1/secret.png"}},
    {"type": "image_url", "image_url": {"url": {"type": "image", "path": "secret.png"}}},
]


def played(replies=(CALL, "done"), rows=("hi",), **rules):
    """The rollout, and the pixels of the images that a reward gets."""
    seen = []
    rollout = games.play(replies, rows, lambda images: seen.extend(images[0]) or [0], codec=seeing.codec(), **rules)
    return rollout, [image.tobytes() for image in seen]


def returning(result):
    return [Tool(lambda: result, {"name": "look", "parameters": {"type": "object"}})]


@pytest.fixture
def unread(monkeypatch):
    """There is a file `secret.png`, and nothing may try to read an image."""
    ONE.save("secret.png")
    asked = []
    monkeypatch.setattr(pictures, "_stored", lambda *given: asked.append(given))
    yield
    assert not asked


@pytest.mark.parametrize(
    ("result", "read"),
    [
        (ONE, IMAGE),
        (png(ONE), IMAGE),
        (np.asarray(ONE), IMAGE),
        (["a", ONE, "<image>"], f"a{IMAGE}<image>"),
        ([{"type": "image", "image": ONE}, {"type": "text", "text": "b"}], f"{IMAGE}b"),
        ({"type": "image_url", "image_url": {"url": uri(ONE)}}, IMAGE),
        ({"page": 1, "shot": ONE}, f"{{'page': 1, 'shot': {IMAGE}}}"),
    ],
)
def test_what_a_tool_may_return(result, read):
    rollout, images = played(tools=returning(result))
    assert f"tool\n{read}<|im_end|>" in text_of(rollout) and images == [ONE.tobytes()]
    assert seeing.codec().processing.image_token_id not in seeing.ids_of(rollout)
    assert "[image]" in rollout.samples[0]["response"] and rollout.completion_ids[rollout.mask].max() < 2**32


@pytest.mark.parametrize("result", NAMED)
def test_a_result_that_names_a_file_or_an_address_fails_its_episode(result, unread):
    with pytest.warns(match="no file is read and no address is fetched"):
        rollout, _ = played(tools=returning(result))
    assert rollout.samples[0]["failed"] and not rollout.scored.any() and rollout.pictures is None


@pytest.mark.parametrize("result", ["secret.png", {"type": "image", "url": "secret.png", "title": "A hit"}])
def test_text_and_data_stay_text(result, unread):
    assert f"tool\n{result}<|im_end|>" in text_of(played(tools=returning(result))[0])


def test_a_damaged_image_fails_its_episode_and_a_blind_model_is_refused():
    with pytest.warns(match="bad image for prompt 1.*cannot be read"):
        assert played(tools=returning(png(ONE)[:100]))[0].samples[0]["failed"]
    with pytest.raises(UsageError, match="prompt 1: .*cannot see"):
        games.play([CALL, "done"], tools=returning(ONE))


def test_an_image_stays_whole_or_is_left_out():
    rollout, images = played(tools=returning(["x" * 20, ONE]), max_observation_tokens=10)
    assert f"tool\nxxxxxx\n[Cut: these are the first 6 of 20 characters.]{IMAGE}" in text_of(rollout) and images
    with pytest.warns(match="no room for an image of 4 tokens"):
        rollout, images = played(tools=returning(ONE), max_observation_tokens=3)
    assert "[Left out: an image of 16 by 16" in text_of(rollout) and not images


class Canvas:
    """Draws on one image, which starts as the row's."""

    def reset(self, image, prompt):
        assert prompt == [user("hi")]
        self.canvas = image.rotate(90)
        return ["then", self.canvas], {}

    def step(self, reply):
        self.canvas.paste(picture(len(reply)))
        return self.canvas, len(reply) / 10, False, False, {}


@pytest.mark.parametrize("plain_calls", ["serial", "processes"])
def test_each_observation_is_the_image_as_it_was_then(plain_calls):
    rows = [{"prompt": "hi", "image": ONE}]
    rollout, images = played(["ab", "abc", "unread"], rows, environment=Canvas, plain_calls=plain_calls)
    assert images == [image.tobytes() for image in (ONE, ONE.rotate(90), TWO, picture(3))]
    assert text_of(rollout).startswith(f"<|im_start|>user\n{IMAGE}hithen{IMAGE}<|im_end|>")


def test_an_environments_image_needs_a_chat_and_its_pixels():
    def giving(observation):
        return type("Game", (), {"step": lambda self, reply: Observation(observation)})

    with pytest.raises(UsageError, match="prompt is plain text.*as_chat=True"):
        played(["a", "b"], environment=giving(ONE))
    with pytest.raises(RewardError, match="no file is read"):
        played(["a", "b"], [[user("hi")]], environment=giving([user(NAMED[:1])]))


def test_episodes_are_sampled_and_trained_with_their_images():
    seen = []

    def reward(images):
        seen.extend(images)
        return [float(np.mean(own[-1])) / 100 for own in images]

    module = seeing.module(environment=Canvas, max_turns=3, reward=reward, group_size=3, sampling=Sampling(4))
    rows = [{"prompt": "hi", "image": image} for image in (ONE, TWO)]
    rollout = module.rollout(rows)
    for row, images in enumerate(seen):
        expected = seeing.plain_log_probs(rollout, images, row)
        assert_close(rollout.old_log_probs[row][rollout.mask[row]], expected, **CLOSE)
    history = tiny.fit(module, rows, batch_size=2)
    assert len(seen[0]) == 4 and history["sampler_gap"][0] < 1e-5 < history["grad_norm"][0]


def test_a_reward_may_ask_for_images_that_only_the_environment_has():
    class Game:
        def reset(self):
            return ONE

        def step(self, reply):
            return Observation(TWO, done=True)

    module = seeing.module(environment=Game, reward=lambda images: list(map(len, images)), group_size=2)
    assert tiny.fit(module, ["a"], batch_size=1)["reward"] == [1]


def test_an_agent_sends_the_rows_image_and_its_own():
    def agent(endpoint, prompt, images):
        first = said(chat(endpoint)(messages=prompt))
        turned = {"type": "image_url", "image_url": {"url": uri(images[0].rotate(90))}}
        chat(endpoint)(messages=[*prompt, first, user([turned, {"type": "text", "text": "and?"}])])

    seen = []
    module = seeing.module(agent=agent, reward=lambda images: seen.extend(images) or [0, 1], group_size=2)
    module.sampling = Sampling(3)
    rollout = module.rollout([{"prompt": "hi", "image": ONE}])
    assert [image.tobytes() for image in seen[0]] == [ONE.tobytes(), ONE.rotate(90).tobytes()]
    assert rollout.samples[0]["sequences"] == 1 and text_of(rollout).count(IMAGE) == 2
    assert_close(rollout.old_log_probs[0][rollout.mask[0]], seeing.plain_log_probs(rollout, seen[0]), **CLOSE)


def test_an_agent_cannot_have_a_file_or_an_address_opened(unread):
    errors = []

    def agent(endpoint):
        for part in NAMED:
            with pytest.raises(openai.BadRequestError, match="no file is read") as error:
                chat(endpoint)(messages=[user([part])])
            errors.append(error)
        chat(endpoint)(messages=[user("hi")])

    module = seeing.module(agent=agent)
    module.group_size = 1
    assert not module.rollout(["hi"]).samples[0]["failed"] and len(errors) == len(NAMED)


@pytest.mark.parametrize(
    ("template", "read"),
    [
        ("It is {answer}. {prompt}!", f"user\nIt is 7. a{IMAGE}b!<"),
        ("{answer}", f"7<|im_end|>\n<|im_start|>user\na{IMAGE}b<"),
    ],
)
def test_a_teachers_prompt_keeps_the_image_in_its_place(template, read):
    module = seeing.module()
    (prompt,) = module.as_prompts([{"prompt": "a<image>b", "image": ONE}]).prompts
    ids = TeacherPrompt(template).ids(module.policy, module.codec, prompt, {"answer": 7}, 1)
    assert read in decoded(ids, module.tokenizer)
