import pytest

from lit_rl.rewards import calling
from tests.rewards.judges.server import serving


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(calling, "FIRST_PAUSE", 1e-4)
    with serving() as state:
        yield state
