"""The client of a running vLLM server. It follows the protocol of vLLM 0.36, and does not need vLLM installed."""

import copy
import json
import os
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, ClassVar
from urllib.parse import urlsplit

from lit_rl.errors import UsageError, require, require_at_least, require_positive
from lit_rl.models.load import resolve_dtype
from lit_rl.rollouts.engine import VERSION_PREFIX, Engine, Reply, Request, Weights
from lit_rl.user_code import start

KEY_VARIABLE = "VLLM_API_KEY"
# What opens the routes that a server does not have by default.
CLOSED_ROUTES = {
    "/weight_info": "Start it with VLLM_SERVER_DEV_MODE=1.",
    "/v1/load_lora_adapter": "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora.",
}
# Whatever a request leaves out would follow the server's own settings.
NEUTRAL = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
# Settings of peft's LoraConfig that vLLM refuses, and the values of `init_lora_weights` that it takes.
UNSERVABLE = ["use_dora", "use_bdlora", "use_qalora", "modules_to_save", "lora_bias"]
UNSERVABLE += ["alora_invocation_tokens", "layer_replication"]
PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica")
BUSY = (408, 429)  # HTTP statuses that ask for another try
LOOKS = 4  # at a server's progress, within one `timeout`
TOKEN_COUNTERS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\b.*", re.MULTILINE)


class VLLM(Engine):
    """Samples from vLLM servers. A key, if they need one, is read from the environment variable VLLM_API_KEY.

    Args:
        url: Such as "http://127.0.0.1:8000", or a list of them. A server works for one run at a time.
        folder: Where to write the weights, which the servers must see under the same path. By default the Trainer's
            `default_root_dir`.
        dtype: The type in which to write whole weights; by default the server's own.
        timeout: The seconds for which a server may make no progress. A request waits for as long as it makes some.
        retries: Further tries after a failure, before the run is saved and stopped.
        pause: Seconds before the first retry. It doubles each time, up to a minute.
        concurrency: The most requests that one rank has under way.
        tolerance: How far the server's log-probs may be from the policy's at start-up, in nats per token.
    """

    features = frozenset({"top_k", "top_p", "min_new_tokens", "stop_strings", "lora"})
    max_stop_strings = 4
    mends: ClassVar[Mapping[str, str]] = {
        "model": "Start it as `vllm serve POLICY`, or for an adapter with its base model.",
        "tokenizer": "Start it with --tokenizer and the policy's.",
        "log_probs": "Start it with --logprobs-mode processed_logprobs.",
        "context": "Start it with a larger --max-model-len.",
    }

    def __init__(
        self,
        url: str | list[str],
        *,
        folder: str | None = None,
        dtype: str | None = None,
        timeout: float = 600.0,
        retries: int = Engine.retries,
        pause: float = Engine.pause,
        concurrency: int = 256,
        tolerance: float = Engine.tolerance,
    ) -> None:
        require_at_least(0, retries=retries, pause=pause)
        require_positive(timeout=timeout, concurrency=concurrency, tolerance=tolerance)
        resolve_dtype(dtype)
        self.urls = list(dict.fromkeys(map(_root, [url] if isinstance(url, str) else url)))
        require(self.urls, "VLLM needs the URL of at least one server.")
        self.folder, self.dtype, self.timeout = folder, dtype, timeout
        self.retries, self.pause, self.concurrency, self.tolerance = retries, pause, concurrency, tolerance
        self._under_way: set[Future[Any]] = set()
        self._answered = 0.0  # when the server last finished a sample of ours

    def __str__(self) -> str:
        return f"vLLM at {', '.join(self.urls)}"

    def replicas(self) -> list["VLLM"]:
        copies = [copy.copy(self) for _ in self.urls]
        for replica, url in zip(copies, self.urls, strict=True):
            replica.urls, replica._under_way = [url], set()
        return copies

    def load(self, weights: Weights) -> None:
        if weights.adapter:
            self._load_adapter(weights)
        elif self._ask("/weight_info")["weight_version"] != weights.version:
            self._ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(weights.folder)}})
            if not self._ask("/reset_prefix_cache?reset_running_requests=true", {})["success"]:
                raise RuntimeError("it could not clear its prefix cache.")
            # Last, so that a server which has this version's name has all that it stands for.
            self._ask("/update_weight_version", {"new_version": weights.version})

    def _load_adapter(self, weights: Weights) -> None:
        """Each version is an adapter of its own, which a server that has been restarted does not know."""
        names = [model["id"] for model in self._ask("/v1/models")["data"]]
        if weights.version not in names:
            adapter = {"lora_name": weights.version, "lora_path": str(weights.folder), "load_inplace": True}
            self._ask("/v1/load_lora_adapter", adapter, answers=False)
        for name in names:
            if name.startswith(VERSION_PREFIX) and name != weights.version:
                self._ask("/v1/unload_lora_adapter", {"lora_name": name}, answers=False)

    def generate(self, request: Request) -> Reply:
        sampling, weights = request.sampling, request.weights
        body = NEUTRAL | {
            "model": weights.version if weights.adapter else None,
            "prompt": request.prompt,  # one for each request, as a batch of prompts would share one seed
            "seed": request.seed,
            "max_tokens": sampling.max_new_tokens,
            "min_tokens": sampling.min_new_tokens,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or 0,
            "top_p": sampling.top_p,
            "stop": [stop for stop in sampling.stops if isinstance(stop, str)],
            "stop_token_ids": [stop for stop in sampling.stops if isinstance(stop, int)],
            "ignore_eos": True,  # The stop ids are all that ends a response.
            "skip_special_tokens": False,
            "watermarking": False,
            "logprobs": 0,
            "return_token_ids": True,
            "return_weight_versions": True,
        }
        answer = self._ask("/v1/completions", body)
        choice, self._answered = answer["choices"][0], time.monotonic()
        if choice["finish_reason"] not in ("stop", "length"):
            raise RuntimeError(f"a request ended with {choice['finish_reason']!r}.")
        require(
            choice["finish_reason"] == "stop" or len(choice["token_ids"]) >= sampling.max_new_tokens,
            f"It cut a response at {len(choice['token_ids'])} of {sampling.max_new_tokens} tokens. "
            f"{self.mends['context']} Add --generation-config vllm, so that the model's own limit does not apply.",
        )
        if weights.adapter:
            version = answer["model"]
        else:
            require("weight_versions" in choice, "It does not say which weights made a sample. Use vLLM 0.36 or later.")
            version = " and ".join(span["version"] for span in choice["weight_versions"] or ()) or None
        log_probs = (choice["logprobs"] or {}).get("token_logprobs", [])
        return Reply(choice["token_ids"], log_probs, choice["finish_reason"] == "stop", version)

    def tokenize(self, text: str) -> list[int]:
        return self._ask("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]

    def context(self) -> int:
        return self._ask("/tokenize", {"prompt": "a", "add_special_tokens": False})["max_model_len"]

    def served_dtype(self) -> str | None:
        response = self._send("/server_info")
        if response.status_code == 404:  # A server for adapters does not have this route.
            return None
        found = re.search(r"\bdtype=torch\.(\w+)", self._text("/server_info", response))
        return found[1] if found else None

    def unservable(self, adapter: Mapping[str, Any]) -> list[str]:
        faults = {name: adapter.get(name) for name in UNSERVABLE}
        faults["bias"] = adapter.get("bias", "none") != "none"
        faults["init_lora_weights"] = str(adapter.get("init_lora_weights", True)).lower() not in PLAIN_STARTS
        return [name for name, fault in faults.items() if fault]

    def interrupt(self) -> None:
        for request in self._under_way.copy():
            request.cancel()

    def _ask(self, route: str, body: dict[str, Any] | None = None, answers: bool = True) -> Any:
        text = self._text(route, self._send(route, body))
        return json.loads(text) if answers and text else None

    def _send(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body`, or GET. Time in the server's queue does not count against the `timeout`."""
        with self._request(route, body) as request:
            progressed, counted = time.monotonic(), None
            while time.monotonic() < max(progressed, self._answered) + self.timeout:
                with suppress(TimeoutError):
                    return request.result(self.timeout / LOOKS)
                if counters := self._token_counters():
                    progressed = progressed if counted in (None, counters) else time.monotonic()
                    counted = counters
        raise TimeoutError(f"{route} gave no answer within the `timeout`: {self.timeout:g} seconds without progress.")

    def _token_counters(self) -> list[str]:
        """They move while the server works, for any rank and on responses that are far from their end."""
        with self._request("/metrics") as request, suppress(TimeoutError):
            return TOKEN_COUNTERS.findall(request.result(self.timeout / LOOKS).text)
        return []

    @contextmanager
    def _request(self, route: str, body: dict[str, Any] | None = None) -> Iterator[Future[Any]]:
        """It runs on the event loop, where it can be cut off at any point."""
        method, headers = "GET" if body is None else "POST", {"Authorization": f"Bearer {_key()}"} if _key() else {}
        request = start(_client(os.getpid()).request(method, self.urls[0] + route, json=body, headers=headers))
        self._under_way.add(request)
        try:
            yield request
        finally:
            request.cancel()
            self._under_way.discard(request)

    def _text(self, route: str, response: Any) -> str:
        """An answer's text. A refusal that no retry can mend is a `UsageError`."""
        status, text = response.status_code, response.text
        if status == 200:
            return text
        require(status not in (401, 403), f"It answers HTTP {status}. Set {KEY_VARIABLE} to its key.")
        own = '"error"' in text  # vLLM's own errors have that key.
        if status == 404 and route in CLOSED_ROUTES and not own:
            raise UsageError(f"It has no route {route}. {CLOSED_ROUTES[route]}")
        message = f"{route} answered HTTP {status}: {(text.replace(_key(), '***') if _key() else text)[:500]}"
        require("max_lora_rank" not in text, f"{message} Start it with a larger --max-lora-rank.")
        if route in ("/collective_rpc", "/v1/load_lora_adapter"):
            message += f" The server must be able to read the engine's `folder`. {self.mends['model']}"
        forgot_adapter = status == 404 and own and route in ("/v1/completions", "/v1/unload_lora_adapter")
        require(status >= 500 or status in BUSY or forgot_adapter, message)
        raise RuntimeError(message)


def _key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    require(key.isascii() and key.isprintable(), f"{KEY_VARIABLE} has characters that a key cannot have.")
    return key


@cache
def _client(process: int) -> Any:
    """Keeps its connections. It follows no redirect or proxy, so a key goes to the named server alone."""
    import httpx2  # httpx's own pool takes seconds to share out 256 connections.

    # vLLM closes a connection after five idle seconds, so ours must expire sooner.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=3)
    trusted = ssl.create_default_context()
    return httpx2.AsyncClient(follow_redirects=False, trust_env=False, verify=trusted, timeout=None, limits=limits)


def _root(url: str) -> str:
    """Without the /v1 that OpenAI's clients want."""
    require("@" not in url and "?" not in url, f"Give the server's URL without a key. Put that in {KEY_VARIABLE}.")
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    require(usable, f"{url!r} is not the URL of a server. Give one such as http://127.0.0.1:8000.")
    return url.rstrip("/").removesuffix("/v1")
