"""Our requests and the stand-in's answers, against vLLM's own classes and routes. This needs only vLLM's source:

pip download vllm --no-deps && unzip vllm-*.whl 'vllm/*.py' -d /tmp/source
LIT_RL_VLLM=/tmp/source/vllm pytest tests/engines/test_protocol.py
"""

import importlib
import importlib.util
import os
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

import lit_rl
from lit_rl.engines.vllm import UNSERVABLE
from tests import tiny

SOURCE = Path(os.environ.get("LIT_RL_VLLM", "")).resolve()
pytestmark = pytest.mark.skipif("LIT_RL_VLLM" not in os.environ, reason="LIT_RL_VLLM does not name vLLM's source")
# For each route: the module that describes it, and the classes of its request and its response.
CLASSES = {
    "/v1/completions": ("openai.completion", "CompletionRequest", "CompletionResponse"),
    "/tokenize": ("serve.tokenize", "TokenizeCompletionRequest", "TokenizeResponse"),
    "/v1/load_lora_adapter": ("serve.lora", "LoadLoRAAdapterRequest", None),
    "/v1/unload_lora_adapter": ("serve.lora", "UnloadLoRAAdapterRequest", None),
}
# The others have no classes. Their handlers must have these words, besides the keys that travel.
WORDS = {"/reset_prefix_cache": ["reset_running_requests"]}
REAL = {f"vllm.entrypoints.{name}.protocol" for name in ("generate.base", "serve.engine")}
REAL |= {f"vllm.entrypoints.{name}.protocol" for name, *_ in CLASSES.values()}
REAL |= {f"vllm.{name}" for name in ("envs", "exceptions", "logprobs", "outputs", "entrypoints.openai.utils")}


class Blank:
    """Whatever is imported from the rest of vLLM, which needs CUDA."""

    def __init__(self, *args, **kwargs):
        pass

    @classmethod
    def __get_pydantic_core_schema__(cls, *_):
        return {"type": "any"}


class ProtocolOnly:
    def find_spec(self, name, *_):
        if name in REAL:
            return importlib.util.spec_from_file_location(name, SOURCE.parent / f"{name.replace('.', '/')}.py")
        return importlib.util.spec_from_loader(name, self, is_package=True) if name.split(".")[0] == "vllm" else None

    def create_module(self, spec):
        def attribute(_, name):
            if name.startswith("__"):
                raise AttributeError(name)
            return importlib.import_module("vllm.envs") if name == "envs" else Blank

        return type("BlankModule", (ModuleType,), {"__getattr__": attribute})(spec.name)

    def exec_module(self, module):
        pass


@pytest.fixture
def exchanges(serve, monkeypatch):
    """All that the conformance check asks, with whole weights and with an adapter."""
    server = serve()
    for lora in (None, {"r": 2}):
        lit_rl.check_engine(
            lit_rl.VLLM(server.url), tiny.model("gpt2"), tokenizer=tiny.tokenizer_for("gpt2"), lora=lora
        )
    monkeypatch.setattr(sys, "meta_path", [ProtocolOnly(), *sys.meta_path])
    yield server.log
    for name in [name for name in sys.modules if name.split(".")[0] == "vllm"]:
        del sys.modules[name]


def test_requests_and_answers_are_vllms(exchanges):
    routers = "".join(file.read_text(encoding="utf-8") for file in SOURCE.glob("entrypoints/**/api_router.py"))
    assert len({route for route, *_ in exchanges}) == 10
    for route, body, answer in exchanges:
        handler = re.search(
            rf'(?s)@router\.{"post" if body or "reset" in route else "get"}\(\s*"{route}".*?(\n\n\n|\Z)', routers
        )
        assert handler, route
        if route in CLASSES:
            home, request, response = CLASSES[route]
            protocol = importlib.import_module(f"vllm.entrypoints.{home}.protocol")
            for name, sent in ((request, body), (response, answer))[: 2 if response else 1]:
                # vLLM accepts unknown keys, so a misspelt one must be looked for.
                parsed = getattr(protocol, name).model_validate(sent, extra="forbid")
                assert parsed.model_dump(exclude_unset=True) == sent
        elif route != "/v1/models":
            assert all(word in handler[0] for word in [*body, *answer, *WORDS.get(route, ())]), route


def test_a_worker_reloads_from_a_path_and_the_flags_exist():
    def source(name):
        return (SOURCE / name).read_text(encoding="utf-8")

    assert re.search(r"def reload_weights\([^)]*weights_path", source("v1/worker/gpu_worker.py"))
    assert all(
        name in source("envs.py")
        for name in ("VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_API_KEY")
    )
    assert all(
        f'"--{flag}"' in source("engine/arg_utils.py")
        for flag in ("logprobs-mode", "generation-config", "enable-lora", "max-lora-rank")
    )
    assert 'f"dtype={self.model_config.dtype}, "' in source("config/vllm.py")
    assert all(f'"vllm:{kind}_tokens"' in source("v1/metrics/loggers.py") for kind in ("prompt", "generation"))
    assert all(f"self.{name}" in source("lora/peft_helper.py") for name in UNSERVABLE)
    assert '"processed_logprobs"' in source("config/model.py")
