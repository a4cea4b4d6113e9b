"""The tools of an MCP server, through the official client, which is imported only when a connection is made."""

import asyncio
import json
import os
import re
import shlex
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from importlib.util import find_spec
from typing import Any, Self, cast

from lit_rl import user_code
from lit_rl.errors import RewardError, UsageError, require, require_positive
from lit_rl.rollouts.tools import Tool, ToolSet

CLOSING = 10.0  # seconds. The client gives a program a few to end, and then kills it.


class ToolError(Exception):
    """The server's answer to a call that failed."""


class MCPTools(ToolSet):
    """The tools of an MCP server, as one entry in `tools`. It needs `pip install lit_rl[mcp]`.

    All episodes share one connection. It is closed by `close` or a `with` block, and otherwise when nothing uses this
    object any longer or the program ends.

    Args:
        server: A URL, or the command that starts a server on standard input and output. From Python it may also be
            an `MCPServer` or `StdioServerParameters`.
        names: The tools to offer; by default all.
        variables: The names of environment variables to pass on to the command, which otherwise gets only a few
            such as PATH and HOME.
        key_variable: The name of the environment variable that holds the key for a URL.
        connect_timeout: The seconds that the server may take to start, and again to list its tools.
        images: Whether the model is shown the images in a result. Otherwise it reads `[image]` in their place.
    """

    def __init__(
        self,
        server: Any,
        names: list[str] | None = None,
        *,
        variables: list[str] | None = None,
        key_variable: str | None = None,
        connect_timeout: float = 60.0,
        images: bool = True,
    ) -> None:
        require(find_spec("mcp"), "MCPTools needs the official client. Install lit_rl[mcp].")
        require_positive(connect_timeout=connect_timeout)
        self._is_url = isinstance(server, str) and server.startswith(("http://", "https://"))
        self._is_command = isinstance(server, str) and not self._is_url
        require(self._is_url or not key_variable, "key_variable is for a URL. For a command, use `variables`.")
        require(self._is_command or not variables, "`variables` is for a command. For a URL, use key_variable.")
        self.server, self.names, self.connect_timeout = server, names, connect_timeout
        self.variables, self.key_variable, self.images = variables or [], key_variable, images
        self._connection: _Connection | None = None

    def __iter__(self) -> Iterator[Tool]:
        """Asks the server. The tools are sorted, since their order is part of every prompt."""
        self._connected()
        try:
            listed = user_code.start(self._listed()).result()
        except Exception as error:
            self.close()
            raise UsageError(f"The MCP server did not list its tools: {_cause(error)}") from error
        unknown = [name for name in self.names or () if name not in listed]
        if unknown or not listed:
            self.close()
        require(listed, "The MCP server has no tools.")
        require(not unknown, f"The MCP server has no tool {', '.join(unknown)}. It has {', '.join(listed)}.")
        for name in sorted(listed) if self.names is None else self.names:
            schema = {"name": name, "description": listed[name].description or ""}
            yield Tool(partial(self._call, name), schema | {"parameters": listed[name].input_schema})

    def close(self) -> None:
        """End the connection, and the server's program if there is one. A later call connects again."""
        if self._connection:
            self._close()
            self._connection = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for another rank, makes its own connection."""
        return vars(self) | {"_connection": None, "_close": None}

    async def _listed(self) -> dict[str, Any]:
        client, cursor = await self._connected().client(), None
        listed: dict[str, Any] = {}
        async with asyncio.timeout(self.connect_timeout):
            while True:
                page = await client.list_tools(cursor=cursor)
                listed |= {tool.name: tool for tool in page.tools}
                if not (cursor := page.next_cursor):
                    return listed

    async def _call(self, name: str, /, **arguments: Any) -> str | list[Any]:
        """A server that is gone ends the run. Its silence is no answer to the call, and must not be trained on."""
        from mcp import ConnectionClosedError, MCPError, SessionNotFoundError

        client = None
        try:
            client = await self._connected().client()
            result = await client.call_tool(name, arguments)
        except Exception as error:
            is_gone = client is None or isinstance(error, ConnectionClosedError | SessionNotFoundError)
            if isinstance(error, MCPError) and not is_gone:
                raise ToolError(error.message) from error
            raise RewardError(f"The MCP server failed in a call of {name}: {_cause(error)}") from error
        text = "\n".join(map(_text_of, result.content))
        if not result.content and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ToolError(text)
        if not (self.images and any(map(_image_in, result.content))):
            return text
        return [x for part in result.content for x in ("\n", _image_in(part) or _text_of(part))][1:]

    def _connected(self) -> "_Connection":
        if self._connection is None or self._connection.process != os.getpid():
            self._connection = _Connection(self._client_maker(), self.connect_timeout)
            self._close = weakref.finalize(self, self._connection.close)
        return self._connection

    def _client_maker(self) -> Callable[[], Any]:
        from mcp import Client, StdioServerParameters, stdio_client
        from mcp.client.oauth import BearerAuth

        for name in filter(None, [*self.variables, self.key_variable]):
            require(name in os.environ, f"The MCP server is to get the environment variable {name}. Set it.")
        if self._is_url:
            key = BearerAuth(os.environ[self.key_variable].strip()) if self.key_variable else None
            return partial(Client, self.server, auth=key, keep_open_on_network_error=True)
        if not self._is_command:
            return partial(Client, self.server)
        command, *words = shlex.split(self.server) or [""]
        program = StdioServerParameters(command=command, args=words, env={x: os.environ[x] for x in self.variables})
        # With None it inherits this process's standard error. The default is sys.stderr, which may be no real file.
        return lambda: Client(stdio_client(program, errlog=cast(Any, None)))


class _Connection:
    """A client must be closed by the task that opened it, so one task on the event loop holds it."""

    def __init__(self, make_client: Callable[[], Any], seconds: float) -> None:
        self.process, self._loop_thread = os.getpid(), 0
        self._client: Future[Any] = Future()
        self._unwanted: Future[None] = Future()
        self._held = user_code.start(self._hold(make_client, seconds))

    async def client(self) -> Any:
        return await asyncio.shield(asyncio.wrap_future(self._client))

    async def _hold(self, make_client: Callable[[], Any], seconds: float) -> None:
        self._loop_thread = threading.get_ident()
        try:
            async with asyncio.timeout(seconds) as limit, make_client() as client:
                limit.reschedule(None)
                self._client.set_result(client)
                await asyncio.wrap_future(self._unwanted)
        except Exception as error:
            if not self._client.done():
                self._client.set_exception(error)

    def close(self) -> None:
        if self.process == os.getpid() and not self._unwanted.done():
            self._unwanted.set_result(None)
            if threading.get_ident() != self._loop_thread:  # The garbage collector may call this on any thread.
                wait([self._held], CLOSING)


def _image_in(part: Any) -> dict[str, str] | None:
    """An image that the result itself holds. A link to one is not followed."""
    resource: Any = getattr(part, "resource", None)
    if getattr(resource, "blob", None) and re.fullmatch("image/(png|jpeg|webp|gif)", resource.mime_type or ""):
        return {"type": "image", "data": resource.blob}
    return {"type": "image", "data": part.data} if part.type == "image" else None


def _text_of(part: Any) -> str:
    """The model is told in a word of what it is not shown, such as a sound."""
    text = getattr(getattr(part, "resource", part), "text", None)
    return f"[{getattr(part, 'uri', part.type)}]" if text is None else text


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return (
        "no answer within connect_timeout." if isinstance(error, TimeoutError) else f"{type(error).__name__}: {error}"
    )
