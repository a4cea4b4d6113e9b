import pytest
import torch
from torch.testing import assert_close

from lit_rl.models import head as heads
from lit_rl.models import kernels
from tests import tiny


@pytest.mark.parametrize("opaque", [False, True])
def test_tiles_equal_the_plain_formula(monkeypatch, opaque):
    for name, size in (("CPU_TILE", 40), ("TILE_ROWS", 4), ("ACCELERATOR_TILE", 4 * 37 * 3)):
        monkeypatch.setattr(heads, name, size)
    hidden, weight, bias = inputs = [torch.randn(*shape, requires_grad=True) for shape in ((11, 5), (37, 5), (37,))]
    ref_hidden, ref_weight, actions = torch.randn(11, 5), torch.randn(37, 5), torch.randint(37, (11,))
    head = heads.LinearHead(weight, bias)
    if opaque:
        head = heads.OpaqueHead(lambda x: x @ weight.T + bias, [weight, bias], 37)
    ours = heads.score_tokens(head, hidden, actions, 0.7, (heads.LinearHead(ref_weight), ref_hidden), entropy=True)

    log_p, log_ref = (
        ((hidden @ weight.T + bias) / 0.7).log_softmax(1),
        (ref_hidden @ ref_weight.T / 0.7).log_softmax(1),
    )
    plain = log_p[range(11), actions], -(log_p.exp() * log_p).sum(1), (log_p.exp() * (log_p - log_ref)).sum(1)
    assert_close(tuple(ours), plain)
    slopes = list(torch.randn(3, 11))
    assert_close(
        torch.autograd.grad(ours, inputs, slopes), torch.autograd.grad(plain, inputs, slopes), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("algorithm", ["GRPO", "SFT", "ILQL"])
def test_no_tensor_holds_all_the_logits(monkeypatch, algorithm):
    monkeypatch.setattr(heads, "CPU_TILE", 5000)
    module = tiny.module(algorithm, source=tiny.model("gpt2", vocab_size=3001))
    shapes = set()

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            shapes.update([tuple(result.shape)] if isinstance(result, torch.Tensor) else [])
            return result

    with Watch():
        tiny.fit(module, batch_size=3, accelerator="cpu")
    others = {torch.Size(shape).numel() // 3001 for shape in shapes if 3001 in shape}
    assert others - {32, 63, 64} <= set(range(25))  # weights, or one position of each row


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
