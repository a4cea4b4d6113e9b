import threading

import pytest

from tests import tiny
from tests.engines.stand_in import StandIn


@pytest.fixture
def serve():
    """Starts a stand-in server on the tiny GPT-2. Whatever a test does, it must leave none of our threads behind."""
    servers = []

    def start(model=None, tokenizer=None, **options):
        servers.append(StandIn(model or tiny.model("gpt2"), tokenizer or tiny.tokenizer_for("gpt2"), **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    names = [thread.name for thread in threading.enumerate()]
    assert not [name for name in names if name.startswith(("lit_rl rollouts", "lit_rl engine"))]


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr("lit_rl.engines.startup.TRIALS", 2)
    monkeypatch.setattr("lit_rl.engines.startup.TRIAL_TOKENS", 3)
    monkeypatch.setattr("lit_rl.check.engine.ROWS", 2)
    monkeypatch.setattr("lit_rl.check.engine.TOKENS", 3)
