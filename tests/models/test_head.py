import pytest
import torch
from torch.testing import assert_close

import lit_rl
from lit_rl.models import head as heads
from lit_rl.models import kernels
from lit_rl.sampling.prepared import PreparedWeights
from tests import tiny

LOSSES = {
    "by token": lambda s: (s[0].exp() * torch.arange(-5, 6) + s[1].square() - 3 * s[2]).sum(),
    "entropy alone": lambda s: s[1].sum(),
    "flat": lambda s: 0 * s[0].sum(),
    "across tokens": lambda s: s[0].mean().exp() * s[2].sum(),
}


class Shapes(torch.utils._python_dispatch.TorchDispatchMode):
    """Notes the shape of every tensor that is made."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen += [tuple(result.shape)] if isinstance(result, torch.Tensor) else []
        return result


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize(
    ("name", "foreseen", "passes"),
    [
        ("by token", None, 2),
        ("entropy alone", None, 2),
        ("by token", "by token", 1),
        ("entropy alone", "entropy alone", 1),
        ("flat", "flat", 1),
        ("by token", "flat", 2),
        ("by token", "entropy alone", 2),
        ("across tokens", "across tokens", 2),
    ],
)
def test_tiles_equal_the_plain_formula(monkeypatch, opaque, name, foreseen, passes):
    monkeypatch.setattr(heads, "CPU_TILE", 4 * 37)
    hidden, weight, bias = inputs = [torch.randn(*shape, requires_grad=True) for shape in ((11, 5), (37, 5), (37,))]
    ref_hidden, ref_weight, actions = torch.randn(11, 5), torch.randn(37, 5), torch.randint(37, (11,))
    head = heads.LinearHead(weight, bias)
    if opaque:
        head = heads.OpaqueHead(lambda x: x @ weight.T + bias, [weight, bias], 37)
    heights = []
    reference = heads.OpaqueHead(lambda x: heights.append(len(x)) or x @ ref_weight.T, [], 37), ref_hidden
    ours = heads.token_stats(head, hidden, actions, 0.7, reference, entropy=True, loss=LOSSES.get(foreseen))

    log_p, log_ref = (
        ((hidden @ weight.T + bias) / 0.7).log_softmax(1),
        (ref_hidden @ ref_weight.T / 0.7).log_softmax(1),
    )
    plain = log_p[range(11), actions], -(log_p.exp() * log_p).sum(1), (log_p.exp() * (log_p - log_ref)).sum(1)
    assert_close(tuple(ours), plain)
    gradients = [torch.autograd.grad(3 * LOSSES[name](scores), inputs) for scores in (ours, plain)]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert heights == [3, 4, 4] * passes


def test_under_autocast_the_weight_is_cast_once_a_pass(monkeypatch):
    monkeypatch.setattr(heads, "CPU_TILE", 4 * 37)
    hidden, weight = inputs = [torch.randn(*shape, requires_grad=True) for shape in ((11, 5), (37, 5))]
    actions = torch.randint(37, (11,))
    with Shapes() as shapes, torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        ours = heads.token_stats(heads.LinearHead(weight), hidden, actions).log_probs
    assert shapes.seen.count((37, 5)) == 1
    plain = (hidden @ weight.T).log_softmax(1)[range(11), actions].sum()
    assert_close(*(torch.autograd.grad(x, inputs) for x in (ours.sum(), plain)), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("algorithm", ["GRPO", "SFT", "ILQL"])
def test_no_tensor_holds_all_the_logits(monkeypatch, algorithm):
    monkeypatch.setattr(heads, "CPU_TILE", 5000)
    module = tiny.module(algorithm, source=tiny.model("gpt2", vocab_size=3001))
    with Shapes() as shapes:
        tiny.fit(module, batch_size=3, accelerator="cpu")
    others = {torch.Size(shape).numel() // 3001 for shape in shapes.seen if 3001 in shape}
    assert others - {32, 63, 64} <= set(range(25))  # weights, or one position of each row


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [("SFT", {}), ("RLOO", {"kl_estimator": "k1"}), ("GRPO", {"kl_estimator": "k3", "update_epochs": 2}), ("GRPO", {})],
)
def test_a_built_in_loss_needs_no_second_pass_and_a_subclass_keeps_its_own(monkeypatch, algorithm, settings):
    monkeypatch.setattr(heads, "CPU_TILE", 1000)
    monkeypatch.setattr(heads, "ACCELERATOR_TILE", 1000)
    passes, losses, run = [], [], heads._Tiles.run
    monkeypatch.setattr(heads._Tiles, "run", lambda *args: passes.append(args) or run(*args))

    class Own(getattr(lit_rl, algorithm)):
        def loss(self, batch):
            losses.append(batch)
            return super().loss(batch)

    counts, weights = [], []
    for cls in (algorithm, Own):
        module = tiny.module(cls, optimizer=tiny.sgd(), **settings)
        updates = sum(tiny.fit(module, steps=2)["updates"])
        counts.append(len(passes) - sum(counts))
        weights.append(tiny.weights(module))
    assert counts[1] - counts[0] == len(losses) == updates
    assert_close(*weights)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_onednn_changes_nothing(monkeypatch, family):
    results = []
    for used in (False, True):
        monkeypatch.setattr(kernels, "MKL_IS_SLOW", used)
        monkeypatch.setattr(kernels, "SMALLEST_PRODUCT", 0)
        module = tiny.module("SFT", family, optimizer=tiny.sgd())
        tiny.fit(module, accelerator="cpu")
        results.append(tiny.weights(module))
    assert_close(*results)


@pytest.mark.parametrize("rows", [1, 4, 64, 65])
def test_a_product_in_parts_is_the_plain_one(monkeypatch, rows):
    monkeypatch.setattr(kernels, "MKL_IS_SLOW", False)
    x, weight = torch.randn(rows, 8), torch.randn(5000, 8)
    assert_close(kernels.product(x, weight), x @ weight.T)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"dtype": "bf16", "lora": {"r": 2}}),
        ("llama", {"lora": {"r": 2, "target_modules": ["lm_head"]}}),
        ("granite", {}),
        ("granite", {"dtype": "bf16", "lora": {"r": 2}}),
    ],
)
def test_logits_are_not_rounded_to_bf16_in_training_or_in_sampling(family, settings):
    policy = tiny.module("SFT", family, **settings).policy
    weight, scale = policy.core.lm_head.weight, getattr(policy.core.config, "logits_scaling", 1)
    hidden, actions = (30 * torch.randn(9, 32)).bfloat16().float().requires_grad_(), torch.arange(9)
    exact = hidden.double() @ weight.bfloat16().double().T / scale
    assert (exact - exact.bfloat16()).abs().max() > 0.05
    with torch.autocast("cpu", torch.bfloat16):
        found = heads.token_stats(policy.head, hidden, actions).log_probs
        for room in (None, 0):
            with torch.no_grad(), (prepared := PreparedWeights(policy, room)).installed():
                assert_close(prepared.head(hidden), exact.float(), atol=1e-4, rtol=0)
    expected = exact.log_softmax(1)[actions, actions].float()
    assert_close(found, expected, atol=1e-4, rtol=0)
    wanted = [x for x in (hidden, weight) if x.requires_grad]
    for ours, plain in zip(*(torch.autograd.grad(x.sum(), wanted) for x in (found, expected)), strict=True):
        assert (ours - plain).norm() < 0.01 * plain.norm()
