import copy
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

import lit_rl
from lit_rl import Distill, Observation, Sampling, UsageError
from lit_rl.callbacks import HealthMonitor, SafeCheckpoint
from lit_rl.datamodules import TextDataModule
from lit_rl.types import Completions, padded
from tests import tiny
from tests.rollouts import games

LAST = "checkpoints/last.ckpt"
RAGGED = Sampling(6, temperature=0.7, stop=list(range(4, 14)))


def wide(**changes):
    return tiny.model("llama", seed=1, hidden_size=64, **changes)


def student(teacher=None, family="gpt2", **settings):
    defaults = {"teacher": wide() if teacher is None else teacher, "reward": None, "sampling": RAGGED}
    return tiny.module("Distill", family, **defaults | settings)


def named(model, folder="teacher", tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    return folder


def plain_kl(policy, teacher, prompt, completion, teacher_prompt=None):
    logits = tiny.plain_logits(policy, prompt, completion)
    theirs = tiny.plain_logits(teacher, teacher_prompt or prompt, completion)[:, : logits.shape[1]].detach()
    log_p, log_q = ((x / 0.7).log_softmax(1) for x in (logits, theirs))
    return (log_p.exp() * (log_p - log_q)).sum(1)


def assert_measures_against(module, teacher):
    rollout = module.rollout(tiny.PROMPTS[:3])
    expected = [plain_kl(module.policy.model, teacher, *row) for row in tiny.unpadded(rollout)]
    assert_close(rollout.kl[rollout.mask], torch.cat(expected), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("rewarded", [False, True])
@pytest.mark.parametrize("later_kl", [False, True])
def test_the_expected_gradient_matches_enumeration(later_kl, rewarded):
    """Every group that a four-token student can sample, each weighed by its probability."""
    responses = [[3], *([a, b] for a in range(3) for b in range(4))]
    groups = [[a, b] for a in responses for b in responses] if rewarded else [[a] for a in responses]

    def value(ids):
        return (ids[0] - 0.5 * ids[-1] + len(ids)) * rewarded

    class Enumerating(Distill):
        def sample(self, prompts, *_):
            ids, mask = padded([response for group in groups for response in group])
            rows = Completions(
                **{name: getattr(prompts, name) for name in ("prompt_ids", "prompt_mask", "group_size")},
                completion_ids=ids, mask=mask, old_log_probs=torch.zeros(ids.shape), finished=mask[:, 0],
            )  # fmt: skip
            rows.old_log_probs = self.policy.token_stats(rows, self.policy(rows), 0.7).log_probs
            return rows

        def loss(self, batch):
            return super().loss(tiny.weighed_by_chance(batch, self.group_size))

    policy, teacher = tiny.model("gpt2", vocab_size=4, eos_token_id=3, initializer_range=0.1), wide(vocab_size=4)
    module = Enumerating(
        copy.deepcopy(policy), teacher, (lambda completion_ids: list(map(value, completion_ids))) if rewarded else None,
        tokenizer=tiny.letters(4), sampling=Sampling(2, temperature=0.7), optimizer=tiny.sgd(1), kl_coef=0.8,
        group_size=len(groups[0]), later_kl=later_kl,
    )  # fmt: skip
    module.micro_batches = lambda rows: [rows]
    tiny.fit(module, ["ab"] * len(groups), batch_size=len(groups), accelerator="cpu")

    objective = 0
    for response in responses:
        log_p, log_q = (tiny.plain_log_probs(m, [0, 1], response, 0.7).sum() for m in (policy, teacher))
        if later_kl:
            cost = log_p.exp() * (log_p - log_q.detach())
        else:
            cost = log_p.exp().detach() * plain_kl(policy, teacher, [0, 1], response).sum()
        objective += log_p.exp() * value(response) - 0.8 * cost
    expected = torch.cat([g.flatten() for g in torch.autograd.grad(objective, list(policy.parameters()))])
    assert_close(tiny.weights(module) - tiny.weights(policy), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", tiny.CORE)
def test_padding_micro_batches_and_export_change_nothing(family):
    teacher = tiny.model(family, seed=1)
    whole, split = (student(teacher, family, optimizer=tiny.sgd(0.02), micro_batch_size=n) for n in (None, 1))
    assert_measures_against(whole, teacher)
    histories = [tiny.fit(module, steps=2) for module in (whole, split)]
    assert max(histories[0]["sampler_gap"]) < 1e-5 < histories[0]["grad_norm"][0]
    assert histories[0]["loss"] == pytest.approx(histories[0]["kl"], rel=1e-3)
    assert_close(tiny.weights(split), tiny.weights(whole), atol=2e-5, rtol=1e-3)
    whole.export("export")
    assert_close(type(teacher).from_pretrained("export").state_dict(), whole.policy.model.state_dict())


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_student_may_be_its_own_teacher(lora):
    model = tiny.model("llama")
    assert tiny.fit(student(model, "llama", source=model, lora=lora))["kl"] == pytest.approx([0], abs=1e-5)
    model = tiny.model("llama")
    module = student(model, "llama", source=model, lora=lora, teacher_prompt="be kind. ", lr=1e-2)
    before = copy.deepcopy(module.reference.state_dict())
    assert tiny.fit(module, steps=2, callbacks=[SafeCheckpoint()])["grad_norm"][0] > 0.01
    assert_close(module.reference.state_dict(), before)
    assert_close(lit_rl.load(".").state_dict(), module.state_dict())


def test_a_student_learns_without_false_alarms_and_leaves_its_teacher_as_it_was():
    teacher, health = wide(initializer_range=0.3), HealthMonitor(ignore=["unfinished", "empty", "entropy"])
    kl = tiny.fit(student(teacher, lr=1e-2, sampling=Sampling(2)), ["a"] * 32, 15, 32, callbacks=[health])["kl"]
    assert sum(kl[-3:]) < 0.6 * sum(kl[:3])
    assert not health.raised
    assert all(parameter.requires_grad for parameter in teacher.parameters())


@pytest.mark.parametrize(("sizes", "estimator"), [((45, 64), "exact"), ((64, 45), "exact"), ((64, 45), "k1")])
def test_embeddings_that_are_only_padded(sizes, estimator):
    teacher = wide(vocab_size=sizes[1])
    module = student(named(teacher), source=tiny.model("gpt2", vocab_size=sizes[0]), kl_estimator=estimator)
    if sizes[0] < sizes[1]:
        assert_measures_against(module, teacher)
    assert 0 < tiny.fit(module, steps=2)["grad_norm"][1] < 1e3


def test_another_vocabulary_is_refused():
    swapped = tiny.tokenizer(symbols=[*tiny.SYMBOLS[:4], "b", "a", *tiny.SYMBOLS[6:]])
    with pytest.raises(UsageError, match="another vocabulary.* 'a' is 5, and the policy's is 4"):
        student(named(wide(), tokenizer=swapped))
    with pytest.raises(UsageError, match="another vocabulary.* 'a' is 5"):
        student(transformers.AutoModelForCausalLM.from_pretrained("teacher"))
    for size in (40, 50, 4096):
        with pytest.raises(UsageError, match=f"another vocabulary.* {size} embeddings"):
            tiny.module("GRPO", reference=wide(vocab_size=size))


def test_what_could_not_be_taught_is_refused_before_training():
    with pytest.raises(UsageError, match="needs a `teacher`"):
        tiny.fit(tiny.module("Distill"))
    with pytest.raises(UsageError, match="dynamic_sampling compares rewards"):
        tiny.fit(student(group_size=2, dynamic_sampling=True))
    with pytest.raises(UsageError, match="context of 20"):
        tiny.fit(student(tiny.model("gpt2", n_positions=20)))
    with pytest.raises(UsageError, match="row 3: With teacher_prompt .* context of 24"):
        tiny.fit(student(tiny.model("gpt2", n_positions=24), teacher_prompt="hint: "))
    with pytest.raises(UsageError, match="row 2: .*has no `answer`"):
        tiny.fit(student(teacher_prompt="{answer}"), [{"prompt": "a", "answer": "b"}, {"prompt": "c"}])


CHAT = [{"role": "user", "content": "why?"}]


@pytest.mark.parametrize(
    ("template", "prompt", "seen"),
    [
        ("it is {answer}. ", "why?", "it is 7. why?"),
        ("{prompt} say {answer}:", "why?", "why? say 7:"),
        ("{prompt} say {answer}", CHAT, "u:why? say 7</s>\na:"),
        ("say {answer}", CHAT, "s:say 7</s>\nu:why?</s>\na:"),
        ("say {answer}", [{"role": "system", "content": "hi"}, *CHAT], "s:say 7\n\nhi</s>\nu:why?</s>\na:"),
    ],
)
def test_a_prompt_that_only_the_teacher_sees(template, prompt, seen):
    module = student(teacher_prompt=template)
    rollout = module.rollout([{"prompt": prompt, "answer": 7}])
    ((own, reply),) = tiny.unpadded(rollout)
    assert "7" not in module.tokenizer.decode(own)
    assert_close(rollout.kl[0], plain_kl(module.policy.model, wide(), own, reply, module.tokenizer.encode(seen)))


class Echo:
    def step(self, reply):
        return Observation(" again ")


@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_episodes_are_taught_on_their_actions_alone(micro_batch_size):
    settings = {"environment": Echo, "max_turns": 2, "max_episode_tokens": 32, "micro_batch_size": micro_batch_size}
    module = student(teacher_prompt="hint ", optimizer=tiny.sgd(), **settings)
    policy, rollouts, roll = copy.deepcopy(module.policy.model), [], module.rollout
    module.rollout = lambda prompts: rollouts.append(roll(prompts)) or rollouts[0]
    tiny.fit(module, accelerator="cpu")

    rollout, hint, loss = rollouts[0], module.tokenizer.encode("hint "), 0
    assert not torch.equal(rollout.mask, rollout.present)
    for prompt, ids, mask in zip(rollout.prompt_lists(), rollout.completion_ids.tolist(), rollout.mask, strict=True):
        loss += plain_kl(policy, wide(), prompt, ids, hint + prompt)[mask].sum() / len(rollout)
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(policy.parameters()))])
    assert_close(tiny.weights(module), tiny.weights(policy) - 0.1 * gradient, atol=1e-5, rtol=1e-3)


def test_the_teacher_is_shown_the_tools_that_an_environment_brings():
    class Lamp:
        def switch(self) -> str:
            """Turn it on."""

    tokenizer = games.chat_tokenizer()
    teacher = wide(vocab_size=len(tokenizer), max_position_embeddings=2048)
    module = games.agent("Distill", teacher=teacher, teacher_prompt="{prompt} Hint.", environment_factory=Lamp)
    rollout = module.rollout([CHAT])
    ((own, reply),) = tiny.unpadded(rollout)
    seen = tokenizer.decode(own).replace("why?", "why? Hint.")
    assert "switch" in seen
    assert_close(rollout.kl[0], plain_kl(module.policy.model, teacher, own, reply, tokenizer.encode(seen)))


def test_a_four_bit_teacher():
    module = student(named(wide()), teacher_quantize="nf4")
    assert any(type(layer).__name__ == "Linear4bit" for layer in module.reference.modules())
    kl = tiny.fit(module, callbacks=[SafeCheckpoint()])["kl"]
    assert kl == pytest.approx(tiny.fit(student())["kl"], rel=0.2)
    assert_close(lit_rl.load(".").state_dict(), module.state_dict())


@pytest.mark.parametrize("algorithm", [name for name in tiny.ONLINE if name != "OnlineDPO"])  # Its KL is sampled.
def test_every_online_algorithm_takes_a_reference(algorithm):
    module = tiny.module(algorithm, reference=wide())
    tiny.fit(module)
    assert_measures_against(module, wide())


@pytest.mark.parametrize(("kind", "by_name"), [("teacher", False), ("reference", True), ("swapped", True)])
def test_checkpoints_exports_and_resumes_keep_the_other_model(saved, kind, by_name):
    def make(given=True):
        other = (named(wide()) if by_name else wide()) if given else None
        algorithm, settings = ("Distill" if kind == "teacher" else "RLOO"), {} if kind == "swapped" else {kind: other}
        module = tiny.module(algorithm, source=saved("gpt2"), lr=1e-2, **settings)
        if kind == "swapped" and given:
            module.reference = tiny.module("SFT", source=other).policy.frozen_copy()
        return module

    whole, first = make(), make()
    tiny.fit(whole, steps=2)
    tiny.fit(first, callbacks=[SafeCheckpoint()])
    first.export("export")
    stored = [key for key in torch.load(LAST, weights_only=True)["state_dict"] if key.startswith("reference.model")]
    assert bool(stored) == os.path.exists("export/reference") == (kind == "swapped" or not by_name)
    for path in (LAST, "export"):
        assert_measures_against(lit_rl.load(path), wide())
    for given in (True, False):
        tiny.fit(resumed := make(given), steps=2, ckpt_path=LAST)
        assert torch.equal(tiny.weights(resumed), tiny.weights(whole))


@pytest.mark.parametrize("own_start", [False, True])
def test_a_head_that_its_config_wrongly_calls_tied_is_kept(own_start):
    """As with flan-t5."""
    policy, teacher = tiny.model("t5"), tiny.model("t5", seed=1)
    for model in (policy, teacher):
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    module = tiny.module("REINFORCE", "t5", policy, **{} if own_start else {"reference": teacher, "kl_coef": 0})
    tiny.fit(module, callbacks=[SafeCheckpoint()])
    assert_close(lit_rl.load(LAST).state_dict(), module.state_dict())
    if not own_start:
        module.export("export")
        assert_close(lit_rl.load("export").state_dict(), module.state_dict())


def test_a_newer_copy_of_the_policy_is_kept_as_the_reference(saved):
    module = tiny.module("DPO", source=saved("gpt2"), lr=1e-2)
    tiny.fit(module)
    module.reference = module.policy.frozen_copy()
    tiny.fit(module, callbacks=[SafeCheckpoint()])
    assert_close(lit_rl.load(LAST).state_dict(), module.state_dict())


def test_a_teacher_that_has_moved_or_changed():
    tiny.fit(module := student(named(wide())), callbacks=[SafeCheckpoint()])
    module.export("export")
    shutil.move("teacher", "moved")
    with pytest.raises(UsageError, match="teacher or reference cannot be used"):
        lit_rl.load(LAST)
    assert_measures_against(lit_rl.load(LAST, teacher="moved"), wide())
    assert lit_rl.load("export", teacher=None).generate(["a"])
    named(other := tiny.model("llama", seed=2))
    for path in (LAST, "export"):
        with pytest.raises(UsageError, match="other weights"):
            lit_rl.load(path)
    with pytest.warns(match="may not be the one"):
        assert_measures_against(lit_rl.load(LAST, teacher=other), other)


def test_the_command_line(cli, saved):
    Path("prompts.txt").write_text("\n".join(tiny.PROMPTS))
    model = ["--model=Distill", f"--model.policy={saved('gpt2')}", f"--model.teacher={saved('llama')}"]
    data = ["--data.train=prompts.txt", "--data.validation=prompts.txt", "--model.sampling.max_new_tokens=4"]
    cli("fit", *model, *data, "--model.teacher_prompt=hint {prompt}", "--trainer.max_steps=1")
    assert "val/kl" in cli("validate", "--ckpt_path=runs/distill")


def test_a_stored_teacher_is_validated_against_from_the_command_line(cli):
    module, data = student(), TextDataModule(tiny.PROMPTS, tiny.PROMPTS)
    tiny.fit(module, data, callbacks=[SafeCheckpoint()])
    module.export("export")
    kl = tiny.trainer().validate(module, data, verbose=False)[0]["val/kl"]
    Path("prompts.txt").write_text("\n".join(tiny.PROMPTS))
    for path in (LAST, "export"):
        assert f"{kl:.6g}"[:5] in cli("validate", f"--ckpt_path={path}", "--data.validation=prompts.txt")
