"""Each way through a model that sees gives the numbers of plain transformers with pixels."""

import functools

import pytest
import torch
from torch.testing import assert_close

from lit_rl import Sampling, UsageError
from lit_rl.models import encoding, vision
from lit_rl.models.load import load_model
from lit_rl.models.policy import Policy
from lit_rl.models.vision_probe import FEATURES
from lit_rl.sampling.sampler import Sampler
from lit_rl.sampling.turn_stream import Ask
from lit_rl.text.codec import Codec
from lit_rl.text.pictures import Picture
from lit_rl.text.processing import Processing
from lit_rl.types import FIRST_PICTURE_ID, Rows, Sequences, padded
from tests import tiny, tiny_vision
from tests.tiny_vision import FAMILIES, IMAGE_TOKEN, MARKER

CLOSE = {"atol": 5e-5, "rtol": 1e-4}
A, B = (Picture.read(tiny_vision.picture(seed, (24, 16))) for seed in (1, 2))
C = Picture.read(tiny_vision.picture(3, (16, 40)))
PICTURES = {picture.id: picture for picture in (A, B, C)}
SAMPLING = Sampling(max_new_tokens=4, temperature=0.7, min_new_tokens=2)


class Subject:
    """A policy, and the same model in plain transformers."""

    def __init__(self, family, vision=None, **changes):
        self.family, self.plain = family, tiny_vision.model(family, **changes)
        self.processor = tiny_vision.processor(family)
        self.policy = Policy(load_model(tiny_vision.model(family, **changes), vision=vision))
        self.policy.processing = Processing(self.processor, IMAGE_TOKEN)
        self.codec = Codec(self.processor.tokenizer, self.policy)

    def ids(self, *parts):
        """Of texts and pictures."""
        text = "".join(part if isinstance(part, str) else MARKER[self.family] for part in parts)
        processing, pictures = self.policy.processing, [part for part in parts if not isinstance(part, str)]
        return processing.ids(processing.tagged(text, pictures), self.processor.tokenizer.encode)

    def logits(self, ids, *pictures):
        """`[L, V]`, with the pixels that the processor makes of the pictures together."""
        row = torch.tensor([ids])
        own, inputs = row >= FIRST_PICTURE_ID, {}
        if pictures:
            images = [[picture.open() for picture in pictures]]
            inputs = self.processor(text=[MARKER[self.family] * len(pictures)], images=images, return_tensors="pt")
            inputs = {
                k: own.long() if k.endswith("type_ids") else x for k, x in inputs.items() if k != "attention_mask"
            }
        return self.plain(**inputs | {"input_ids": row.masked_fill(own, IMAGE_TOKEN)}).logits[0]

    def prompts(self):
        """Each with its pictures. Some differ only in those."""
        parts = [("u:", A, "so"), ("u:", A, "so"), ("u:", B, "so"), ("no picture",), (C, "and", A, A, "?")]
        return [(self.ids(*row), [part for part in row if not isinstance(part, str)]) for row in parts]

    def rows(self):
        """Rows whose last has a picture between two actions, and the plain log-probs of their actions."""
        prompts = self.prompts()
        replies, seen = [[5, 6, 7], [8], [5, 6, 7], [9, 10]], self.ids("t:", B, "a:")
        masks = [[1] * len(reply) for reply in replies] + [[1, *[0] * len(seen), 1, 1]]
        replies.append([11, *seen, 12, 13])
        prompts[-1][1].append(B)
        expected = []
        for (prompt, pictures), reply, mask in zip(prompts, replies, masks, strict=True):
            log_p = self.logits(prompt + reply, *pictures)[len(prompt) - 1 :].log_softmax(1)
            expected += [log_p[place, token] for place, token in enumerate(reply) if mask[place]]
        ids, real = padded([prompt for prompt, _ in prompts], "left")
        completions = {"completion_ids": padded(replies)[0], "mask": padded(masks)[0].bool()}
        return Sequences(prompt_ids=ids, prompt_mask=real, **completions), torch.stack(expected)

    def log_probs(self, rows, way=None):
        return self.policy.token_stats(rows, (way or self.policy)(rows)).log_probs[rows.mask]

    def as_sampled(self, prompt, pictures, reply, temperature=0.7):
        logits = self.logits(prompt + reply, *pictures)[len(prompt) - 1 : -1] / temperature
        banned = torch.tensor([IMAGE_TOKEN, IMAGE_TOKEN + 1][: 1 + self.family.startswith("qwen")])
        return logits.index_fill(1, banned, -torch.inf).log_softmax(1)[range(len(reply)), reply]

    def check_sampler(self, sampling=SAMPLING, **settings):
        prompts = self.prompts()
        ids, mask = padded([prompt for prompt, _ in prompts], "left")
        sampler = Sampler(self.policy, self.codec, **settings)
        done = sampler.sample(Rows(prompt_ids=ids, prompt_mask=mask), sampling, [[i] for i in range(len(ids))])
        rows, temperature = zip(prompts, tiny.unpadded(done), strict=True), sampling.temperature or 1.0
        expected = torch.cat([self.as_sampled(*prompt, reply, temperature) for prompt, (_, reply) in rows])
        assert_close(done.old_log_probs[done.mask], expected, **CLOSE)
        scored = self.policy.token_stats(done, self.policy(done), temperature).log_probs
        assert_close(scored[done.mask], expected, **CLOSE)
        return done


@functools.cache
def shared(family):
    return Subject(family)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_and_separate_rows_have_the_plain_log_probs_and_gradients(family):
    subject = Subject(family, "trained")
    (rows, expected), policy = subject.rows(), subject.policy
    weights = torch.randn(len(expected))
    (expected @ weights).backward()
    for way in (policy, policy.separate_rows):
        policy.zero_grad()
        assert_close(found := subject.log_probs(rows, way), expected, **CLOSE)
        (found @ weights).backward()
        for ours, theirs in zip(policy.parameters(), subject.plain.parameters(), strict=True):
            assert_close(ours.grad, theirs.grad, atol=1e-3, rtol=1e-3)
    assert policy.sight.verdicts == {FEATURES: True, "packing": True}


@pytest.mark.parametrize("family", FAMILIES)
def test_slots_give_the_plain_log_probs_even_when_prompts_go_in_pieces(family):
    shared(family).check_sampler(slots=3, prefill_tokens=7)
    assert not shared(family).policy.lost


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
@pytest.mark.parametrize("lost", ["the sampler's fixed cache", FEATURES])
def test_so_do_the_models_own_cache_and_the_plain_way_with_pixels(family, lost):
    subject = Subject(family)
    subject.policy.sight.verdicts[lost] = False
    subject.policy.core.model.rope_deltas = torch.full((1, 1), 9)  # as an earlier `generate` may leave it
    subject.check_sampler(prefill_tokens=28)
    assert subject.policy.sight.verdicts["a cache for sampling"] == (lost != FEATURES)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_beam_search_finds_the_best_two_tokens_that_its_beams_can(family):
    subject = shared(family)
    done = subject.check_sampler(Sampling(max_new_tokens=2, temperature=0, num_beams=2))
    (prompt, pictures), reply = subject.prompts()[-1], tiny.unpadded(done)[-1][1]

    def best(start):
        logits = subject.logits(prompt + start, *pictures)[-1]
        return logits.index_fill(0, torch.tensor(subject.policy.banned), -torch.inf).log_softmax(0).detach().topk(2)

    firsts = zip(*(x.tolist() for x in best([])), strict=True)
    pairs = [(score + float(then.values[0]), [t, int(then.indices[0])]) for score, t in firsts if (then := best([t]))]
    assert reply == max(pairs)[1]


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
@pytest.mark.parametrize("in_slots", [True, False])
def test_a_later_turn_may_bring_a_picture_or_replace_one(family, in_slots):
    subject = shared(family) if in_slots else Subject(family)
    subject.policy.sight.verdicts.setdefault("the sampler's fixed cache", in_slots)
    stream = Sampler(subject.policy, subject.codec).stream(2, SAMPLING)
    histories = [(subject.ids("u:", A, "a:"), [A]), (subject.ids("u:hello"), [])]
    for turn, added in enumerate([(["t:", C, "a:"], ["t:", B, "a:"]), (["and"], ["so"]), None, None]):
        stream.add([Ask(i, ids, 2 + i * 2, SAMPLING, [turn, i]) for i, (ids, _) in enumerate(histories)])
        while stream.pending:
            for ask, sampled in stream.advance():
                ids, pictures = histories[ask.episode]
                assert_close(sampled.log_probs, subject.as_sampled(ids, pictures, sampled.ids), **CLOSE)
                more = added[ask.episode] if added else []
                pictures = pictures + [part for part in more if not isinstance(part, str)]
                histories[ask.episode] = ids + sampled.ids + subject.ids(*more), pictures
        if added is None:  # An agent rewrites its history.
            histories = [(subject.ids("u:", B, "a:"), [B]), (subject.ids("u:hello you"), [])]
    stream.close()


def flat_positions(patch, subject):
    patch.setattr(encoding, "_geometry", lambda _, ids, own, *__: (torch.zeros(own.sum(), 3).long(), ids[own] * 0))


def causal_attention(patch, subject):
    patch.setattr(subject.policy.sight, "both_ways", set())


def swapped_pictures(patch, subject):
    patch.setattr(encoding, "picture_of", (PICTURES | {A.id: B, B.id: A}).get)


def no_deepstack(patch, subject):
    def first_layer_only(*args, usual=vision.features_of):
        features = usual(*args)
        return features._replace(values=features.values * torch.tensor([1, 0])[:, None, None])

    patch.setattr(vision, "features_of", first_layer_only)


@pytest.mark.parametrize(
    ("family", "plant"),
    [
        ("qwen2_5_vl", flat_positions),
        ("gemma3", causal_attention),
        ("llava", swapped_pictures),
        ("qwen3_vl", no_deepstack),
    ],
)
def test_these_models_show_each_trap(family, plant, monkeypatch):
    subject = Subject(family)
    rows, expected = subject.rows()
    subject.log_probs(rows)
    subject.policy.sight.clear()
    plant(monkeypatch, subject)
    assert (subject.log_probs(rows) - expected).abs().max() > 0.01


@pytest.mark.parametrize(("family", "plant"), [("qwen2_5_vl", flat_positions), ("qwen3_vl", no_deepstack)])
def test_a_model_that_fails_its_trial_takes_the_plain_way(family, plant, monkeypatch):
    subject = Subject(family)
    rows, expected = subject.rows()
    plant(monkeypatch, subject)
    with pytest.warns(UserWarning, match="runs without encoding each image once"):
        assert_close(subject.log_probs(rows), expected, **CLOSE)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_the_image_token_itself_is_text_beside_a_row_with_a_picture(family):
    subject, text = shared(family), [5, IMAGE_TOKEN, 6]
    ids, mask = padded([subject.ids(A, "a"), text], "left")
    rows = Sequences(prompt_ids=ids, prompt_mask=mask, completion_ids=ids[:, -1:], mask=mask[:, -1:])
    assert_close(subject.log_probs(rows)[1], subject.logits(text)[-1].log_softmax(0)[6], **CLOSE)


def test_a_cut_picture_is_refused():
    subject = shared("llava")
    ids, mask = padded([subject.ids(A, "a")[1:]])
    with pytest.raises(UsageError, match="cut into it"):
        subject.policy(Sequences(prompt_ids=ids, prompt_mask=mask, completion_ids=ids[:, -1:], mask=mask[:, -1:]))
