"""Episodes behind an OpenEnv server. KLEASH_TEST_OPENENV names a Python that has the real package."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import pytest
from websockets.sync.client import connect

from kleash.api import InputError, RunError, train
from support import servers
from support.agents import call, play, save_agent
from support.quick_tools import quick_tools
from support.runs import weights_hash
from support.servers import free_port, scripted, serving

PYTHON = os.environ.get("KLEASH_TEST_OPENENV")
REAL = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="KLEASH_TEST_OPENENV is not set")]
QUIET = os.environ | {
    "ENABLE_WEB_INTERFACE": "false",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
}


@contextmanager
def game_server(which, kind="typed", sessions=1):
    script, port = Path(servers.__file__).with_name("openenv_server.py"), free_port()
    command = [PYTHON if which == "real" else sys.executable, "-P", script, which, kind, sessions]
    with serving(command, port, env=QUIET, stderr=subprocess.DEVNULL) as process:
        yield f"http://127.0.0.1:{port}", process


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with quick_tools():
        yield save_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module", params=["mock", pytest.param("real", marks=REAL)])
def url_of(request):
    with ExitStack() as started:
        yield cache(lambda *kind: started.enter_context(game_server(request.param, *kind))[0])


def step(number):
    return call("step", number=number)


def test_a_typed_action_is_a_tool_whose_rewards_add_up_until_done(model, url_of, caplog):
    settings = {"environment": {"openenv": url_of("typed", 2)}, "prompts": [{"prompt": "Hi", "secret": 3}]}
    played = play(model, [step(1), step(2), step(3) + step(4)], 2, **settings)
    assert played.observations == ["No 1.", "No 2."]
    assert (played.columns["reward/environment"], played.columns["ending"]) == ([0.5] * 2, ["done"] * 2)
    (opening,) = set(played.columns["opening"])
    assert opening.removeprefix("\n\nGuess. ").isdecimal()  # the group's seed, and no metadata
    assert "played again" not in caplog.text


def test_an_environments_tools_are_called_and_their_errors_are_read(model, url_of):
    turns = [call("guess", number=number) for number in (1, -1, 7)]
    played = play(model, turns, environment={"openenv": url_of("tools")})
    assert (played.observations[0], "too low" in json.loads(played.observations[1])["error"]) == ("No 1.", True)
    assert (played.row["reward/environment"], played.row["ending"], played.row["failures/guess"]) == (0.75, "done", 1)
    with pytest.raises(InputError, match="has tools, so it needs"):
        play(model, [], environment={"openenv": url_of("tools"), "mode": "dialogue"})


def test_an_invalid_or_slow_action_is_read_and_paid_for_and_leaves_the_state_as_it_was(model, url_of):
    turns = [step(1), step("x") + step(-1) + step(13) + step(99), step(2), "."]
    environment = {"openenv": url_of(), "invalid_reward": -2}
    played = play(model, turns, environment=environment, rollout={"tool_timeout": 1, "max_new_tokens": 400})
    errors = [json.loads(text)["error"][:30] for text in played.observations[1:-1]]
    assert errors == [
        "number: Input should be a vali",
        "too low",
        "The action was refused.",
        "The tool was stopped after 1 s",
    ]
    assert (played.observations[-1], played.row["reward/environment"]) == ("No 2.", -8.5)


def test_in_a_dialogue_each_turn_is_an_action(model, url_of):
    played = play(model, ["1", "one", '{"number": 7}'], environment={"openenv": url_of(), "mode": "dialogue"})
    assert (played.observations[0], "valid integer" in played.observations[1]) == ("No 1.", True)
    assert (played.row["reward/environment"], played.row["ending"]) == (-0.25, "done")


def test_episodes_take_turns_at_a_server_with_one_session(model, url_of, monkeypatch, caplog):
    scripted(monkeypatch, lambda sample, turn: step(7 - sample + turn))
    played = play(model, [], 3, environment={"openenv": url_of()})
    assert played.columns["reward/environment"] == [1, 0.75, 0.5]
    assert "has no session free" in caplog.text


def test_a_failed_reset_and_a_server_that_stays_full_are_explained(model, url_of):
    environment = {"openenv": url_of()}
    with pytest.raises(RunError, match=r"given row 1 .* could not be reset .* there is no secret"):
        play(model, [], environment=environment, prompts=[{"secret": "none"}])
    with connect(f"ws{url_of()[4:]}/ws") as other, pytest.raises(RunError, match="higher max_concurrent_envs"):
        other.send('{"type": "state"}')
        other.recv()
        play(model, [], environment=environment, rollout={"tool_timeout": 0.4, "max_turns": 1})


def test_a_dead_server_is_named(model, monkeypatch):
    with game_server("mock") as (url, process):
        scripted(monkeypatch, lambda sample, turn: process.kill() or step(1))
        for error in (RunError, InputError):  # in an episode, and at the start
            with pytest.raises(error, match=f"OpenEnv server at {url} does not answer"):
                play(model, [], environment={"openenv": url}, rollout={"tool_timeout": 0.5})


@pytest.mark.parametrize("workers", [pytest.param(2, marks=REAL)])
def test_the_packages_echo_environment_trains_with_one_session_whatever_the_workers(tmp_path, workers):
    """It pays for long messages."""
    where = "import importlib.util as u; print(u.find_spec('openenv').submodule_search_locations[0])"
    package = Path(subprocess.check_output([PYTHON, "-c", where], text=True).strip())
    template = package / "cli" / "templates" / "openenv_env"
    (tmp_path / "server").mkdir()
    for file in [template / "models.py", *template.glob("server/*.py")]:
        text = file.read_text().replace("__ENV_CLASS_NAME__", "Echo")  # its other placeholders can stay
        (tmp_path / file.relative_to(template)).write_text(text if file.stem != "__init__" else "")
    command, port = [PYTHON, "-m", "server.app", "--host", "127.0.0.1", "--port"], free_port()
    calls = [call("step", message=text) for text in ("a", "a" * 10)] + [call("step", wrong=1)]
    task = {
        "model": str(save_agent(tmp_path / "model", "abc\n", calls, 256)),
        "environment": {"openenv": f"http://127.0.0.1:{port}"},
        "algorithm": "grpo",
        "iterations": 8,
        "device": "cpu",
        "rollout": {"batch_size": 16, "max_new_tokens": 4, "shard_size": 8, "threads": 1, "max_turns": 2},
        "learner": {"threads": 1},
        "ppo": {"epochs": 2, "lr": 1e-2},
        "eval": {"size": 0},
    }
    with serving(command, port, env=QUIET, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        here, apart = (train(task, out=tmp_path / f"run{n}", **{"rollout.workers": n}) for n in (0, workers))
    rewards = [line["rollout/reward"] for line in here.metrics]
    print(rewards)
    assert rewards[-1] > rewards[0] + 1
    assert weights_hash(here) == weights_hash(apart)
