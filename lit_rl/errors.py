"""Errors whose message says what to change. The command line prints them without a traceback."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

__all__ = ["EngineError", "RewardError", "UsageError"]


class UsageError(ValueError):
    """A setting, a file or a row that cannot be used as given."""


class RewardError(UsageError):
    """A reward or an environment raised, or returned something that cannot be used."""


class EngineError(UsageError):
    """An engine's server cannot be used, even after retries."""


@contextmanager
def naming(origin: str) -> Iterator[None]:
    """Put the row's place in front of an error about it."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{origin}: {error}") from None


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    require(value in choices, f"{name} is {value!r}. Choose one of {', '.join(map(repr, choices))}.")


def require_at_least(minimum: float, **settings: float | None) -> None:
    for name, value in settings.items():
        require(value is None or value >= minimum, f"{name} must be at least {minimum}, but is {value}.")


def require_positive(**settings: float | None) -> None:
    for name, value in settings.items():
        require(value is None or value > 0, f"{name} must be above 0, but is {value}.")
