import pytest
import torch

from lit_rl.comparison import likelihood
from lit_rl.comparison.likelihood import kl_from, losses_on, traces_of
from tests import tiny


@pytest.mark.parametrize(("family", "sampling"), [("gpt2", {"temperature": 0}), ("t5", {"top_k": 2})])
@torch.no_grad()
def test_kl_is_the_exact_one_however_the_responses_were_chosen(family, sampling, monkeypatch):
    monkeypatch.setattr(likelihood, "DRAWS", 4096)
    monkeypatch.setattr(likelihood, "CPU_TILE", 256)
    b = tiny.module("SFT", family, eval_sampling=sampling, micro_batch_size=2)
    a = tiny.module("SFT", family, tiny.model(family, seed=1), eval_sampling=sampling)
    a.codec = a.codec.framed(prompt_template="q: {prompt}")
    ours, theirs = (module.source.for_evaluation(module.as_prompts(tiny.PROMPTS)) for module in (b, a))
    traces, exact = traces_of(b, ours), []
    for (prompt, reply), other in zip(tiny.unpadded(ours), theirs.prompt_lists(), strict=True):
        logits = tiny.plain_logits(b.policy.model, prompt, reply), tiny.plain_logits(a.policy.model, other, reply)
        log_b, log_a = ((x / (b.eval_sampling.temperature or 1)).log_softmax(1) for x in logits)
        exact.append(float((log_b.exp() * (log_b - log_a)).sum()))
    assert kl_from(a, theirs, traces) == pytest.approx(exact, rel=0.03)
    assert kl_from(b, ours, traces) == [0] * len(exact)


@torch.no_grad()
def test_a_long_text_is_read_in_parts_and_without_the_framing(monkeypatch):
    monkeypatch.setattr(likelihood, "WINDOW", 4)
    module = tiny.module("SFT", "llama")
    module.codec = module.codec.framed(prompt_template="q: {prompt}")

    def loss(text):
        ids = module.tokenizer.encode(text, add_special_tokens=False)
        return -float(tiny.plain_log_probs(module.policy.model, [tiny.BOS], ids).sum())

    expected = [(pytest.approx(loss("so")), 2), (pytest.approx(loss("the ") + loss("cat")), 7)]
    assert losses_on(module, ["so", "the cat"]) == expected
