import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import lit_rl
from lit_rl import Sampling
from lit_rl.datamodules import RandomWalksDataModule, TextDataModule, walk_policy, walk_tokenizer
from lit_rl.rewards import Classifier
from tests import tiny


def validate(module, rows, **settings):
    return tiny.trainer().validate(module, TextDataModule(rows, rows, **settings), verbose=False)[0]


@pytest.mark.parametrize("family", tiny.CORE)
def test_sft_is_the_mean_nll_of_the_outputs(family):
    tokenizer, plain = tiny.tokenizer_for(family), tiny.model(family)
    ids = [
        (tokenizer.encode(prompt), [*tokenizer.encode(reply, add_special_tokens=False), tiny.EOS])
        for prompt, reply in zip(tiny.PROMPTS, tiny.REPLIES, strict=True)
    ]
    expected = -torch.cat([tiny.plain_log_probs(plain, *row) for row in ids]).mean().item()
    metrics = validate(tiny.module("SFT", family), tiny.SCORED, batch_size=3)
    assert metrics["val/loss"] == pytest.approx(expected, abs=1e-5)
    assert metrics["val/perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)


@pytest.mark.parametrize("family", tiny.CORE)
def test_dpo_starts_at_ln_2_and_learns(family):
    module = tiny.module("DPO", family, lr=3e-3)
    assert tiny.fit(module, steps=12)["loss"][0] == pytest.approx(math.log(2), abs=1e-5)
    assert validate(module, tiny.PAIRS)["val/accuracy"] == 1


@pytest.mark.parametrize("q_head", ["factored", "mlp"])
def test_ilql_equals_a_naive_loop(q_head):
    dialogues = [["hi", "ab", "and?", "cde"], ["hello there", "f"], ["a", "b", "c", "d", "e", "fg"]]
    scores = torch.tensor([1.0, -2, 4])
    module = tiny.module("ILQL", q_head=q_head, gamma=0.9, lm_beta=0.5, optimizer=tiny.sgd(1))
    for parameter in module.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    naive = copy.deepcopy(module)
    rows = [{"dialogue": turns, "reward": float(score)} for turns, score in zip(dialogues, scores, strict=True)]
    history = tiny.fit(module, rows, accelerator="cpu")

    model, terms = naive.policy.model, {name: [] for name in ("q", "v", "cql", "lm")}
    for turns, score in zip(dialogues, (scores - scores.mean()) / scores.std(correction=0), strict=True):
        ids = [*naive.tokenizer.encode("".join(turns)), tiny.EOS]
        outputs = [i % 2 for i, turn in enumerate(turns) for _ in turn] + [1]
        places = [place for place, is_output in enumerate(outputs) if is_output]
        hidden = model.transformer(torch.tensor([ids]))[0][0]
        for place, following in zip(places, [*places[1:], None], strict=True):
            state, action = hidden[place - 1 : place], torch.tensor(ids[place])
            heads = [*naive.q_heads, *naive.target_heads]
            vectors = [(q.state(state)[0], q.tokens(model.lm_head.weight)) for q in heads]
            qs = [table.weight @ vector + (0 if table.bias is None else table.bias) for vector, table in vectors]
            target = score if following is None else 0.9 * naive.value_head(hidden[following - 1]).detach()
            gap = torch.minimum(qs[2][action], qs[3][action]).detach() - naive.value_head(state)[0]
            terms["q"].append(sum((q[action] - target) ** 2 for q in qs[:2]))
            terms["v"].append((0.7 if gap > 0 else 0.3) * gap**2)
            terms["cql"].append(sum(F.cross_entropy(q, action) for q in qs[:2]))
            terms["lm"].append(F.cross_entropy(model.lm_head(state)[0], action) * (0.5 * gap.detach()).exp())
    means = {name: torch.stack(values).mean() for name, values in terms.items()}
    for name, mean in means.items():
        assert history[f"{name}_loss"][0] == pytest.approx(mean.item(), rel=1e-4)
    (means["q"] + means["v"] + 0.1 * means["cql"] + means["lm"]).backward()
    expected = torch.cat([p.grad.flatten() for p in naive.parameters() if p.requires_grad])
    assert_close(tiny.weights(naive) - tiny.weights(module), expected, atol=1e-4, rtol=1e-3)


def test_ilql_targets_move_every_few_optimiser_steps():
    module = tiny.module("ILQL", lr=1e-2, target_interval=3, target_rate=0.25)
    start = module.target_heads[0].token.weight.clone()
    tiny.fit(module, steps=2)
    assert torch.equal(module.target_heads[0].token.weight, start)
    tiny.fit(module, steps=1)
    assert_close(module.target_heads[0].token.weight, start.lerp(module.q_heads[0].token.weight, 0.25))


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_ilql_chooses_the_rewarded_second_reply(family):
    rows = [{"dialogue": ["hi:", "yo", ".and?", reply], "reward": reply == "b"} for reply in "abc"] * 8
    module = tiny.module("ILQL", family, lr=5e-3, target_interval=1, target_rate=0.2, sampling=Sampling(3, top_k=20))
    tiny.fit(module, rows, steps=100, batch_size=6)
    module.export("export")
    loaded, prompts = lit_rl.load("export"), [["hi:", "yo", ".and?"]] * 200
    assert loaded.generate(prompts, guidance=8).count("b") >= 170
    assert loaded.generate(prompts, guidance=0).count("b") < 110


def test_ilql_steers_by_the_values_that_a_small_graph_has():
    """From a, a walk goes to b or c, and then to d or e. Only b, d is good, and the data has each walk once.

    Standardised, the good walk scores √3 and the others -1/√3. The score lands on the stop token, so at b the two
    moves are worth 0.9 · 4/√3 = 2.078 apart. V(b) lies the share τ = 0.7 of the way up that gap, and V(c) at its
    bottom, so at a the moves are worth 0.9 · 0.7 · 2.078 = 1.309 apart. Guidance β multiplies the odds by exp(β · gap).
    """
    rows = [{"prompt": "a", "completion": walk, "reward": walk == "bd"} for walk in ("bd", "be", "cd", "ce")]
    settings = {"gamma": 0.9, "cql_weight": 0, "target_interval": 1, "target_rate": 0.5, "q_head": "mlp"}
    module = tiny.module("ILQL", lr=5e-3, scheduler="linear", sampling=Sampling(2, top_k=2), **settings)
    tiny.fit(module, rows, steps=200)

    def log_odds(prompt, first, second, guidance):
        ids, tokens = torch.tensor([module.tokenizer.encode(prompt)]), module.tokenizer.encode(first + second)
        hidden = module.policy.model.transformer(ids)[0][:, -1]
        steered = module.guide(guidance)(module.policy.model.lm_head(hidden), hidden, ids[:, -1])[0]
        return (steered[tokens[0]] - steered[tokens[1]]).item()

    found = [log_odds("a", "b", "c", 1), log_odds("ab", "d", "e", 1), log_odds("ac", "d", "e", 1)]
    assert found == pytest.approx([1.309, 2.078, 0], abs=0.05)
    assert log_odds("a", "b", "c", 3) == pytest.approx(3 * 1.309, abs=0.15)
    # The chance of b is then 0.787, and that of d after it 0.889.
    assert module.generate(["a"] * 640, guidance=1).count("bd") / 640 == pytest.approx(0.787 * 0.889, abs=0.06)


def test_ilql_sweeps_its_strengths_within_the_logit_mask():
    data = RandomWalksDataModule(3, walks=50)
    module = lit_rl.ILQL(walk_policy(1, 16), tokenizer=walk_tokenizer(), eval_guidance=[0, 1.5], sampling=Sampling(9))
    metrics = tiny.trainer().validate(module, data, verbose=False)[0]
    assert metrics["val/reward"] == metrics["val/guidance_4/reward"]
    assert {"val/guidance_0/reward", "val/guidance_1.5/reward"} < metrics.keys()
    assert len(module.samples) == 3 * len(data.graph.starts)
    for sample in module.samples:
        path = [ord(node) - ord("a") for node in sample["prompt"] + sample["response"]]
        assert data.graph.edges[path[:-1], path[1:]].all()


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
@pytest.mark.parametrize("kind", ["pairs", "labels", "scores"])
def test_a_reward_model_learns_and_its_export_scores_the_same(saved, family, kind):
    good, bad = ([f" {word}{i}" for i in range(7)] for word in ("good", "bad"))
    rows = [{"prompt": p, "chosen": a, "rejected": b} for p, a, b in zip(tiny.PROMPTS, good, bad, strict=True)]
    if kind != "pairs":
        values = {"chosen": 1 if kind == "labels" else 2.5, "rejected": 0}
        rows = [{"prompt": row["prompt"], "completion": row[k], "reward": v} for row in rows for k, v in values.items()]
    module = lit_rl.RewardModel(saved(family), lr=3e-3)
    tiny.fit(module, TextDataModule(rows, batch_size=14, max_length=14), steps=20)
    metrics = validate(module, rows, max_length=14)
    assert (module.objective, metrics["val/accuracy"], metrics["val/auroc"]) == (kind, 1, pytest.approx(1))

    module.export("export")
    scores = module.score(tiny.PROMPTS, good)
    assert_close(torch.tensor(Classifier("export")(tiny.PROMPTS, good)), scores)
    assert_close(lit_rl.load("export").score(tiny.PROMPTS, good), scores)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained("export")
    logit = plain(**transformers.AutoTokenizer.from_pretrained("export")("a", good[0], return_tensors="pt")).logits[
        0, 0
    ]
    assert_close(logit.sigmoid() if kind == "labels" else logit, scores[0], atol=1e-4, rtol=1e-4)


def test_ilql_says_when_it_is_too_early_to_steer():
    module = tiny.module("ILQL", target_interval=2)
    tiny.fit(module)
    with pytest.warns(UserWarning, match="Guidance has no effect before step 2"):
        module.generate(["a"])
