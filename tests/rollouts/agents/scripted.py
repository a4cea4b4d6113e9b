"""The official client, and a policy whose replies are written beforehand."""

import functools
import ssl

import openai

from lit_rl import GRPO, Sampling
from lit_rl.types import Completions, padded
from tests.rollouts import games

TOKENIZER = games.chat_tokenizer()
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading them takes longer than an episode.
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = '<tool_call>\n{"name":"add","arguments":{"b":false,  "a":1}}\n</tool_call>'


def client(endpoint, key=None):
    http = openai.DefaultHttpxClient(verify=NO_CERTIFICATES)
    return openai.OpenAI(base_url=endpoint.url, api_key=key or endpoint.key, http_client=http)


def async_client(endpoint):
    http = openai.DefaultAsyncHttpxClient(verify=NO_CERTIFICATES)
    return openai.AsyncOpenAI(base_url=endpoint.url, api_key=endpoint.key, http_client=http)


def chat(endpoint, make=client):
    return functools.partial(make(endpoint).chat.completions.create, model=endpoint.model)


def user(text):
    return {"role": "user", "content": text}


def said(response):
    return {"role": "assistant", "content": response.choices[0].message.content}


def play(agent, *replies, rows=("hi",), **settings):
    """The rollout of an agent whose calls get these replies in turn, and then the last one again."""

    class Scripted(GRPO):
        def sample(self, prompts, sampling, seeds, guide=None):
            texts = [replies[min(seed[5] if len(seed) > 5 else 0, len(replies) - 1)] for seed in seeds]
            whole = [[*self.codec.encode(text), TOKENIZER.eos_token_id] for text in texts]
            limits = prompts.extras["limits"].tolist()
            ids, mask = padded([reply[:limit] for reply, limit in zip(whole, limits, strict=True)])
            return Completions(
                prompt_ids=prompts.prompt_ids, prompt_mask=prompts.prompt_mask, completion_ids=ids, mask=mask,
                old_log_probs=-mask.float(), finished=(ids == TOKENIZER.eos_token_id).any(1),
            )  # fmt: skip

    defaults = {"agent": agent, "reward": None, "sampling": Sampling(300), "kl_coef": 0}
    module = games.agent(Scripted, TOKENIZER, layers=1, **defaults | settings)
    module.group_size = 1
    return module.rollout(list(rows))


def answer_to(*replies, settings=None, **request):
    """What one request gets, be it an error, and the rollout."""
    got = []

    def agent(endpoint):
        try:
            response = chat(endpoint)(**{"messages": [user("hi")]} | request)
            got.append(list(response) if request.get("stream") else response)
        except openai.APIStatusError as error:
            got.append(error)

    rollout = play(agent, *replies, **settings or {})
    return got[0], rollout


def whole_text(rollout):
    """The first episode with its prompt, and with its actions in brackets."""
    return TOKENIZER.decode(rollout.prompt_lists()[0]) + games.marked(rollout, TOKENIZER)
