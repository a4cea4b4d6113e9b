"""The six invariants and every algorithm on models that see, against plain transformers with pixels."""

import copy
import itertools
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

import lit_rl
from lit_rl import RLOO, Sampling, UsageError
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.datamodules import TextDataModule
from lit_rl.models import sight
from lit_rl.models.towers import tower_weights
from lit_rl.sampling.slots import takes_slots
from lit_rl.training.forgetting import Forgetting
from lit_rl.types import Completions
from tests import tiny, tiny_vision
from tests.tiny_vision import FAMILIES, IMAGE_TOKEN, chat, module, picture, rows_for

pytestmark = pytest.mark.filterwarnings("error:.*runs without")
CLOSE = {"atol": 1e-4, "rtol": 1e-3}
PROMPTS = rows_for("prompts")
FOUR = [family for family in FAMILIES if family != "qwen2_5_vl"]  # Qwen3-VL has all that is odd about it.


def plain_log_p(model, family, row, reply, temperature=None):
    """`[T, V]`. With a temperature they are those of sampling, which leaves out the image and video tokens."""
    inputs = tiny_vision.plain_inputs(tiny_vision.processor(family), row["prompt"], row["images"])
    logits = tiny_vision.plain_logits(model, inputs, reply)
    banned = [IMAGE_TOKEN, IMAGE_TOKEN + 1][: 1 + family.startswith("qwen")] if temperature else []
    return (logits.index_fill(1, torch.tensor(banned).long(), -1e9) / (temperature or 1)).log_softmax(1)


def assert_scores_as(trained, plain, family):
    expected = [plain_log_p(plain, family, row, [22, 18])[[0, 1], [22, 18]].sum() for row in PROMPTS]
    assert_close(trained.log_probs(PROMPTS, ["so"] * len(PROMPTS)), torch.stack(expected), **CLOSE)


def away_from_its_reference(trained, family):
    """Returns plain copies of the policy, once it has moved, and of the reference."""
    trained.keep_reference()
    for parameter in trained.policy.parameters():
        parameter.data *= 1 + 0.2 * parameter.requires_grad * torch.randn_like(parameter)
    plain = tiny_vision.model(family)
    plain.load_state_dict(trained.policy.core.state_dict())
    return plain, tiny_vision.model(family)


def assert_stepped_down(loss, trained, plain):
    """By one step of SGD at a rate of 1, in the weights that train."""
    loss.backward()
    for ours, theirs in zip(trained.policy.parameters(), plain.parameters(), strict=True):
        step = theirs.grad if ours.requires_grad and theirs.grad is not None else 0
        assert_close(ours.data, theirs.data - step, **CLOSE)


def count_encodings(network):
    """A list that gains an entry whenever the vision part of the network, or of a later copy, runs."""
    calls = []
    takes_slots(network, network.try_pictures())  # The trials do not count.
    network.core.get_encoder("image").register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize("family", FOUR)
def test_step_zero_resuming_and_an_export(family):
    settings = {"group_size": 2, "optimizer": tiny.sgd(0.5)}
    whole, first, resumed = (module("GRPO", family, **settings) for _ in range(3))
    history = tiny.fit(whole, PROMPTS, steps=2)
    assert history["sampler_gap"][0] < 1e-5 and history["kl"][0] < 1e-5 < history["kl"][1]
    tiny.fit(first, PROMPTS, callbacks=[SafeCheckpoint()])
    tiny.fit(resumed, PROMPTS, steps=2, ckpt_path="checkpoints/last.ckpt")
    assert torch.equal(tiny.weights(resumed), tiny.weights(whole))
    whole.export("out")
    assert_scores_as(whole, transformers.AutoModelForImageTextToText.from_pretrained("out"), family)


class Recording(lit_rl.GRPO):
    def rollout(self, prompts):
        self.recorded = super().rollout(prompts)
        return self.recorded


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llava", {"vision": "trained", "activation_checkpointing": True}),
        ("idefics3", {"micro_batch_size": 2}),
        ("gemma3", {"micro_batch_size": 4, "activation_checkpointing": True}),
        ("qwen2_5_vl", {"micro_batch_size": 1}),
        ("qwen3_vl", {"micro_batch_size": 4, "vision": "trained", "activation_checkpointing": True}),
    ],
)
def test_a_padded_and_divided_step_is_that_of_a_loop_over_its_samples(family, settings):
    trained = module(
        Recording, family, group_size=3, scale_rewards=False, kl_coef=0.5, optimizer=tiny.sgd(1), **settings
    )
    plain, reference = away_from_its_reference(trained, family)
    tiny.fit(trained, TextDataModule(PROMPTS, batch_size=len(PROMPTS), shuffle=False))
    rewards, losses = trained.recorded.rewards.view(-1, 3), []
    for i, advantage in enumerate((rewards - rewards.mean(1, keepdim=True)).flatten()):
        reply = tiny.unpadded(trained.recorded)[i][1]
        log_p, log_ref = (plain_log_p(m, family, PROMPTS[i // 3], reply, 0.7) for m in (plain, reference))
        kl = (log_p.exp() * (log_p - log_ref.detach())).sum(1)
        losses.append((0.5 * kl - advantage * log_p[range(len(reply)), reply]).mean())
    assert_stepped_down(torch.stack(losses).mean(), trained, plain)
    assert all(p.requires_grad == ("vision" in settings) for p in tower_weights(trained.policy.core).values())


@pytest.mark.parametrize("family", FOUR)
def test_the_expected_gradient_of_rloo_is_that_of_the_objective(family):
    """The head makes all but three tokens impossible, and would make the image token the likeliest."""
    tokens, rows = [4, 5, 6], PROMPTS[:2]
    script = [token for group in itertools.product(tokens, repeat=2) for token in group] * len(rows)

    def model():
        made = tiny_vision.model(family)
        bias = torch.full([made.lm_head.out_features], -50.0).index_fill(0, torch.tensor([*tokens, IMAGE_TOKEN]), 0)
        made.lm_head.bias = torch.nn.Parameter(bias, requires_grad=False)
        return made

    class Enumerating(RLOO):
        def sample(self, prompts, *_):
            ids = torch.tensor(script)[:, None]
            done = {"completion_ids": ids, "mask": ids > 0, "old_log_probs": 0.0 * ids, "finished": ids[:, 0] < 0}
            done = Completions(prompt_ids=prompts.prompt_ids, prompt_mask=prompts.prompt_mask, **done)
            return replace(done, old_log_probs=self.policy.token_stats(done, self.policy(done), 0.7).log_probs)

        def loss(self, batch):
            return super().loss(tiny.weighed_by_chance(batch, 2)) / len(rows)

    settings = {"reward": lambda completion_ids: [ids[0] for ids in completion_ids], "optimizer": tiny.sgd(1)}
    trained = module(Enumerating, family, model(), group_size=2, sampling=Sampling(1, temperature=0.7), **settings)
    trained.micro_batches, plain = lambda rows: [rows], model()
    tiny.fit(trained, TextDataModule([row for row in rows for _ in range(9)], batch_size=18, shuffle=False))
    values = [plain_log_p(plain, family, row, [4], 0.7)[0, tokens].exp() @ torch.tensor(tokens).float() for row in rows]
    assert_stepped_down(-torch.stack(values).mean(), trained, plain)


@pytest.mark.parametrize("settings", [{"update_epochs": 2}, {"max_lag": 1}])
def test_each_picture_is_encoded_once_and_forgotten_with_its_batch(settings):
    trained = module("GRPO", "llava", group_size=2, micro_batch_size=3, **settings)
    calls, held, seen = count_encodings(trained.policy), [], trained.policy.sight
    trained.on_train_batch_end = lambda *_: held.append(seen.count)
    tiny.fit(trained, [{"prompt": chat(), "images": [picture(i)]} for i in range(8)], -1, batch_size=2, max_epochs=1)
    assert len(calls) - 8 in ((0,) if trained.max_lag == 0 else (0, 1, 2))  # A lag may sample beyond the last step.
    assert max(held) <= 2 + 4 * trained.max_lag and len(held) == 4 and seen.count == 0


def test_outside_a_trainer_only_so_many_bytes_of_encodings_are_kept(monkeypatch):
    monkeypatch.setattr(sight, "LOOSE_BYTES", 1500)  # A picture takes 544.
    trained = module("SFT", "llava")
    trained.log_probs([{"prompt": chat(), "images": [picture(i)]} for i in range(8)], ["so"] * 8)
    assert trained.policy.sight.count == 3


@pytest.mark.parametrize("rows", [PROMPTS, ["hello", "so"]])
def test_a_policy_that_would_sample_the_image_or_video_token_does_not(rows):
    model = tiny_vision.model("qwen2_5_vl")
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(model.lm_head.out_features))
    model.lm_head.bias.data[IMAGE_TOKEN : IMAGE_TOKEN + 2] = 20
    trained = module(Recording, "qwen2_5_vl", model, group_size=2)
    history = tiny.fit(trained, rows)
    assert not torch.isin(trained.recorded.completion_ids, torch.tensor([IMAGE_TOKEN, IMAGE_TOKEN + 1])).any()
    assert history["sampler_gap"][0] < 1e-5 and history["entropy"][0] > 1


@pytest.mark.parametrize(
    ("algorithm", "family", "first_loss"),
    [
        ("DPO", "gemma3", math.log(2)),
        ("KTO", "qwen3_vl", 0.5),
        ("PPO", "llava", None),
        ("ILQL", "qwen2_5_vl", None),
        ("OnlineDPO", "llava", math.log(2)),
    ],
)
def test_other_algorithms_encode_each_picture_once_and_tell_them_apart(algorithm, family, first_loss):
    trained = module(algorithm, family, micro_batch_size=2, lr=1e-3)
    calls = count_encodings(trained.policy)
    history = tiny.fit(trained, rows_for(trained.view), batch_size=len(PROMPTS))
    assert len(calls) == 3 and history["grad_norm"][0] > 0
    assert first_loss is None or history["loss"][0] == pytest.approx(first_loss, abs=1e-5)
    assert_scores_as(trained, trained.policy.core, family)
    assert len(trained.generate(PROMPTS)) == len(PROMPTS)


@pytest.mark.parametrize(("family", "vision"), [("idefics3", None), ("llava", "trained")])
def test_an_adapter_on_4_bits_trains_in_bf16_and_its_merged_export_is_the_same_model(family, vision):
    lora = {"r": 2, "target_modules": ["q_proj", "v_proj"]}  # The vision part has layers of these names too.
    trained = module("SFT", family, tiny_vision.save(family, "base"), lora=lora, quantize="nf4", vision=vision, lr=1e-2)
    tiny.fit(trained, rows_for("scored"), precision="bf16-mixed", callbacks=[SafeCheckpoint()])
    tower = tower_weights(trained.policy.core)
    assert all(p.is_floating_point() for p in tower.values())
    assert {bool(p.any()) for name, p in tower.items() if "lora_B" in name} == ({True} if vision else set())
    trained.export("out", merge=True)
    assert_scores_as(lit_rl.load("."), transformers.AutoModelForImageTextToText.from_pretrained("out"), family)


@pytest.mark.skipif("qwen3_vl" not in tiny_vision.SAVEABLE, reason="Qwen's processors need torchvision")
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_qwen_trains_from_a_folder_and_its_export_brings_its_processor(family):
    smaller = {"size": {"shortest_edge": 64, "longest_edge": 256}}
    trained = tiny.module("GRPO", source=tiny_vision.save(family, "base"), processor_kwargs=smaller, lr=1e-2)
    history = tiny.fit(trained, PROMPTS, callbacks=[SafeCheckpoint()])
    assert history["sampler_gap"][0] < 1e-5 and history["grad_norm"][0] > 0
    trained.export("out")
    plain = transformers.AutoModelForImageTextToText.from_pretrained("out")
    processor, expected = transformers.AutoProcessor.from_pretrained("out"), []
    for row in PROMPTS:
        inputs = tiny_vision.plain_inputs(processor, row["prompt"], row["images"])
        assert (inputs["input_ids"] == IMAGE_TOKEN).sum() <= 4 * len(row["images"])
        expected.append(tiny_vision.plain_logits(plain, inputs, [22, 18]).log_softmax(1)[[0, 1], [22, 18]].sum())
    for opened in (trained, lit_rl.load("out"), lit_rl.load(".")):
        assert_close(opened.log_probs(PROMPTS, ["so"] * len(PROMPTS)), torch.stack(expected), **CLOSE)


def test_features_do_not_outlast_the_weights_that_made_them():
    first, other = module("SFT", "llava"), module("SFT", "llava", tiny_vision.model("llava", seed=1))
    twin = copy.deepcopy(first)
    assert_scores_as(first, tiny_vision.model("llava"), "llava")
    first.load_state_dict(other.state_dict())
    assert_scores_as(first, other.policy.core, "llava")
    assert_scores_as(twin, tiny_vision.model("llava"), "llava")


def test_a_reference_keeps_its_own_vision_part_when_the_policys_is_frozen_later():
    trained = module("GRPO", "llava", vision="trained", group_size=2)
    plain, start = away_from_its_reference(trained, "llava")
    for weight in tower_weights(trained.policy.core).values():
        weight.requires_grad_(False)
    Forgetting(trained, trained.policy)  # as when a second fit begins
    rollout = trained.rollout(PROMPTS[:1])
    reply = tiny.unpadded(rollout)[0][1]
    log_p, log_ref = (plain_log_p(model, "llava", PROMPTS[0], reply, 0.7) for model in (plain, start))
    stats = trained.policy.token_stats(
        rollout, trained.policy(rollout), 0.7, (trained.reference.head, trained.reference(rollout))
    )
    assert_close(stats.kl[0, : len(reply)], (log_p.exp() * (log_p - log_ref)).sum(1), **CLOSE)


def test_a_teacher_sees_with_its_own_vision_part():
    teacher = tiny_vision.model("llava", seed=1)
    teacher.save_pretrained("teacher")
    tiny_vision.processor("llava").save_pretrained("teacher")
    trained = module("Distill", "llava", teacher="teacher")
    rollout = trained.rollout(PROMPTS)
    for row, (_, reply), kl in zip(PROMPTS, tiny.unpadded(rollout), rollout.kl, strict=True):
        log_p, log_ref = (plain_log_p(m, "llava", row, reply, 0.7) for m in (trained.policy.core, teacher))
        assert_close(kl[: len(reply)], (log_p.exp() * (log_p - log_ref)).sum(1), **CLOSE)


def test_a_teacher_that_cannot_see_or_counts_tokens_differently_is_refused():
    processor = tiny_vision.processor("idefics3")
    processor.image_processor.do_image_splitting = False
    tiny_vision.model("idefics3").save_pretrained("other")
    processor.save_pretrained("other")
    blind = tiny.model("llama", vocab_size=len(processor.tokenizer))
    for teacher, cause in (("other", "other tokens than the policy"), (blind, "cannot see the images")):
        with pytest.raises(UsageError, match=cause):
            first_step_has_none = TextDataModule([PROMPTS[2], PROMPTS[0]], batch_size=1, shuffle=False)
            tiny.fit(module("Distill", "idefics3", teacher=teacher), first_step_has_none)
    assert tiny.fit(module("Distill", "idefics3", teacher=blind), ["hello"])["kl"][0] > 0


def test_an_export_is_told_to_give_its_teacher_its_processor_settings():
    base, settings = tiny_vision.save("idefics3", "base"), {"processor_kwargs": {"do_image_splitting": False}}
    lit_rl.SFT(base, **settings).export("stage")
    with pytest.raises(UsageError, match="exported with `processor_kwargs`, give them again"):
        tiny.fit(tiny.module("Distill", source="stage", teacher=base), PROMPTS)
    assert tiny.fit(tiny.module("Distill", source="stage", teacher=base, **settings), PROMPTS)["kl"][0] < 1e-5


def test_a_teacher_that_differs_only_on_large_pictures_is_refused_before_training(monkeypatch):
    ours, theirs = tiny_vision.processor("qwen3_vl"), tiny_vision.processor("qwen3_vl")
    ours.image_processor.size.longest_edge, theirs.image_processor.size.longest_edge = 2**14, 2**15
    monkeypatch.setattr("lit_rl.text.processing.loaded", lambda *_: theirs)  # Loading it would need torchvision.
    trained = module("Distill", "qwen3_vl", processor=ours, teacher=tiny_vision.save("qwen3_vl", "teacher"))
    rows = [PROMPTS[2], {"prompt": "so?", "image": picture(size=(160, 160))}]
    with pytest.raises(UsageError, match="other tokens than the policy"):
        tiny.fit(trained, TextDataModule(rows, batch_size=1, shuffle=False))  # Its one step has no picture.


@pytest.mark.parametrize(("family", "lora"), [("gemma3", None), ("llava", {"r": 2}), ("qwen2_5_vl", None)])
def test_a_reward_model_scores_pictures_as_the_code_on_its_card_does(family, lora):
    (base := tiny_vision.model(family)).save_pretrained("base")
    trained = module("RewardModel", family, "base", lora=lora, activation_checkpointing=True, lr=1e-3)
    body = trained.backbone.core.model
    assert torch.equal(body.get_input_embeddings().weight, base.get_input_embeddings().weight)
    tiny.fit(trained, rows_for("pairs"))
    trained.export("out")
    code, names = re.search("```python\n(.*?)```", Path("out/README.md").read_text(), re.S)[1], {}
    exec(code.replace("path/to/this/folder", "out"), names)
    expected, processor = [], tiny_vision.processor(family)
    for row in PROMPTS:
        text = processor.apply_chat_template([*row["prompt"], {"role": "assistant", "content": "so"}])
        inputs = processor(text=[text], images=[row["images"]] if row["images"] else None, return_tensors="pt")
        expected.append(names["model"].eval()(**inputs).logits[0, 0])
    prompts, images = ([row[name] for row in PROMPTS] for name in ("prompt", "images"))
    for scorer in (trained, lit_rl.load("out", processor=processor)):
        assert_close(scorer.score(prompts, ["so"] * len(prompts), images=images), torch.stack(expected), **CLOSE)


def test_what_contradicts_the_vision_argument_is_refused():
    with pytest.raises(UsageError, match="has no vision part"):
        tiny.module("SFT", vision="trained")
    with pytest.raises(UsageError, match="lies in the vision part"):
        module("SFT", "llava", lora={"target_modules": ["q_proj", "linear_1"]})
    with pytest.raises(UsageError, match="no layer in the vision part"):
        module("SFT", "llava", lora={"target_modules": ["gate_proj"]}, vision="trained")
    tiny.fit(module("SFT", "llava", vision="trained"), rows_for("scored"), callbacks=[SafeCheckpoint()])
    with pytest.raises(UsageError, match="trained its vision part"):
        tiny.fit(module("SFT", "llava"), rows_for("scored"), steps=2, ckpt_path="checkpoints/last.ckpt")
