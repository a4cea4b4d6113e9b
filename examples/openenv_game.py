"""Train on an OpenEnv server (https://github.com/huggingface/OpenEnv), which needs `pip install openenv`.

Start the small game at the end of this file with `python examples/openenv_game.py serve`, and then run the file again
without `serve`. For another server, change URL, SESSIONS and the two fields that are both called "text" here.
"""

import random
import sys

import lightning as L
from openenv.core import GenericEnvClient

from lit_rl import GRPO, Observation, Sampling
from lit_rl.callbacks import MetricsLogger, SampleLogger, StepProgressBar
from lit_rl.datamodules import TextDataModule

PORT = 8123
URL = f"http://127.0.0.1:{PORT}"
SESSIONS = 8  # A server allows only one, unless its `max_concurrent_envs` says more.


class OpenEnv:
    async def reset(self, seed):
        self.client = GenericEnvClient(URL)
        result = await self.client.reset(seed=seed)
        return [{"role": "user", "content": result.observation["text"]}]

    async def step(self, reply):
        result = await self.client.step({"text": reply})
        return Observation(result.observation["text"], result.reward or 0.0, result.done)

    async def close(self):
        await self.client.close()


def train():
    L.seed_everything(0)
    model = GRPO(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        environment=OpenEnv,
        max_concurrent=SESSIONS,
        max_turns=2,
        sampling=Sampling(max_new_tokens=12),
        group_size=8,
        kl_coef=0,
        lr=2e-5,
    )
    callbacks = [MetricsLogger(), SampleLogger(show=2), StepProgressBar()]
    options = {"logger": False, "enable_checkpointing": False, "gradient_clip_val": 1.0}
    trainer = L.Trainer(max_steps=3, callbacks=callbacks, default_root_dir="runs/openenv", **options)
    trainer.fit(model, TextDataModule([""] * 100, batch_size=2, system_prompt="Be brief."))


def serve():
    import uvicorn
    from openenv.core import env_server

    class Reply(env_server.Action):
        text: str

    class Message(env_server.Observation):
        text: str

    class Sums(env_server.Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = env_server.State()

        def reset(self, seed=None, **_):
            a, b = random.Random(seed).sample(range(1, 10), 2)
            self.total = a + b
            return Message(text=f"What is {a} + {b}?")

        def step(self, action, **_):
            won = action.text.rstrip(" .").endswith(f" {self.total}")
            return Message(text="Right." if won else "No. End with the sum.", reward=float(won), done=won)

    app = env_server.create_fastapi_app(Sums, Reply, Message, max_concurrent_envs=SESSIONS)
    uvicorn.run(app, host="127.0.0.1", port=PORT)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else train()
