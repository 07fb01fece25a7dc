"""A scripted policy against MCP servers: the package's own, and a bare one that starts quickly."""

import json
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from kleash.api import InputError, RunError
from kleash.config.loading import load_settings
from kleash.trainer.online.settings import TrainSettings
from kleash.trainer.origins import name_code
from support.agents import TOOLS, call, play, save_agent
from support.quick_tools import quick_tools
from support.rays import assert_all_end
from support.servers import free_port, scripted, serving

REAL = '''
import os, sys
from mcp.server import MCPServer
from mcp.server.mcpserver import Image

server = MCPServer("test", log_level="ERROR")

@server.tool()
def add(a: int, b: int) -> int:
    """Add."""
    return a + b

@server.tool()
def draw() -> list:
    return ["A dot:", Image(data=b"1", format="png")]

@server.tool()
def crash() -> str:
    os._exit(1)

server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
'''
# It serves one call at a time, so a hang blocks every episode. It lists one tool on each page.
BARE = """
import json, os, sys, time

NAMES, count = ["count", "pid", "slow", "crash", "hang"], 0
with open(os.environ["NOTES"], "a") as notes:
    print(os.getpid(), file=notes)
for request in (each for each in map(json.loads, sys.stdin) if "id" in each):
    method, asked = request["method"], request.get("params") or {}
    reply = {"error": {"code": -32601, "message": "No such method."}}
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "bare", "version": "1"}}
        reply = {"result": about | {"protocolVersion": asked["protocolVersion"]}}
    elif method == "tools/list":
        at = int(asked.get("cursor") or 0)
        more = {"nextCursor": str(at + 1)} if NAMES[at + 1 :] else {}
        reply = {"result": {"tools": [{"name": NAMES[at], "inputSchema": {"type": "object"}}], **more}}
    elif method == "tools/call":
        name, count = asked["name"], count + 1
        if name == "crash":
            os._exit(1)
        time.sleep({"hang": 600, "slow": 0.1}.get(name, 0))
        text = {"count": count, "pid": os.getpid()}.get(name, "fine")
        reply = {"result": {"content": [{"type": "text", "text": str(text)}]}}
        if asked["arguments"]:
            reply = {"error": {"code": -32602, "message": "It takes nothing."}}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""
CRASHED, SECRET = '{"error": "The tool crashed."}', "s3cr3tK3y9Zq81x"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mcp")
    for name, text in {"real.py": REAL, "bare.py": BARE, "tools.py": TOOLS}.items():
        (folder / name).write_text(text)
    save_agent(folder / "model")
    with quick_tools():
        yield folder


@pytest.fixture
def started(tmp_path, monkeypatch):
    monkeypatch.setenv("NOTES", str(notes := tmp_path / "notes"))
    notes.touch()
    return lambda: list(map(int, notes.read_text().split()))


def bare(folder, **settings):
    return {"mcp": ["python", str(folder / "bare.py")], **settings}


def results(played):
    episodes = map(json.loads, played.columns["messages"])
    return [[turn["content"] for turn in turns if turn["role"] == "tool"] for turns in episodes]


@pytest.mark.slow
def test_a_real_servers_tools_go_beside_functions_and_their_errors_go_to_the_policy(folder):
    tools = [{"mcp": ["python", str(folder / "real.py")]}, f"{folder}/tools.py:roll"]
    turn = call("add", a=2, b=3) + call("add", a=2) + call("draw") + call("roll")
    played = play(folder / "model", [turn, "5"], tools=tools)
    total, error, picture, letter = played.observations
    assert (total, picture, letter in "abc") == ("5", "A dot:\n[image, not shown]", True)
    assert "Field required" in json.loads(error)["error"]
    assert (played.row["calls/add"], played.row["failures/add"]) == (2, 1)


def test_a_worker_starts_one_server_for_all_its_episodes_and_ends_it(folder, started):
    played = play(folder / "model", [call("pid"), call("pid") + call("pid", x=1), "."], 3, tools=[bare(folder)])
    _, pid = started()  # the first only listed its tools
    assert results(played) == [[str(pid), str(pid), '{"error": "It takes nothing."}']] * 3
    assert played.tokenizer.decode(played.prompt_ids).startswith("<u>count pid slow crash hang <e>")
    assert not any(map(psutil.pid_exists, started()))


def test_one_episodes_crash_or_hang_is_not_anothers_result(folder, started, monkeypatch):
    turns = [["crash", "slow", "slow"], ["hang", "slow", "slow"], ["slow"] * 3]
    scripted(monkeypatch, lambda sample, turn: call(turns[turn][sample]) if turn < 3 else ".")
    played = play(folder / "model", [], 3, tools=[bare(folder)], rollout={"tool_timeout": 0.8})
    stopped = '{"error": "The tool was stopped after 0.8 s."}'
    assert results(played) == [[CRASHED, stopped, "fine"], ["fine"] * 3, ["fine"] * 3]
    assert not any(map(psutil.pid_exists, started()))


def test_an_episodes_own_server_keeps_its_state_through_a_crash_unless_that_cannot_be_repeated(
    folder, started, monkeypatch
):
    turns = [call("count") * 2 + call("crash") + call("count")] * 2 + [call("pid") + call("crash")]
    scripted(monkeypatch, lambda sample, turn: "." if turn else turns[sample])
    played = play(folder / "model", [], 3, tools=[bare(folder, per="episode")])
    assert results(played)[:2] == [["1", "2", CRASHED, "3"]] * 2
    assert played.columns["ending"] == ["answer", "answer", "lost"]


def test_a_hung_server_ends_with_a_killed_worker(folder, started):
    program = (
        "import asyncio, sys; from kleash.usercode.commands import Command\n"
        "from kleash.rollout_workers.agents.mcp_tools import McpServer, McpTools\n"
        "async def main():\n"
        "    tools = McpTools(McpServer(Command.of(['python', sys.argv[1]], (), ''), True, 600))\n"
        "    await tools.ask('pid', {})\n"
        "    await asyncio.wait([asyncio.ensure_future(tools.ask('hang', {}))], timeout=0.2)\n"
        "    print(flush=True)\n"
        "    await asyncio.sleep(600)\n"
        "asyncio.run(main())"
    )
    with subprocess.Popen([sys.executable, "-c", program, folder / "bare.py"], stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline()
        processes = psutil.Process(worker.pid).children(recursive=True)
        worker.kill()
    assert started()[0] in [process.pid for process in processes]
    assert_all_end(processes)


@pytest.mark.slow
def test_a_server_at_an_address_is_reached_again_once_it_is_back_and_else_is_named(folder, monkeypatch):
    port, turns = free_port(), [call("add", a=1, b=1), call("add", a=2, b=2), call("crash")]
    command, url = [sys.executable, folder / "real.py"], f"http://127.0.0.1:{port}/mcp?key={SECRET}"
    with ExitStack() as servers:
        first = servers.enter_context(serving(command, port))

        def turn_of(sample, turn):
            if turn == 1:
                first.kill()
                first.wait()
                servers.enter_context(serving(command, port))
            return turns[turn] if turn < 2 else "."

        with monkeypatch.context() as patch:
            scripted(patch, turn_of)
            assert play(folder / "model", [], tools=[{"mcp": url}]).observations == ["2", "4"]
        with pytest.raises(RunError, match=rf"(?s)127.0.0.1:{port}/mcp\?key=<hidden.*Is it running.*tried for 2 s"):
            play(folder / "model", turns[2:], tools=[{"mcp": url}], rollout={"tool_timeout": 2})


def test_a_secret_in_an_address_is_neither_stored_nor_shown(folder, caplog):
    url = f"http://127.0.0.1:{free_port()}/mcp?key={SECRET}"
    tree = {"model": "m", "tools": [{"mcp": url}, {"mcp": ["bridge", url]}], "environment": {"openenv": url}}
    settings = load_settings(TrainSettings, tree)
    name_code(settings, level=30)
    stored = settings.model_dump(mode="json")
    with pytest.raises(InputError, match=r"give these again.*tools\.0\.mcp, tools\.1\.mcp"):
        load_settings(TrainSettings, tree := tree | {"tools": stored["tools"]})
    assert load_settings(TrainSettings, tree, {"tools.0.mcp": url, "tools.1.mcp": ["bridge", url]}) == settings
    with pytest.raises(InputError, match=r"MCP server at http://127.* Is it running") as error:
        play(folder / "model", [], tools=[{"mcp": url}])
    assert SECRET not in f"{stored} {settings!r} {error.value} {caplog.text}"


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([{"mcp": "python server.py"}], "or a command as a list"),
        ([{"mcp": f"http://me:{SECRET}@127.0.0.1"}], f"^(?!.*{SECRET}).*no secret before its host"),
        ([{"mcp": "http://127.0.0.1", "per": "episode"}], "per applies only"),
        ([{"mcp": ["no-such-program"]}], "Can't run no-such-program"),
        ([{"mcp": ["python", "-c", "import absent"]}], "(?s)did not list its tools.*No module named 'absent'"),
        (["bare", "bare"], "Two tools are named count"),
    ],
)
def test_a_bad_server_is_refused_at_the_start(folder, started, tools, cause):
    with pytest.raises(InputError, match=cause):
        play(folder / "model", [], tools=[bare(folder) if tool == "bare" else tool for tool in tools])


def test_a_missing_package_is_named_with_its_command(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(InputError, match="pip install 'mcp"):
        play(folder / "model", [], tools=[bare(folder)])
