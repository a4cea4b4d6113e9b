import pytest
import torch
import transformers
from torch.testing import assert_close

from lit_rl import UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.rewards import Classifier, LabelConsistency
from tests import tiny

TOKENIZER = tiny.tokenizer_for("classifier")


def plain(model, ids):
    return model(torch.tensor([ids], device=model.device)).logits[0].detach().cpu()


@pytest.mark.parametrize("names", [("NEGATIVE", "POSITIVE"), ("Positive", "Negative")])
def test_the_named_class_as_transformers_scores_it(names):
    model = tiny.model("classifier", id2label=dict(enumerate(names)))
    scores = Classifier(model, "positive", tokenizer=TOKENIZER, batch_size=3)(tiny.PROMPTS, tiny.REPLIES)
    index = [name.lower() for name in names].index("positive")
    texts = map("".join, zip(tiny.PROMPTS, tiny.REPLIES, strict=True))
    assert_close(
        torch.tensor(scores), torch.stack([plain(model, TOKENIZER.encode(t)).softmax(0)[index] for t in texts])
    )


def test_a_long_prompt_cannot_push_the_response_out_of_the_window():
    model = tiny.model("classifier", max_position_embeddings=12)
    (score,) = Classifier(model, 1, tokenizer=TOKENIZER)(["x" * 50 + "abcdefg"], ["yes"])
    assert score == pytest.approx(plain(model, TOKENIZER.encode("abcdefgyes")).softmax(0)[1].item())


def test_a_decoder_scores_its_last_real_token_despite_an_inner_eos():
    config = tiny.model("gpt2", num_labels=1).config
    model, tokenizer = transformers.GPT2ForSequenceClassification(config).eval(), tiny.tokenizer_for("gpt2")
    scores = Classifier(model, tokenizer=tokenizer)(["a</s>", "a longer one</s>"], ["b", "cd"])
    expected = [plain(model, tokenizer.encode(text))[0].item() for text in ("a</s>b", "a longer one</s>cd")]
    assert scores == pytest.approx(expected, abs=1e-6)


def test_it_reads_text_through_its_own_vocabulary_and_stays_out_of_the_module():
    words = tiny.word_tokenizer(["the", "cat"])
    model = tiny.model("classifier", vocab_size=6)
    module = tiny.module("RLOO", reward=Classifier(model, 1, tokenizer=words))
    for sample in tiny.fit(module, ["the cat "]).samples[0]:
        expected = plain(model, words.encode(sample["prompt"] + sample["response"])).softmax(0)[1]
        assert sample["reward"] == pytest.approx(expected.item(), abs=1e-6)
    assert not any(layer.training for layer in model.modules())
    assert not {*map(id, model.parameters())} & {*map(id, module.parameters())}


@pytest.mark.parametrize(
    ("family", "label", "message"),
    [("bert", 1, "untrained head"), ("gpt2", 1, "untrained head"), ("classifier", "good", "NEGATIVE, POSITIVE")],
)
def test_refusals(saved, family, label, message):
    with pytest.raises(UsageError, match=message):
        Classifier(saved(family), label)


LABELS = [row | {"reward": i % 2} for i, row in enumerate(tiny.SCORED)]


@pytest.mark.parametrize("lora", [None, {"r": 2}])
@pytest.mark.parametrize(("family", "rows"), [("bert", LABELS), ("gpt2", tiny.PAIRS), ("llama", tiny.SCORED)])
def test_an_export_scores_as_it_was_trained(saved, family, rows, lora):
    module = tiny.module("RewardModel", source=saved(family), lora=lora, lr=1e-2)
    data = TextDataModule(rows, rows, max_length=12)
    tiny.fit(module, data, steps=2)
    tiny.trainer().validate(module, data, verbose=False)
    module.export("scorer")
    prompts, responses, rewards = ([s[key] for s in module.samples] for key in ("prompt", "response", "reward"))
    assert Classifier("scorer")(prompts, responses) == pytest.approx(rewards, abs=1e-5)
    module.export("merged", merge=True)
    model = transformers.AutoModelForSequenceClassification.from_pretrained("merged")
    inputs = transformers.AutoTokenizer.from_pretrained("merged")("so", " dog", return_tensors="pt")
    logit = model(**inputs).logits[0].detach()
    assert_close(logit.sigmoid() if rows is LABELS else logit, module.score(["so"], [" dog"]))


def test_label_consistency():
    model = tiny.model("classifier")
    found = int(plain(model, TOKENIZER.encode("a cat .")).argmax())
    reward = LabelConsistency(model, tokenizer=TOKENIZER)
    labels = [found, 1 - found, model.config.id2label[found], None]
    assert reward([""] * 4, ["A cat."] * 4, label=labels) == [1, 0, 1, None]
    assert LabelConsistency(model, None, tokenizer=TOKENIZER)(["a cat ."], ["A cat."]) == [1]
