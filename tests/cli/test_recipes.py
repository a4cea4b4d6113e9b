"""Every recipe for two steps, with tiny models in place of the ones that it names."""

import re
from pathlib import Path

import pytest
import yaml

import lit_rl
from lit_rl.recipes import recipes
from lit_rl.runs.folder import read_metrics
from tests import rows

CARDS = ("gsm8k_24gb", "gsm8k_80gb", "gsm8k_8x80gb")
DATA = {
    "api_qlora": rows.API,
    "calculator": None,
    "calculator_sft": None,
    "chat_sft": rows.CHATS,
    **dict.fromkeys(("gsm8k_grpo", "dapo", "dr_grpo", "gspo", *CARDS), rows.MATHS),
    "count_shapes": None,
    "guess_number": None,
    "guess_number_ppo": None,
    "imdb_ilql": rows.IMDB,
    "imdb_ppo": rows.IMDB,
    "preferences_dpo": rows.PAIRS,
    "preferences_reward": rows.PAIRS,
    "quickstart": None,
    "randomwalks_ilql": None,
    "sentiment_dpo": rows.PAIRS,
    "sentiment_online_dpo": rows.IMDB,
    "sentiment_reward": rows.PAIRS,
    "sentiment_sft": rows.CHATS,
    "sst_paraphrase": rows.SST,
    "tweets_sft": rows.TWEETS,
    "tweets_scorer": rows.TWEETS,
    "tweets_ppo": rows.TWEETS,
    "tweets_judge": rows.TWEETS,
}


def test_every_recipe_is_listed_here_and_by_the_command(cli):
    assert sorted(DATA) == list(recipes()) == [line.split()[0] for line in cli("recipes").splitlines()]
    assert yaml.safe_load(cli("recipes", "quickstart"))["model"]["class_path"] == "RLOO"


CHAINS = [["tweets_sft", "tweets_scorer", "tweets_judge", "tweets_ppo"], ["calculator_sft", "calculator"]]
CHAINS += [[name] for name in DATA if not name.startswith(("tweets", "calculator"))]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("chain", CHAINS, ids=lambda chain: chain[-1])
def test_two_steps(cli, tiny_hub, chain, precision):
    for name in chain:
        flags = ["--trainer.max_steps=2", "--data.batch_size=2", "--trainer.limit_val_batches=1"]
        if DATA[name]:
            flags += [f"--data.{split}={rows.save('rows.json', DATA[name])}" for split in ("train", "validation")]
        if DATA[name] is rows.MATHS:
            flags += [f"--model.{kind}.max_new_tokens=8" for kind in ("sampling", "eval_sampling")]
        if name in CARDS:  # Sharding has tests of its own, in other processes.
            flags += ["--model.policy=HuggingFaceTB/SmolLM2-135M-Instruct", "--trainer.strategy=auto"]
            flags += ["--data.max_prompt_length=64"]
        if name == "count_shapes":
            flags += ["--data.train_rows=4", "--data.evaluation_rows=2"]
            flags += ["--model.processor_kwargs=null"]  # The tiny model has tiles of another size.
        if name == "calculator":
            flags += ["--model.sampling.max_new_tokens=8", "--data.problems=4", "--data.validation_problems=2"]
        if name == "sst_paraphrase":  # The tiny tokenizer spends a token on each letter.
            flags += ["--data.max_prompt_length=96"]
        cli("fit", "--config", name, f"--trainer.precision={precision}", *flags)
        *_, step, validation = read_metrics(Path("runs", name, "metrics.csv"))
        assert step["step"] == validation["step"] == 2
        assert step["train/updates"] >= 1 and any(key.startswith("val/") for key in validation)
        assert re.search(f"class_path: {type(lit_rl.load(f'runs/{name}/export')).__name__}", cli("recipes", name))


def test_a_flag_still_chooses_the_scorer_of_the_tweets(cli):
    config = yaml.safe_load(cli("fit", "--config=tweets_ppo", "--model.reward.model=other", "--print_config"))
    assert [part["init_args"].get("model") for part in config["model"]["init_args"]["reward"]] == [None, "other"]
