"""llama.cpp's server as an `Engine`, for models of the Llama architecture. It needs `pip install gguf`.

    mkdir models && touch models/policy.gguf
    llama-server --models-dir models --no-models-autoload --parallel 48 \\
        --ctx-size 1024 --kv-unified --cache-ram 0 --offline
    python examples/llama_cpp_engine.py

That checks the engine, and then teaches SmolLM2 to go on with digits.
"""

import json
import math
import time
import urllib.request
from pathlib import Path

import gguf
import lightning as L
from safetensors.numpy import load_file

import lit_rl
from lit_rl.datamodules import TextDataModule
from lit_rl.rollouts import Reply

POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The town had", "We waited for", "It was built in", "She counted", "The price is", "He was born in"]


class LlamaCpp(lit_rl.Engine):
    """`models` is the server's --models-dir."""

    concurrency = 48

    def __init__(self, url: str = "http://127.0.0.1:8080", models: str = "models"):
        self.url, self.file = url, Path(models, "policy.gguf")

    def __str__(self):
        return f"llama.cpp at {self.url}"

    def load(self, weights):
        write_gguf(weights, self.file.with_suffix(".part")).replace(self.file)
        if self.status() != "unloaded":
            self.ask("/models/unload", model="policy")
            self.wait_until("unloaded")
        self.ask("/models/load", model="policy")
        self.wait_until("loaded")

    def generate(self, request):
        sampling = request.sampling
        answer = self.ask(
            "/completion",
            model="policy",
            prompt=request.prompt,
            seed=request.seed,
            n_predict=sampling.max_new_tokens,
            temperature=sampling.temperature,
            samplers=["temperature"],
            n_probs=1,
            post_sampling_probs=True,  # or its probabilities would ignore the temperature
        )
        tokens = answer["completion_probabilities"]
        # The server knows only one stop token, so the response is cut here.
        tokens = tokens[: next((i + 1 for i, token in enumerate(tokens) if token["id"] in sampling.stops), None)]
        ids, log_probs = [token["id"] for token in tokens], [math.log(token["prob"]) for token in tokens]
        return Reply(ids, log_probs, ids[-1] in sampling.stops, self.ask("/props?model=policy")["chat_template"])

    def status(self):
        return next(model["status"]["value"] for model in self.ask("/models")["data"] if model["id"] == "policy")

    def wait_until(self, status):
        for _ in range(1200):
            if self.status() == status:
                return
            time.sleep(0.1)
        raise TimeoutError(f"the model is not {status} after two minutes.")

    def ask(self, route, **body):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=120) as response:
            return json.load(response)


def write_gguf(weights, file):
    config = json.loads((weights.folder / "config.json").read_text())
    heads, key_heads, layers = (
        config[f"num_{name}"] for name in ("attention_heads", "key_value_heads", "hidden_layers")
    )
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    # Only ids travel, so any names will do. With the real ones, part of a UTF-8 character would get no log-prob.
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"<{token}>" for token in range(config["vocab_size"])])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(weights.version)  # a text that the server repeats, and so says which weights it has
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for shard in weights.folder.glob("*.safetensors"):
        for name, value in load_file(shard).items():
            if count := {"q_proj": heads, "k_proj": key_heads}.get(name.split(".")[-2]):
                # transformers rotates the two halves of a head together, and llama.cpp neighbouring pairs.
                value = value.reshape(count, 2, -1, value.shape[1]).swapaxes(1, 2).reshape(value.shape)
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def digits(completions):
    return [sum(character.isdigit() for character in text) / max(len(text), 1) for text in completions]


def train(engine, seed=0, callbacks=()):
    L.seed_everything(seed)
    sampling = lit_rl.Sampling(max_new_tokens=4)
    module = lit_rl.GRPO(POLICY, digits, engine=engine, sampling=sampling, group_size=8, kl_coef=0, lr=2e-5)
    settings = {"default_root_dir": "runs/llama_cpp", "enable_checkpointing": False}
    L.Trainer(max_steps=8, callbacks=list(callbacks), **settings).fit(module, TextDataModule(PROMPTS, batch_size=6))


if __name__ == "__main__":
    print(*lit_rl.check_engine(LlamaCpp(), POLICY), sep="\n")
    train(LlamaCpp())
