import importlib.util
import subprocess
import sys

import pytest

# Any CPU claims AVX-512 bf16, and a request for a kernel is printed instead of being sent.
SCRIPT = """
import ctypes, sys, kernels

find = ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda self, name: (lambda: True) if name == "has_avx512bf16_cpu" else find(self, name)
kernels.get_kernel = lambda name, **options: print("fetched", name)
{use}
assert "bitsandbytes" in sys.modules and sys.modules["kernels"] is kernels
"""
LORA = """
import transformers
from lit_rl.models.load import load_model

load_model(transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)), lora={"r": 2})
"""


def output_of(use):
    done = subprocess.run([sys.executable, "-c", SCRIPT.format(use=use)], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


@pytest.mark.skipif(not importlib.util.find_spec("kernels"), reason="without it nothing can be fetched")
def test_lora_does_not_let_bitsandbytes_fetch_code():
    if "fetched" not in output_of("import bitsandbytes"):
        pytest.skip("this bitsandbytes fetches nothing")
    output = output_of(LORA)
    assert "fetched" not in output
    assert "kernels-community" not in output
