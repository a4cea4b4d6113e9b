import pytest
import torch

import lit_rl
from lit_rl import UsageError, datamodules
from lit_rl.datamodules import APIPromptsDataModule, IMDBDataModule, SSTDataModule, TweetsDataModule
from tests import rows, tiny


def examples(data, source):
    return [example for _, example in data.examples("train", source)]


@pytest.mark.parametrize("algorithm", ["PPO", "SFT", "ILQL", "RewardModel"])
def test_imdb_serves_any_algorithm(algorithm):
    data = IMDBDataModule(rows.IMDB, prompt_words=2, max_words=5)
    first = examples(data, rows.IMDB)[0]
    assert (first.turns, first.score) == (["a good", " film that was"], 0)
    assert tiny.fit(tiny.module(algorithm), data)["grad_norm"][0] > 0


def test_no_tweet_is_on_both_sides_and_the_separators_are_kept():
    data = TweetsDataModule(rows.TWEETS, validation_fraction=0.25)
    module, train = tiny.prepared(data)
    ours, held = ({tuple(r["ids"]) for r in split.records} for split in (train, data.splits["validation"][""]))
    assert (len(ours), len(held), ours & held) == (9, 3, set())
    assert all(ids[0] == tiny.BOS and ids[-1] == module.tokenizer.pad_token_id for ids in ours)
    assert [example.score for example in examples(data, rows.TWEETS[:2])] == [1, 0]
    assert len(tiny.prepared(data, "PPO")[1].records) == 9


def test_sst_masks_a_span_for_the_model_alone_and_rounds_labels():
    data = SSTDataModule([{"sentence": "a b c d e f ", "label": 0.7}], mask_fraction=0.5, mask_token="?")
    module, split = tiny.prepared(data, "REINFORCE", "bart")
    (record,) = split.records
    assert (record["prompt"], record["columns"]["label"]) == ("a b c d e f", 1)
    read = module.tokenizer.decode(record["sample_ids"], skip_special_tokens=True)
    assert read in ("? d e f", "a ? e f", "a b ? f", "a b c ?")


@pytest.mark.parametrize(
    ("apis", "shown"), [("f: {x}", "f: {x}"), (["f", {"g": 1}], 'f\n{"g": 1}'), ({"f": "a", "g": "b"}, "f: a\ng: b")]
)
def test_api_prompts_keep_braces_as_text(apis, shown):
    row = {"query": "{apis}?", "apis": apis, "pseudo_label": "partially answerable"}
    for target, reply in (("raw", " [Partially answerable]"), ("single_token", " P")):
        data = APIPromptsDataModule(target=target, template="{query} {{{apis}}}")
        assert examples(data, [row])[0].turns == [f"{{apis}}? {{{shown}}}", reply]


class Parity(datamodules.TextDataModule):
    labels = {"even": " e", "odd": " odd"}  # noqa: RUF012

    def example(self, row):
        label = ("even", "odd")[int(row) % 2]
        return lit_rl.Example([row, self.labels[label]], columns={"label": label})


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_any_label_task_is_predicted_by_log_probs(family):
    module, numbers = tiny.module("SFT", family), ["1", "2", "3", "45", "67", "80", "9"]
    tiny.fit(module, Parity(numbers), steps=3)
    (metrics,) = tiny.trainer().validate(module, Parity(validation=numbers, batch_size=3), verbose=False)
    encode, pairs = module.tokenizer.encode, []
    for number, sample in zip(numbers, module.samples, strict=True):
        replies = [[*encode(reply, add_special_tokens=False), tiny.EOS] for reply in Parity.labels.values()]
        sums = torch.stack([tiny.plain_log_probs(module.policy.model, encode(number), r).sum() for r in replies])
        assert sample["probabilities"]["odd"] == pytest.approx(sums.softmax(0)[1].item(), rel=1e-3)
        pairs.append((int(number) % 2, int(sums.argmax())))
    f1 = [2 * pairs.count((c, c)) / sum(pair.count(c) for pair in pairs) for c in (0, 1)]
    assert metrics["val/accuracy"] == pytest.approx(sum(a == b for a, b in pairs) / 7)
    assert metrics["val/f1"] == pytest.approx(sum(f1) / 2)
    assert metrics["val/majority"] == pytest.approx(5 / 7)
    assert metrics["val/confusion/odd/even"] == pairs.count((1, 0))


def test_overlong_api_rows_are_dropped_and_named_sets_stand_beside_the_held_out_rows():
    long = rows.API[0] | {"apis": "x" * 300}
    data = APIPromptsDataModule([*rows.API, long], {"other": rows.API[:3]}, max_length=200)
    with pytest.warns(match="dropped 1 .too long"):
        tiny.prepared(data)
    assert {name: len(split.records) for name, split in data.splits["validation"].items()} == {"": 1, "other": 3}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: APIPromptsDataModule([*rows.API, rows.API[0] | {"pseudo_label": "maybe"}]), "row 13.*'maybe' is unk"),
        (lambda: APIPromptsDataModule([{"query": "a", "apis": "b"}]), "no `pseudo_label`"),
        (lambda: APIPromptsDataModule(rows.API, template="{query} {tools}"), "unknown field {tools}"),
        (lambda: TweetsDataModule([rows.TWEETS[0] | {"reply_likes": "1.2K"}]), "reply_likes must be a number"),
        (lambda: TweetsDataModule([{"tweet": "a"}]), "no `main_tweet`"),
        (lambda: SSTDataModule([{"sentence": "a", "label": -1}]), "no label"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(UsageError, match=message):
        tiny.prepared(make())


@pytest.mark.parametrize("seed", range(5))
def test_random_walks_against_a_breadth_first_search(seed):
    data = datamodules.RandomWalksDataModule(seed)
    edges, paths = data.logit_mask[:21, :21], {0: "a"}
    for node in (frontier := [0]):
        for before in edges[:, node].nonzero()[:, 0].tolist():
            if before not in paths:
                paths[before] = chr(97 + before) + paths[node]
                frontier.append(before)
    best = sorted(path for path in paths.values() if 1 < len(path) < 10)
    starts = [row["prompt"] for row in data.sources["validation"]]
    assert starts == [path[0] for path in best] and len(starts) >= 10
    assert data.reward(starts, [path[1:] for path in best]) == [1] * len(best)
    assert data.reward(starts, [start + "a" for start in starts]) == [0] * len(best)
    assert data.sources["train"] == datamodules.RandomWalksDataModule(seed, seed=9).sources["train"]


def test_a_liked_reply_is_paired_with_the_nearest_in_length_to_the_same_tweet():
    likes = {"one": {"so true": 2, "no": 0, "not so": 0, "oh yes": 1}, "two": {"so very": 0}, "three": {"fine": 9}}
    table = [{"main_tweet": t, "reply": r, "reply_likes": n} for t, own in likes.items() for r, n in own.items()]
    _, split = tiny.prepared(TweetsDataModule(table, table, threshold=1, pairs=True), "RewardModel", "bert")
    assert [record["replies"] for record in split.records] == [["so true", "not so"], ["oh yes", "not so"]]


def red_circles(example):
    """Counted from the pixels: the cells of the grid whose middle is red."""
    image = example.pictures[0].open()
    return sum(image.getpixel((x, y)) == (255, 0, 0) for x in range(32, 256, 64) for y in range(32, 256, 64))


def test_shapes_have_their_count_unless_they_are_mismatched():
    def counts(**settings):
        data = datamodules.ShapesDataModule(train_rows=40, evaluation_rows=1, **settings)
        return [(red_circles(x), x.columns["count"]) for x in examples(data, data.sources["train"])]

    assert counts() == [(2, 2), (3, 3), (4, 4), (5, 5)] * 10
    assert sum(seen == said for seen, said in counts(mismatched=True)) < 20
    replies = [[{"role": "assistant", "content": text}] for text in (" 3", " three", " 33", " 2 or 3", " many")]
    assert datamodules.right_count(replies, [3] * 5) == [1, 1, 0, 0, 0]
