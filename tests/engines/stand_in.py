"""A stand-in for vLLM's server: the routes that lit_rl uses, over real HTTP, on a model in plain transformers."""

import copy
import json
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers
from safetensors.torch import load_file

WEIGHT_ROUTES = ("/collective_rpc", "/reset_prefix_cache", "/update_weight_version", "/weight_info", "/server_info")
LORA_ROUTES = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")


class Refused(Exception):
    """Its arguments are an HTTP status and a message."""


class StandIn:
    """`before(route, body)` may sleep or raise `Refused`, and `after(route, answer)` may spoil an answer."""

    def __init__(self, model, tokenizer, port=0, mode="processed_logprobs", closed=(), key=None):
        self.first, self.tokenizer, self.mode, self.closed, self.key = model, tokenizer, mode, closed, key
        self.port, self.lock, self.log, self.connections = port, threading.Lock(), [], []
        self.context, self.tokens = 512, 0
        self.before = self.after = lambda *_: None
        self.start()

    def start(self):
        """As a new process would: with its first weights, and no adapter."""
        self.model, self.version, self.adapters = copy.deepcopy(self.first).eval(), "default", {}
        self.http = Server(("127.0.0.1", self.port), Handler)
        self.http.stand_in, self.port = self, self.http.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self.http.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.http.shutdown()
        self.http.server_close()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def asked(self, route):
        return [body for path, body, _ in self.log if path == route]

    def answer(self, route, body, authorization):
        if self.key and route.startswith("/v1") and authorization != f"Bearer {self.key}":
            return 401, {"error": "Unauthorized"}
        if route in self.closed:
            return 404, {"detail": "Not Found"}
        if route == "/metrics":
            return 200, f'vllm:generation_tokens_total{{engine="0"}} {self.tokens}.0\n'
        try:
            self.before(route, body)
            with self.lock, torch.no_grad():
                answer = getattr(self, route.rpartition("/")[2])(**body)
        except Exception as error:
            status, message = error.args if isinstance(error, Refused) else (500, repr(error))
            return status, {"error": {"message": message, "type": "Error", "param": None, "code": status}}
        self.log.append((route, body, answer))
        self.after(route, answer)
        return 200, answer

    def models(self):
        return {"object": "list", "data": [{"id": name, "object": "model"} for name in ("tiny", *self.adapters)]}

    def tokenize(self, prompt, add_special_tokens=True):
        ids = self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        return {"count": len(ids), "max_model_len": self.context, "tokens": ids}

    def server_info(self):
        return {"vllm_config": f"model='tiny', dtype={self.model.dtype}, kv_cache_dtype=auto"}

    def weight_info(self):
        return {"weight_version": self.version}

    def collective_rpc(self, method, kwargs):
        assert method == "reload_weights"
        missing, unexpected = self.model.load_state_dict(
            load_file(f"{kwargs['weights_path']}/model.safetensors"), False
        )
        assert not unexpected and set(missing) <= {"lm_head.weight"}
        return {"results": [None]}

    def reset_prefix_cache(self):
        return {"success": True}

    def update_weight_version(self, new_version):
        self.version = new_version
        return {"success": True, "new_version": new_version}

    def load_lora_adapter(self, lora_name, lora_path, load_inplace=False):
        from peft import PeftModel

        assert load_inplace or lora_name not in self.adapters
        self.adapters[lora_name] = PeftModel.from_pretrained(copy.deepcopy(self.model), lora_path).merge_and_unload()
        return f"Success: LoRA adapter '{lora_name}' added successfully."

    def unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]
        return f"Success: LoRA adapter '{lora_name}' removed successfully."

    def completions(self, model, prompt, seed, max_tokens, min_tokens, temperature, stop, stop_token_ids, **others):
        if model is not None and model not in self.adapters:
            raise Refused(404, f"The model `{model}` does not exist.")
        network, generator = self.adapters.get(model, self.model), torch.Generator().manual_seed(seed)
        ids, log_probs, reason = [], [], "length"
        while len(ids) < min(max_tokens, self.context - len(prompt)) and reason == "length":
            raw = network(torch.tensor([prompt + ids]), use_cache=False).logits[0, -1]
            scores = raw / (temperature or 1)
            if len(ids) < min_tokens:
                scores[stop_token_ids] = -torch.inf
            scores = transformers.TopKLogitsWarper(others["top_k"] or len(raw))(None, scores[None])
            scores = (transformers.TopPLogitsWarper(others["top_p"])(None, scores) if others["top_p"] < 1 else scores)[
                0
            ]
            ids.append(
                int(torch.multinomial(scores.softmax(0), 1, generator=generator) if temperature else scores.argmax())
            )
            reported = scores if self.mode.startswith("processed") else raw
            log_probs.append(float((reported if self.mode.endswith("logits") else reported.log_softmax(0))[ids[-1]]))
            if ids[-1] in stop_token_ids or any(string in self.tokenizer.decode(ids[min_tokens:]) for string in stop):
                reason = "stop"
        choice = {
            "index": 0,
            "text": "",
            "logprobs": {"token_logprobs": log_probs},
            "finish_reason": reason,
            "token_ids": ids,
            "weight_versions": [{"version": self.version, "start": 0, "end": len(ids)}],
        }
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids), "total_tokens": len(prompt + ids)}
        return {
            "id": "cmpl-0",
            "created": int(time.time()),
            "model": model or "tiny",
            "choices": [choice],
            "usage": usage,
        }


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, *_):
        """A client that has hung up is no news."""


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def setup(self):
        super().setup()
        self.server.stand_in.connections.append(self.connection)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        status, answer = self.server.stand_in.answer(self.path.partition("?")[0], body, self.headers["Authorization"])
        data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        if status == 307:
            self.send_header("Location", answer["error"]["message"])
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *_):
        pass
