"""How long a step takes when a few async calls are slow. Run it on a quiet machine: `python -m benchmarks.episodes`."""

import asyncio
import random
import time
from collections.abc import Callable

from lit_rl import Observation, Sampling
from tests import tiny

TURNS, EPISODES = 6, 64


def step_seconds(episodes: int, pause: Callable[[int, int], float]) -> tuple[float, float]:
    """The second step's seconds, and all the pauses of its slowest episode. `pause` takes an episode and a turn."""

    class Waiting:
        def reset(self, number: int) -> None:
            self.number, self.turn = number, -1

        async def step(self, reply: str) -> Observation:
            self.turn += 1
            await asyncio.sleep(pause(self.number, self.turn))
            return Observation("a", len(reply))

    ends: list[float] = []

    class Timer(tiny.History):
        def on_train_batch_end(self, *_: object) -> None:
            ends.append(time.perf_counter())

    module = tiny.module("REINFORCE", environment=Waiting, max_turns=TURNS, sampling=Sampling(4), reward=None)
    rows = [{"prompt": "go", "number": number} for number in range(episodes)]
    tiny.fit(module, rows, steps=2, batch_size=episodes, callbacks=[Timer()])
    return ends[1] - ends[0], max(sum(pause(number, turn) for turn in range(TURNS)) for number in range(episodes))


def sometimes_slow(number: int, turn: int) -> float:
    return 2.0 if random.Random(str((number, turn))).random() < 0.03 else 0.02


def main() -> None:
    seconds, _ = step_seconds(TURNS, lambda number, turn: float(number == turn))
    print(f"Six episodes that each await one second, in a different turn: {seconds:.2f} s. The aim is under 2.")
    seconds, pauses = step_seconds(EPISODES, sometimes_slow)
    print(f"3% slow calls: {seconds:.2f} s, {seconds / pauses:.2f} times the pauses of the slowest episode.")
    slowest = max(range(EPISODES), key=lambda number: sum(sometimes_slow(number, turn) for turn in range(TURNS)))
    alone, _ = step_seconds(1, lambda _, turn: sometimes_slow(slowest, turn))
    print(f"A step of that episode alone takes {alone:.2f} s, so all take {seconds / alone:.2f} times as long.")
    print(f"With no slow calls, a step takes {step_seconds(EPISODES, lambda *_: 0.02)[0]:.2f} s.")


if __name__ == "__main__":
    main()
