"""Training through the stand-in server, and all that a server can do wrong."""

import math
import threading
from pathlib import Path

import lightning as L
import pytest
import torch

import lit_rl
from lit_rl import VLLM, EngineError, Observation, Sampling, UsageError
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.datamodules import TextDataModule
from lit_rl.engines import vllm
from tests import tiny
from tests.engines.stand_in import LORA_ROUTES, WEIGHT_ROUTES, Refused

SHORT = Sampling(max_new_tokens=3, temperature=0.7)
LORA = {"r": 2}
pytestmark = pytest.mark.filterwarnings("ignore:vLLM at")


def through(*servers, algorithm="GRPO", client=None, **settings):
    engine = VLLM([server.url for server in servers], **{"pause": 0.01, "retries": 2} | (client or {}))
    return tiny.module(algorithm, engine=engine, **{"sampling": SHORT, "group_size": 2, "lr": 0.02} | settings)


def fit(module, steps=2, **settings):
    return tiny.fit(module, steps=steps, batch_size=2, **settings)


class At(L.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            self.action()


@pytest.mark.parametrize(("algorithm", "lora"), [("PPO", None), ("GRPO", LORA)])
def test_each_rollout_comes_from_the_weights_of_its_step(serve, algorithm, lora):
    server = serve()
    history = fit(through(server, algorithm=algorithm, lora=lora), steps=3)
    assert history["kl"][-1] > 1e-3  # The policy has moved by far more than the gap.
    assert max(history["sampler_gap"]) < 1e-5
    assert history["lag"] == history["capped"] == [0, 0, 0]
    assert (len(server.adapters), len(server.asked("/collective_rpc"))) == ((1, 0) if lora else (0, 4))
    assert not list(Path().glob("lit_rl-*"))


def test_two_servers_share_the_episodes_and_change_nothing(serve):
    class Twice:
        def step(self, reply):
            return Observation(" no", reward=len(set(reply)))

    one, first, second = serve(), serve(), serve()
    modules = [
        through(*servers, environment=Twice, max_turns=2, max_episode_tokens=8) for servers in ([one], [first, second])
    ]
    alone, shared = map(fit, modules)
    assert alone.samples == shared.samples and alone["turns"] == [2, 2] and max(alone["sampler_gap"]) < 1e-5
    assert len(first.asked("/v1/completions")) == len(second.asked("/v1/completions"))
    assert 2 in {body["max_tokens"] for body in one.asked("/v1/completions")}  # what 3 tokens and " no" leave of 8


def test_validation_has_the_current_weights_and_generate_needs_no_server(serve):
    server = serve()
    module = through(server, max_lag=1, eval_sampling={"temperature": 0})
    fit(module, data=TextDataModule(tiny.PROMPTS, validation=tiny.PROMPTS[:3], batch_size=2), val_check_interval=2)
    assert [body["temperature"] for body in server.asked("/v1/completions")[-3:]] == [0, 0, 0]
    assert torch.equal(tiny.weights(server.model), tiny.weights(module))
    server.stop()
    assert module.generate(tiny.PROMPTS[:3]) == [sample["response"] for sample in module.samples]


@pytest.mark.parametrize("settings", [{"lora": LORA}, {"max_lag": 1}])
def test_a_restart_loses_no_step_and_changes_no_sample(serve, settings):
    steady = through(serve(), **settings)
    expected = fit(steady)
    server, count = serve(), iter(range(1000))

    def restart(route, _):
        """In the middle of the second rollout, and so quickly that no request fails."""
        if route == "/v1/completions" and next(count) == 11:
            with server.lock:
                server.model, server.version, server.adapters = tiny.model("gpt2"), "default", {}

    server.before = restart
    torch.manual_seed(0)
    module = through(server, **settings)
    with pytest.warns(UserWarning, match="Retry 1 of 2.*('default'|does not exist)"):
        assert fit(module).samples == expected.samples
    assert torch.equal(tiny.weights(module), tiny.weights(steady))


def test_a_server_that_is_down_for_a_while_is_waited_for(serve):
    server = serve()

    def go_down():
        server.stop()
        threading.Timer(0.2, server.start).start()

    with pytest.warns(UserWarning, match="ConnectError"):
        history = fit(through(server, client={"retries": 20}), callbacks=[At(1, go_down)])
    assert len(history.samples) == 2 and max(history["sampler_gap"]) < 1e-5


def spoil(change):
    return lambda server: setattr(server, "after", lambda route, a: "choices" in a and change(a["choices"][0]))


def refuse(server):
    def before(*_):
        raise Refused(500, "out of memory, for the key secret-key")

    server.before = before


def dawdle(server):
    server.before = lambda route, _: route == "/v1/completions" and threading.Event().wait(5)


FAULTS = {
    "ConnectError": lambda server: server.stop(),
    "HTTP 500.*out of memory": refuse,
    "no answer within the `timeout`": dawdle,
    r"\d tokens but \d log-probs": spoil(lambda choice: choice["logprobs"]["token_logprobs"].pop()),
    "came from the weights 'lit.* and default'": spoil(lambda c: c["weight_versions"].append({"version": "default"})),
    "ended with 'abort'": spoil(lambda choice: choice.update(finish_reason="abort")),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_lasting_failure_saves_the_run_and_names_the_server(serve, cause, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret-key")
    server = serve(key="secret-key")
    module = through(server, client={"retries": 1, "tolerance": math.inf}, kl_coef=0)

    def fail():
        module.engine.timeout = 0.2 if "timeout" in cause else 60
        FAULTS[cause](server)

    with pytest.raises(EngineError, match=f"(?s){server.url} failed, with 1 .*{cause}.*Step 1 is saved") as caught:
        fit(module, callbacks=[At(1, fail), SafeCheckpoint()])
    (checkpoint,) = Path().rglob("last.ckpt")
    assert "secret-key" not in str(caught.value) and b"secret-key" not in checkpoint.read_bytes()
    assert torch.equal(tiny.weights(lit_rl.load(checkpoint)), tiny.weights(module))


@pytest.mark.parametrize(
    ("server", "settings", "message"),
    [
        ({"mode": "raw_logprobs"}, {}, "ignore the temperature.*--logprobs-mode processed_logprobs"),
        ({"mode": "processed_logits"}, {}, "--logprobs-mode processed_logprobs"),
        ({"tokenizer": tiny.tokenizer(symbols=[*tiny.SYMBOLS[:4], *tiny.SYMBOLS[:3:-1]])}, {}, "--tokenizer"),
        ({"model": tiny.model("llama")}, {}, "vllm serve POLICY"),
        ({"model": tiny.model("gpt2", initializer_range=0.3)}, {"lora": LORA}, "not serve the policy.*vllm serve"),
        ({"closed": WEIGHT_ROUTES}, {}, "VLLM_SERVER_DEV_MODE=1"),
        ({"closed": LORA_ROUTES}, {"lora": LORA}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"key": "unknown"}, {}, "Set VLLM_API_KEY"),
        ({}, {"sampling": Sampling(exploration=0.1)}, "with exploration.*`sampling`"),
        ({}, {"eval_sampling": {"num_beams": 2}}, "with num_beams.*`eval_sampling`"),
        ({}, {"lora": LORA | {"use_dora": True}}, "cannot serve an adapter with use_dora=True"),
        ({}, {"lora": LORA | {"init_lora_weights": "pissa"}}, "init_lora_weights='pissa'"),
        ({}, {"lora": LORA | {"modules_to_save": ["ln_f"]}}, "modules_to_save"),
        ({}, {"sampling": Sampling(stop=["ab", "bc", "cd", "de", "ef"])}, "at most 4 stop strings"),
        ({}, {"family": "t5"}, "decoder-only"),
    ],
)
def test_the_wrong_server_or_setting_is_refused_before_training(serve, server, settings, message):
    module = through(serve(**server), **settings)
    with pytest.raises(UsageError, match=f"(?s){message}"):
        fit(module)
    assert module.global_step == 0 and type(module.source).__name__ == "RolloutSource"


def test_log_probs_above_zero_end_a_run_at_any_step(serve):
    server = serve()
    five = spoil(lambda choice: choice["logprobs"].update(token_logprobs=[5.0] * len(choice["token_ids"])))
    with pytest.raises(EngineError, match="(?s)above 0.*Step 1 is saved"):
        fit(through(server), callbacks=[At(1, lambda: five(server)), SafeCheckpoint()])


def test_a_server_that_stops_following_in_mid_run_ends_it(serve):
    server = serve()
    with pytest.raises(EngineError, match="(?s)no longer follows the policy.*Step 2 is saved"):
        fit(through(server, lr=0.05), steps=9, callbacks=[At(1, lambda: keeps_its_own(server)), SafeCheckpoint()])


def keeps_its_own(server):
    server.collective_rpc = lambda **_: {}


def keeps_the_first_that_it_gets(server):
    server.after = lambda route, _: route == "/collective_rpc" and keeps_its_own(server)


def doubles_adapters(server):
    def before(route, body):
        if route == "/v1/load_lora_adapter":
            file = Path(body["lora_path"], "adapter_config.json")
            file.write_text(file.read_text().replace('"lora_alpha": 8', '"lora_alpha": 16'))

    server.before = before


@pytest.mark.parametrize(
    ("fault", "lora"), [(keeps_its_own, None), (keeps_the_first_that_it_gets, None), (doubles_adapters, LORA)]
)
def test_a_server_that_is_right_only_until_the_weights_move_is_refused(serve, fault, lora):
    fault(server := serve())
    module = through(server, lora=lora)
    before = tiny.weights(module)
    with pytest.raises(UsageError, match="does not sample from them"):
        fit(module)
    assert torch.equal(tiny.weights(module), before)


@pytest.mark.parametrize("lora", [None, LORA])
def test_a_server_in_bf16_is_accepted(serve, lora):
    assert fit(through(serve(tiny.model("gpt2").bfloat16()), lora=lora), steps=1)["sampler_gap"][0] > 1e-4


@pytest.mark.parametrize(
    "url", ["127.0.0.1:8000", "http://", "http://127.0.0.1:port", [], "http://me:secret@127.0.0.1"]
)
def test_a_bad_url_is_refused_and_a_key_in_it_is_not_repeated(url):
    with pytest.raises(UsageError, match="URL") as caught:
        VLLM(url)
    assert "secret" not in str(caught.value)


def test_a_connection_is_kept(serve):
    server = serve()
    engine = VLLM(server.url)
    assert [engine.tokenize(text) for text in "abc"] == [server.tokenize(text)["tokens"] for text in "abc"]
    assert len(server.connections) == 1


def test_the_key_follows_no_redirect_and_no_proxy(serve, monkeypatch):
    server, other = serve(), serve()
    for name, value in {"VLLM_API_KEY": "secret-key", "http_proxy": other.url, "no_proxy": ""}.items():
        monkeypatch.setenv(name, value)
    vllm._client.cache_clear()

    def redirect(*_):
        raise Refused(307, f"{other.url}/tokenize")

    server.before = redirect
    with pytest.raises(Exception, match="HTTP 307"):
        VLLM(server.url).tokenize("a")
    assert not other.connections


def test_an_interrupt_does_not_wait_for_a_server_that_hangs(serve):
    server, hanging, released = serve(), threading.Event(), threading.Event()

    def hang(route, _):
        if route == "/v1/completions" and server.version.endswith("-2"):
            hanging.set()
            released.wait(60)

    def interrupt():
        assert hanging.wait(60)
        raise KeyboardInterrupt

    server.before = hang
    with pytest.raises(SystemExit):
        fit(through(server, max_lag=1), steps=9, callbacks=[At(2, interrupt)])
    assert not any(
        a["choices"][0]["weight_versions"][0]["version"].endswith("-2") for *_, a in server.log if "choices" in a
    )
    released.set()


def test_from_the_command_line(serve, cli, saved, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret-key")
    server = serve(key="secret-key")
    Path("prompts.txt").write_text("a\nso\n")
    model = ["--model", "RLOO", "--model.policy", saved("gpt2"), "--model.reward", "tests.tiny.vowels"]
    engine = ["--model.engine", "VLLM", "--model.engine.url", f"{server.url}/v1", "--model.max_lag", 1]
    small = ["--model.sampling.max_new_tokens", 2, "--model.group_size", 2, "--trainer.max_steps", 2]
    cli("fit", *model, *engine, *small, "--data.train", "prompts.txt", "--trainer.default_root_dir", "run")
    cli("fit", "--ckpt_path", "run", "--trainer.max_steps", 3)
    assert len(server.asked("/collective_rpc")) >= 2 and "train/lag" in Path("run/metrics.csv").read_text()
    assert not any(b"secret-key" in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())


def test_the_client_passes_the_conformance_check(serve):
    found = lit_rl.check_engine(VLLM(serve().url), tiny.model("gpt2"), tokenizer=tiny.tokenizer_for("gpt2"), lora=LORA)
    assert "top_p is obeyed" in " ".join(found) and "New weights take effect." in found


def test_the_conformance_check_finds_weights_that_are_named_and_not_loaded(serve):
    server = serve()
    server.collective_rpc = lambda **_: {}
    with pytest.raises(UsageError, match="does not sample from them"):
        lit_rl.check_engine(VLLM(server.url), tiny.model("gpt2"), tokenizer=tiny.tokenizer_for("gpt2"))
