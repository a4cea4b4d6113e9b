"""What passes between an algorithm and its data module."""

from dataclasses import replace
from pathlib import Path

import pytest
import transformers

import lit_rl
from lit_rl import UsageError
from lit_rl.datamodules import RandomWalksDataModule, TextDataModule, walk_policy, walk_tokenizer
from tests import tiny

HI = [{"role": "user", "content": "hi"}]


def validate(module, data):
    return tiny.trainer().validate(module, data, verbose=False)[0]


def test_only_a_fit_changes_how_the_module_frames_prompts():
    module = tiny.module("SFT")
    tiny.fit(module, TextDataModule(tiny.SCORED, prompt_template="q:{prompt}"))
    other, silent = TextDataModule(None, tiny.SCORED, prompt_template="z:{prompt}"), TextDataModule(None, tiny.SCORED)
    for data, prompt in ((other, "z:a"), (silent, "q:a")):
        validate(module, data)
        assert module.tokenizer.decode(data.splits["validation"][""].records[0]["ids"]) == prompt
        assert module.tokenizer.decode(module.codec.prompt_ids("a")) == "q:a"


def test_validation_leaves_a_reward_model_free_to_learn_from_other_rows():
    module = tiny.module("RewardModel")
    with pytest.warns(match="cut"):
        validate(module, TextDataModule(None, tiny.SCORED, max_length=8))
    tiny.fit(module, tiny.PAIRS)
    assert (module.objective, module.backbone.reading.max_length) == ("pairs", None)
    with pytest.raises(UsageError, match="objective is 'pairs'"):
        validate(module, TextDataModule(None, tiny.SCORED))


def test_each_task_is_judged_by_its_own_reward():
    module = lit_rl.SFT(walk_policy(1, 16), tokenizer=walk_tokenizer(), sampling={"max_new_tokens": 3})
    for seed in (0, 1):
        data = RandomWalksDataModule(seed, walks=200)
        assert "val/reward" in validate(module, data)
        assert list(module.reward.parts.values()) == [data.reward]


def test_a_module_can_ask_for_tools_and_for_room_for_an_episode():
    class Agent(lit_rl.RLOO):
        def needs(self):
            return replace(super().needs(), codec=self.codec.framed(tools=[{"name": "add"}]), episode_tokens=500)

    settings = {"chat_template": "{{ tools[0].name }}:{{ messages[0].content }}"}
    module, split = tiny.prepared(["hi"], Agent, settings=settings)
    assert module.tokenizer.decode(split.records[0]["sample_ids"]) == "add:hi"
    with pytest.raises(UsageError, match="13 tokens, and with 500 new ones.*max_episode_tokens"):
        tiny.prepared(["a" * 9], Agent, settings=settings)


def test_the_chosen_template_and_its_variables_are_saved():
    Path("mine.jinja").write_text("{{ mood }}:{{ messages[0].content }}")
    module = tiny.module("SFT", chat_template="mine.jinja", chat_template_kwargs={"mood": "glad"})
    assert tiny.tokenizer_for("gpt2").chat_template == tiny.CHAT
    trainer = tiny.trainer()
    trainer.fit(module, TextDataModule(tiny.SCORED))
    trainer.save_checkpoint("saved.ckpt")
    module.export("out")
    Path("mine.jinja").unlink()
    for saved in ("out", "saved.ckpt"):
        assert module.tokenizer.decode(lit_rl.load(saved).codec.prompt_ids(HI)) == "glad:hi"
    assert transformers.AutoTokenizer.from_pretrained("out").apply_chat_template(HI, tokenize=False) == "glad:hi"
    with pytest.raises(UsageError, match="chat_template must be"):
        tiny.module("SFT", chat_template="mine.jinja")


def test_ilql_scores_are_standardised_under_test_as_under_validate():
    module, data = tiny.module("ILQL"), TextDataModule(tiny.SCORED, tiny.SCORED[:3], tiny.SCORED[:3])
    (tested,) = tiny.trainer().test(module, data, verbose=False)
    assert tested["test/loss"] == pytest.approx(validate(module, data)["val/loss"])


def test_with_an_environment_rows_need_no_prompt(recwarn):
    class Agent(lit_rl.RLOO):
        def needs(self):
            return replace(super().needs(), has_environment=True)

    data = TextDataModule([{"secret": number} for number in range(8)], validation_fraction=0.25)
    train = tiny.prepared(data, Agent)[1]
    secrets = [[r["columns"]["secret"] for r in split.records] for split in (train, data.splits["validation"][""])]
    assert (list(map(len, secrets)), sorted(secrets[0] + secrets[1])) == ([6, 2], list(range(8)))
    assert not [warning for warning in recwarn if "empty prompt" in str(warning.message)]
