"""Tools from an MCP server: in this process, as a program, and at a URL on the loopback address."""

import gc
import json
import os
import pickle
import shlex
import signal
import socket
import sys
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import yaml

from lit_rl import MCPTools, RewardError, UsageError
from tests.rollouts import seeing
from tests.rollouts.games import agent, chat_model, chat_tokenizer, play

mcp = pytest.importorskip("mcp")
from tests.rollouts import mcp_server  # noqa: E402

COMMAND = shlex.join([sys.executable, mcp_server.__file__])


def answers(tools, *calls, **settings):
    """What the model reads after each of these calls."""
    seen = []
    reply = "".join(f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls)
    play([reply, "done"], reward=lambda completions: seen.extend(completions[0]) or [0], tools=tools, **settings)
    return [message["content"] for message in seen if message["role"] == "tool"]


def test_results_and_errors_reach_the_model():
    calls = [("price", {"name": "pear", "count": 2}), ("picture", {}), ("price", {"name": "fig"}), ("price", {})]
    with MCPTools(mcp_server.server, images=False) as tools:
        priced, pictured, refused, malformed = answers(tools, *calls)
    assert (priced, pictured) == ("6", "A pear:\n[image]")
    assert refused.startswith("{'error': 'ToolError: ")
    assert "There is no fig." in refused
    assert malformed == "{'error': 'price needs the argument name.'}"


def test_a_model_that_sees_is_shown_a_results_image():
    seen = []
    replies = ['<tool_call>\n{"name": "picture", "arguments": {}}\n</tool_call>', "done"]
    with MCPTools(mcp_server.server) as tools:
        rollout = play(replies, reward=lambda images: seen.extend(images[0]) or [0], tools=tools, codec=seeing.codec())
        with pytest.raises(UsageError, match="cannot see.*images=False"):
            play(replies, tools=tools)
    assert [image.getpixel((0, 0)) for image in seen] == [(0, 255, 0)]
    assert "tool\nA pear:\n⟨image × 4⟩<|im_end|>" in seeing.text_of(rollout)


def test_only_the_named_tools_are_offered():
    with MCPTools(mcp_server.server, ["price"]) as tools:
        (schema,) = agent(tools=[tools]).source.rules.tools.schemas
        assert "There is no tool picture" in answers([tools], ("picture", {}))[0]
    assert schema["function"]["description"] == "Prices some items."
    assert schema["function"]["parameters"]["required"] == ["name"]
    with pytest.raises(UsageError, match="no tool cost. It has price, picture, about"):
        list(MCPTools(mcp_server.server, ["cost"]))


def test_every_page_is_read_and_the_connection_ends_with_its_last_user():
    closed = threading.Event()

    @asynccontextmanager
    async def lifespan(_):
        yield
        closed.set()

    async def page(_, request):
        name, following = ("a", None) if request and request.cursor else ("b", "more")
        tool = mcp.types.Tool(name=name, input_schema={"type": "object"})
        return mcp.types.ListToolsResult(tools=[tool], next_cursor=following)

    tools = list(MCPTools(mcp.server.Server("pages", lifespan=lifespan, on_list_tools=page)))
    assert [tool.schema["function"]["name"] for tool in tools] == ["a", "b"]
    assert not closed.is_set()
    del tools
    gc.collect()
    assert closed.wait(10)


def test_a_program_gets_only_the_named_variables_and_its_death_ends_the_run(monkeypatch):
    monkeypatch.setenv("GIVEN", "1")
    monkeypatch.setenv("KEPT", "2")
    with MCPTools(COMMAND, variables=["GIVEN"]) as server:
        tools = list(server)
        given, kept = answers(tools, ("about", {"variable": "GIVEN"}), ("about", {"variable": "KEPT"}))
        process = int(given.split()[0])
        assert (given, kept) == (f"{process} 1", f"{process} None")
        assert pickle.loads(pickle.dumps(server)).server == COMMAND
        os.kill(process, signal.SIGKILL)
        with pytest.raises(RewardError, match="The MCP server failed in a call of picture"):
            answers(tools, ("picture", {}))


def test_a_program_that_never_answers_is_refused_and_ended(tmp_path):
    script = f"import os, sys; open({str(tmp_path / 'id')!r}, 'w').write(str(os.getpid())); sys.stdin.read()"
    with pytest.raises(UsageError, match="no answer within connect_timeout"):
        list(MCPTools(shlex.join([sys.executable, "-S", "-c", script]), connect_timeout=1))
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "id").read_text()), 0)
    with pytest.raises(UsageError, match="did not list its tools: FileNotFoundError"):
        list(MCPTools(str(tmp_path / "missing")))


def test_a_url_gets_the_key(monkeypatch):
    import uvicorn

    monkeypatch.setenv("SHOP_KEY", "sesame")
    app, keys = mcp_server.server.streamable_http_app(), set()

    async def watched(scope, *rest):
        keys.update(value for name, value in scope.get("headers", ()) if name == b"authorization")
        await app(scope, *rest)

    web = uvicorn.Server(uvicorn.Config(watched, interface="asgi3", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=web.run, args=([listening],))
        thread.start()
        try:
            with MCPTools(f"http://127.0.0.1:{listening.getsockname()[1]}/mcp", key_variable="SHOP_KEY") as tools:
                assert answers(tools, ("price", {"name": "pear"})) == ["3"]
        finally:
            web.should_exit = True
            thread.join()
    assert keys == {b"Bearer sesame"}


def even(completion_ids):
    return [float(ids[0] % 2) for ids in completion_ids]


def test_from_the_command_line(cli):
    tokenizer = chat_tokenizer()
    tokenizer.save_pretrained("model")
    chat_model(tokenizer).save_pretrained("model")
    Path("prompts.csv").write_text("prompt\nhi\nho\n")
    tools = [{"class_path": "lit_rl.MCPTools", "init_args": {"server": COMMAND, "names": ["price"]}}]
    model = ["--model=GRPO", "--model.policy=model", "--model.reward=tests.rollouts.test_mcp_tools.even"]
    rest = ["--model.sampling.max_new_tokens=2", "--data.train=prompts.csv", "--trainer.default_root_dir=run"]
    cli("fit", *model, f"--model.tools={json.dumps(tools)}", *rest, "--trainer.max_steps=1")
    gc.collect()  # to end the server before the next test
    (saved,) = yaml.safe_load(Path("run/config.yaml").read_text())["model"]["init_args"]["tools"]
    assert saved["init_args"]["server"] == COMMAND
    assert "Prices some items." in Path("run/export/lit_rl.json").read_text()
