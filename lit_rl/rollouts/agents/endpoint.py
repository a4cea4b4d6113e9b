"""The web server that agents call. It listens on the loopback address, and knows an episode by its key."""

import asyncio
import json
import os
import re
import secrets
import threading
import urllib.request
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from lit_rl.errors import UsageError
from lit_rl.rollouts.agents.exchanges import Call
from lit_rl.rollouts.agents.requests import ChatRequest, Refusal, read_request
from lit_rl.rollouts.agents.wire_format import MODEL, completion, events

HOST = "127.0.0.1"
MOST_BYTES = 2**26  # in one request
_KEY = re.compile(r"sk-lit-rl-[0-9a-f]{32}")
_HALF_A_PAIR = re.compile("[\ud800-\udfff]")
Answer = Callable[[ChatRequest], Awaitable[Call]]


@dataclass(frozen=True)
class Endpoint:
    """What an OpenAI client needs, as its `base_url`, `api_key` and `model`. The key is one episode's alone."""

    url: str
    key: str = field(repr=False)
    model: str = MODEL


def without_keys(text: str) -> str:
    return _KEY.sub("<key>", text)


class Server:
    """Serves while it is open as a context.

    It has an event loop of its own, since an async agent that uses a plain client blocks the loop that it runs on.
    """

    last_port = 0  # It is used again if it is free, so that the URL stays the same from one rollout to the next.

    def __init__(self) -> None:
        self.port, self.loop = Server.last_port, asyncio.new_event_loop()
        self._episodes: dict[str, Answer] = {}
        self._thread = threading.Thread(target=self.loop.run_forever, name="lit_rl endpoint", daemon=True)
        app = web.Application(client_max_size=MOST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)

    def __enter__(self) -> "Server":
        _bypass_proxies()
        self._thread.start()
        try:
            asyncio.run_coroutine_threadsafe(self._listen(), self.loop).result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            asyncio.run_coroutine_threadsafe(self._close(), self.loop).result()
        finally:
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()
            self.loop.close()

    @contextmanager
    def admitting(self, answer: Answer) -> Iterator[Endpoint]:
        """An endpoint with a fresh key, whose requests go to `answer` until the context ends."""
        key = f"sk-lit-rl-{secrets.token_hex(16)}"
        self._episodes[key] = answer
        try:
            yield Endpoint(f"http://{HOST}:{self.port}/v1", key)
        finally:
            del self._episodes[key]

    async def run(self, work: Coroutine[Any, Any, None]) -> None:
        """From another event loop, await `work` on the server's."""
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self.loop))

    async def _listen(self) -> None:
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, HOST, self.port, backlog=4096).start()
        except OSError:
            await web.TCPSite(self._runner, HOST, 0, backlog=4096).start()
        self.port = Server.last_port = self._runner.addresses[0][1]

    async def _close(self) -> None:
        await self._runner.cleanup()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self.loop.shutdown_default_executor()

    async def _handle(self, request: web.Request) -> web.Response:
        try:
            response = await self._respond(request)
        except Refusal as refusal:
            response = _error(refusal)
        except UsageError as error:  # The messages cannot be read, or the chat template does not take them.
            response = _error(Refusal(str(error), "invalid_value", "messages"))
        except Exception as error:
            response = _error(Refusal(f"lit_rl could not answer. {type(error).__name__}: {error}", status=500))
        response.force_close()  # Few agents close their clients, each of which would hold a socket.
        return response

    async def _respond(self, request: web.Request) -> web.Response:
        answer = self._episodes.get(request.headers.get("Authorization", "").partition(" ")[2].strip())
        if answer is None:
            raise Refusal("The key is wrong, or its episode is over. Use `endpoint.key`.", "invalid_api_key", None, 401)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "lit_rl"}
        match request.method, request.path.rstrip("/"):
            case "GET", "/v1/models":
                return web.json_response({"object": "list", "data": [model]})
            case "GET", path if path == f"/v1/models/{MODEL}":
                return web.json_response(model)
            case "POST", "/v1/chat/completions":
                call = await answer(read_request(await _body(request)))
                if call.request.stream:
                    return web.Response(text="".join(events(call)), content_type="text/event-stream")
                return web.json_response(completion(call))
        raise Refusal(
            f"lit_rl serves /v1/chat/completions and /v1/models, and not {request.method} {request.path:.100}. With "
            "the Agents SDK, give the agent an OpenAIChatCompletionsModel.",
            "unknown_url",
            status=404,
        )


async def _body(request: web.Request) -> Any:
    """The request's JSON. A key in it would reach the samples, and no tokenizer reads half of a surrogate pair."""
    try:
        text = json.dumps(json.loads(await request.read()), ensure_ascii=False)
        return json.loads(_HALF_A_PAIR.sub("?", without_keys(text)))
    except web.HTTPRequestEntityTooLarge:
        raise Refusal(f"The request is over {MOST_BYTES} bytes.", "context_length_exceeded", "messages") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The request is not valid JSON: {error}") from None


def _error(refusal: Refusal) -> web.Response:
    fields = {"message": without_keys(str(refusal)), "param": refusal.param, "code": refusal.code}
    body = {"error": fields | {"type": "invalid_request_error" if refusal.status < 500 else "server_error"}}
    return web.json_response(body, status=refusal.status, headers={"x-should-retry": "false"})


def _bypass_proxies() -> None:
    """Clients follow HTTP_PROXY even to the loopback address, and would hand the proxy their keys."""
    proxies = urllib.request.getproxies_environment()
    exempt = [name.strip() for name in proxies.get("no", "").split(",") if name.strip()]
    if proxies.keys() & {"http", "all"} and not {HOST, "*"} & set(exempt):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join([*exempt, HOST])
