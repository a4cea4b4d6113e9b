"""A judge behind an OpenAI-compatible URL. Its key is read from one variable, and goes to that URL alone."""

import asyncio
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from lit_rl.errors import UsageError, require
from lit_rl.rewards.calling import TryAgain
from lit_rl.rewards.judges.questions import content_of
from lit_rl.rewards.judges.reading import CUT_OFF, TOP_TOKENS, Odds, Unreadable

LONGEST_WAIT = 120.0  # the most seconds that a server's Retry-After is followed for
PASSING = (408, 409, 425, 429)  # Besides the 500s, these statuses may be different next time.
MENDS = {401: "Check key_variable.", 403: "Check key_variable.", 404: "Check `model`, and that `url` ends in /v1."}


class ServedJudge:
    """Makes one request for each question. Retries and time-outs are those of any `Reward`."""

    def __init__(
        self, model: str, url: str, key_variable: str | None, max_tokens: int, request: Mapping[str, Any]
    ) -> None:
        require(find_spec("openai"), "A Judge with a `url` needs the openai package: pip install 'lit_rl[judge]'.")
        parts = urlsplit(url)
        require(
            "@" not in url and not parts.query,
            "A judge's `url` is saved with the run, so it cannot have a password or a query. Put the key in an "
            "environment variable, and give its name as key_variable.",
        )
        require(
            parts.scheme in ("http", "https") and parts.hostname,
            f"A judge's `url` must be like http://localhost:8000/v1, but is {url!r}.",
        )
        self.model, self.url, self.key_variable = model, url, key_variable
        self.max_tokens, self.request = max_tokens, dict(request)
        self._clients: dict[asyncio.AbstractEventLoop, Any] = {}  # A client's connections belong to one loop.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_clients": {}}

    def key(self) -> str:
        """It is read at each use, so that no object that might be saved holds it."""
        if self.key_variable is None:
            return ""
        key = os.environ.get(self.key_variable, "").strip()
        # What does not look like a name may be the key itself.
        named = self.key_variable if re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.key_variable) else "that it names"
        require(key, f"key_variable is the name of an environment variable, and the variable {named} is not set.")
        require(key.isascii() and key.isprintable(), f"The variable {named} has characters that no key can have.")
        return key

    async def write(self, question: str, again: bool) -> str:
        """The judge's answer. Asked `again`, it samples, since it would otherwise repeat itself."""
        choice = await self._ask(question, {"temperature": float(again), "max_completion_tokens": self.max_tokens})
        if choice.get("finish_reason") == "length":
            raise Unreadable(CUT_OFF)
        with suppress(TypeError, KeyError):
            if isinstance(answer := choice["message"]["content"], str):
                return self._without_key(answer)
        raise Unreadable("The judge's answer has no text.")

    async def weigh(self, question: str) -> Odds:
        options = {"temperature": 1.0, "max_completion_tokens": 1, "logprobs": True, "top_logprobs": TOP_TOKENS}
        choice = await self._ask(question, options)
        try:
            return [(str(x["token"]), math.exp(x["logprob"])) for x in choice["logprobs"]["content"][0]["top_logprobs"]]
        except (TypeError, LookupError, OverflowError):
            raise Unreadable(f'{self.url} gave no log-probs. If it never does, use verdict="written".') from None

    async def _ask(self, question: str, options: dict[str, Any]) -> dict[str, Any]:
        import openai

        self.key()
        body = {name: value for name, value in (options | self.request).items() if value is not None}
        messages = [{"role": "user", "content": content_of(question)}]
        # The client's errors are left behind, since they hold the request with its key.
        failure: Exception = Unreadable(f"{self.url} did not answer with a chat completion.")
        try:
            answer = await self._client().chat.completions.create(model=self.model, messages=messages, extra_body=body)
            return answer.choices[0].to_dict(warnings=False)
        except openai.APIStatusError as error:
            failure = self._refusal(error.response)
        except openai.APIConnectionError as error:
            cause = self._without_key(repr(error.__cause__ or error))
            failure = TryAgain(f"{self.url} cannot be reached: {cause}. Check that the server is running.")
        except (ValueError, TypeError, LookupError, AttributeError):  # The client does not check what it is sent.
            failure = TryAgain(str(failure))
        raise failure

    def _refusal(self, response: Any) -> Exception:
        status = response.status_code
        message = f"{self.url} answered with status {status}: {self._without_key(response.text).strip():.300}"
        if status < 400:
            return UsageError(f"{message} Redirects are not followed, so give the final address as `url`.")
        if status < 500 and status not in PASSING:
            return UsageError(f"{message} {MENDS.get(status, '')}".strip())
        with suppress(ValueError):
            if (seconds := float(response.headers.get("retry-after", 0))) > 0:
                return TryAgain(message, min(seconds, LONGEST_WAIT))
        return TryAgain(message)

    def _without_key(self, text: str) -> str:
        """Some servers repeat the key that they were sent. A short one, such as "none", is a word and no secret."""
        return text.replace(key, "<key>") if len(key := self.key()) > 7 else text

    def _client(self) -> Any:
        import httpx2
        import openai

        if (loop := asyncio.get_running_loop()) not in self._clients:
            http = httpx2.AsyncClient(
                trust_env=False,  # no proxy and no .netrc
                verify=httpx2.create_ssl_context(),  # It still reads SSL_CERT_FILE.
                follow_redirects=False,
                limits=httpx2.Limits(max_connections=None),
                event_hooks={"request": [self._set_headers]},
            )
            settings: Any = {"api_key": "unused", "max_retries": 0, "timeout": None, "http_client": http}
            self._clients = {loop: openai.AsyncOpenAI(base_url=self.url, **settings)}
        return self._clients[loop]

    async def _set_headers(self, request: Any) -> None:
        """Replace them all, since the client adds what it finds in OPENAI_* variables, which are meant for OpenAI."""
        request.headers.clear()
        request.headers.update({"Host": request.url.netloc.decode(), "Content-Length": str(len(request.content))})
        request.headers.update({"Content-Type": "application/json", "Accept": "application/json"})
        request.headers.update(
            {"User-Agent": "lit_rl"} | ({"Authorization": f"Bearer {k}"} if (k := self.key()) else {})
        )
