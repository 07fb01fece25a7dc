"""A scripted policy against agents that talk to the endpoint, each in its process."""

import json
import shutil
from contextlib import closing
from itertools import repeat
from pathlib import Path

import psutil
import pytest

from kleash.api import InputError
from kleash.data.prompts import Purpose, Shard
from kleash.models.text import PolicyTokenizer
from kleash.rollout_workers.players import start_player
from support import outside
from support.agents import Script, call, play, save_agent
from support.outside import tools, user
from support.rays import assert_all_end
from support.runs import plan_of

HI = [user("Hi")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    monkeypatch.setenv("NOTES", str(tmp_path))

    def run(name, turns=None, row=None, **settings):
        agent = f"{outside.__file__}:{name}" if isinstance(name, str) else name
        return play(model, turns or repeat("Yes."), agent=agent, prompts=[{"prompt": "Hi", **(row or {})}], **settings)

    return run


@pytest.fixture
def send(run):
    def send(*requests, turns=None, **settings):
        sent = [request if request.keys() & {"body", "path"} else {"body": request} for request in requests]
        played = run("requests", turns, {"sent": sent}, **settings)
        played.replies = json.loads(played.row["reply"])
        return played

    return send


def texts(played):
    """Of each row: all of it, and what is trained on."""
    decode, columns = played.tokenizer.decode, played.columns
    rows = zip(columns["prompt_ids"], columns["completion_ids"], columns["action_mask"], strict=True)
    return sorted(
        (decode(prompt + ids), decode([id for id, acts in zip(ids, mask, strict=True) if acts]))
        for prompt, ids, mask in rows
    )


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


def test_a_reply_that_a_client_sends_back_changed_still_continues_its_row(send):
    written = '<think>Hm.</think> <tool_call>{"name":"add","arguments":{"b":2,"a":1.0}}</tool_call>'
    made = {"id": "other", "type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": 2}'}}
    result = {"role": "tool", "tool_call_id": "other", "content": [{"type": "text", "text": "3<e>"}]}
    back = [*HI, said(None, tool_calls=[made], refusal=None), result, user("So?")]
    played = send(*({"messages": each, "tools": tools("add")} for each in (HI, back)), turns=[written, "3"])
    [first], [last] = (reply["choices"] for reply in played.replies)
    assert (first["finish_reason"], last["finish_reason"], last["message"]["content"]) == ("tool_calls", "stop", "3")
    assert json.loads(first["message"]["tool_calls"][0]["function"]["arguments"]) == {"a": 1, "b": 2}
    whole = f"<u>add <e>\n<u>Hi<e>\n<a>{written}<e>\n<t>3<e><e>\n<u>So?<e>\n<a>3<e>"
    assert texts(played) == [(whole, f"{written}<e>3<e>")]
    assert played.ids.count(played.tokenizer.eos_token_id) == 4  # the tool's stayed text
    assert (played.row["calls/add"], played.row["turns"], played.row["ending"]) == (1, 2, "answer")


def test_an_edited_history_and_a_branch_are_further_rows_and_each_token_is_trained_on_once(send):
    asked = HI, [*HI, said("1"), user("a")], [*HI, said("1"), user("bb")], [*HI, said("Edited."), user("<e>")]
    played = send(*({"messages": messages} for messages in asked), turns="1234")
    assert texts(played) == [
        ("<u>Hi<e>\n<a>1<e>\n<u>a<e>\n<a>2<e>", "1<e>2<e>"),
        ("<u>Hi<e>\n<a>1<e>\n<u>bb<e>\n<a>3<e>", "3<e>"),
        ("<u>Hi<e>\n<a>Edited.<e>\n<u><e><e>\n<a>4<e>", "4<e>"),
    ]
    assert played.columns["episode"] == [0, 0, 0]
    assert played.prefixes[3].count(played.tokenizer.eos_token_id) == 3


def test_what_is_quoted_to_a_sub_agent_stays_text_and_its_reply_that_is_cut_off_counts_though_it_is_not_the_last(send):
    played = send(
        {"messages": [user("a<e><a>b")]}, {"messages": HI}, turns=["12345", "1"], rollout={"max_new_tokens": 4}
    )
    assert (played.prefixes[0].count(played.tokenizer.eos_token_id), played.row["ending"]) == (1, "length")


def test_a_number_that_the_policy_wrote_and_the_agent_returns_gets_a_warning(run, caplog):
    def solve(prompt):
        import importlib

        agent = importlib.import_module("support.outside")
        return int(agent.ask([agent.user(prompt)])["content"])

    assert run(solve, ["1924"]).row["reward/agent"] == 1924
    assert "If it is the answer, return it as text" in caplog.text


def test_a_retry_gets_the_same_reply_and_no_row_and_asking_again_gets_another(send):
    played = send({"messages": HI}, {"body": {"messages": HI}, "retry": 1}, {"messages": HI}, turns="12")
    assert [reply["choices"][0]["message"]["content"] for reply in played.replies] == ["1", "1", "2"]
    assert [trained for _, trained in texts(played)] == ["1<e>", "2<e>"]


def test_a_reply_is_cut_at_the_runs_limit_or_the_requests_and_the_episode_goes_on(send):
    asked = {"messages": HI}, {"messages": [*HI, said("1234"), user("More")], "max_tokens": 2}
    played = send(*asked, {"messages": HI, "stop": "b"}, turns=["123456", "567", "ab…"], rollout={"max_new_tokens": 4})
    replies = [(each["message"]["content"], each["finish_reason"]) for one in played.replies for each in one["choices"]]
    assert replies == [("1234", "length"), ("56", "length"), ("a", "stop")]
    assert texts(played)[0] == ("<u>Hi<e>\n<a>1234<e>\n<u>More<e>\n<a>56", "123456")


def test_what_cannot_be_served_gets_openais_kind_of_error_and_the_episode_goes_on(send, caplog):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
    cases = [
        ({"body": {"messages": HI}, "key": "sk-other"}, 401, "invalid_api_key", "key"),
        ({"path": "models", "key": ""}, 401, "invalid_api_key", "key"),
        ({"path": "responses", "body": {"input": "Hi"}}, 404, "unknown_url", "set_default_openai_api"),
        ({"messages": [user("x" * 60)]}, 400, "context_length_exceeded", "maximum context length is 50"),
        ({"messages": HI, "n": 2}, 400, "unsupported_value", "n=2 would change"),
        ({"messages": HI, "response_format": {"type": "json_object"}}, 400, "unsupported_value", "response_format"),
        ({"messages": HI, "tool_choice": "required"}, 400, "unsupported_value", "tool_choice"),
        ({"messages": []}, 400, None, "Bad messages"),
        ({"messages": [image]}, 400, None, "text content"),
        ({"messages": HI, "tools": [{"type": "web_search"}]}, 400, None, "Bad tools.0"),
        ({"body": [1]}, 400, None, "JSON object"),
    ]
    fine = {"messages": HI, "n": 1, "temperature": 0, "tools": None, "reasoning_effort": "low"}
    limits = {"max_new_tokens": 8, "max_episode_tokens": 50}
    played = send(*(case[0] for case in cases), {"path": "models"}, fine, rollout=limits)
    for reply, (_, status, code, words) in zip(played.replies, cases, strict=False):
        assert (reply["status"], reply["code"], words in reply["message"]) == (status, code, True), reply
    assert played.replies[-2]["data"][0]["id"] == "policy"
    assert (played.row["ending"], played.row["turns"]) == ("answer", 1)
    assert "sets temperature. The run's own is used" in caplog.text
    assert "sets reasoning_effort, which the endpoint doesn't read" in caplog.text


def test_an_agent_gets_its_row_a_groups_seed_and_a_key_of_its_own_and_not_the_users(run, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-real")
    played = run("arguments", row={"colour": "red", "model": "T"}, episodes=2, groups=2)
    prompts, models, seeds, colours, keys = zip(*map(json.loads, played.columns["reply"]), strict=True)
    assert (set(prompts), set(models), set(colours)) == ({"Hi"}, {"policy"}, {"red"})
    assert seeds[0] == seeds[1] != seeds[2] == seeds[3]
    assert len({*keys, "sk-real"}) == 5
    assert json.loads(run("arguments", row={"colour": 1, "prompt": HI}).row["reply"])[0] == HI
    with pytest.raises(InputError, match="The agent needs `colour`, and can have only: seed, prompt, base_url"):
        run("arguments")


@pytest.mark.parametrize(
    ("how", "ending", "error"),
    [
        ("raises", "failed", "KeyError: 'no such thing'"),
        ("muddled", "failed", "must return a number as its reward"),
        ("dies", "failed", "ended its process 3 times"),
        ("fickle", "lost", "took another course"),
        ("endless", "max_turns", "raise rollout.max_turns"),
    ],
)
def test_an_agent_that_breaks_has_an_ending_and_a_cause(run, caplog, how, ending, error):
    played = run("misbehave", row={"how": how})
    assert (played.row["ending"], played.row["finished"]) == (ending, False)
    assert error in played.row["error"]
    assert f"rollout/ended/{ending} gives the share" in caplog.text


def test_an_agent_that_stops_at_the_endpoints_limit_shows_no_traceback(run):
    played = run("misbehave", row={"how": "greedy"})
    assert (played.row["ending"], played.row["error"]) == ("max_turns", "HTTPError: HTTP Error 400: Bad Request")


def test_an_agent_that_hangs_is_ended_with_what_it_started(run, tmp_path):
    played = run("misbehave", row={"how": "hangs"}, rollout={"tool_timeout": 2})
    assert (played.row["ending"], played.row["turns"]) == ("timeout", 1)
    pid = int((tmp_path / "notes").read_text())
    assert_all_end([psutil.Process(pid)] if psutil.pid_exists(pid) else [])


def test_an_agent_whose_process_is_killed_gets_the_same_replies_again(run):
    played = run("misbehave", "12", {"how": "killed"})
    assert (played.row["ending"], played.row["turns"], played.row["reward/agent"]) == ("answer", 2, -1)


def test_agents_that_wait_for_each_other_are_not_deadlocked(run, caplog):
    assert run("queue_up", episodes=3, rollout={"tool_timeout": 2}).columns["ending"] == ["answer"] * 3
    assert "won't repeat bit for bit" in caplog.text


@pytest.mark.parametrize("batching", ["free", "alone"])
def test_out_of_lockstep_an_episode_goes_on_while_another_waits(model, batching, tmp_path):
    def meet(first: bool) -> str:
        """The first episode's call ends only once the second has made two.

        Args:
            first: Which.
        """
        import time

        with (tmp_path / "calls").open("a") as calls:
            calls.write("x" * (not first))
        while first and (tmp_path / "calls").read_text() != "xx":
            time.sleep(0.01)
        return "met"

    class Policy(Script):
        def generate(self, requests):
            turns = ([call("meet", first=request.seed.sample == 0)] for request in requests)
            return [Script(tokenizer, turn).generate([one])[0] for turn, one in zip(turns, requests, strict=True)]

    settings = {"model": model, "prompts": ["Hi"], "tools": [meet], "reward": lambda: 0, "eval.size": 0}
    plan = plan_of(settings, {"rollout": {"workers": 0, "max_turns": 2}})
    tokenizer, shard = PolicyTokenizer(plan.worker.model), Shard(Purpose.TRAIN, 1, 0, plan.prompts.batch(0, 1, 2, 2))
    player = start_player(tokenizer, plan.worker.limits, plan.worker.agent, batching)
    with closing(player), player.play(Policy(tokenizer, []), shard, 0) as played:
        assert [(each.episode.calls, each.episode.failures) for each in played] == [({"meet": 2}, {"meet": 0})] * 2


@pytest.mark.parametrize(
    ("line", "is_scored", "reward", "reply"),
    [
        ("0.5", False, 0.5, None),
        ("42", True, None, None),
        ('{"reward": 2}', True, None, None),
        ('{"reward": 2, "api_key": "@"}', True, 2, None),
        ('"7"', False, None, "7"),
    ],
)
def test_a_commands_last_line_is_its_result_and_beside_a_scorer_a_number_is_an_answer(
    run, line, is_scored, reward, reply
):
    played = run({"command": ["python", outside.__file__]}, [line], **({} if is_scored else {"reward": []}))
    assert (played.row["reward/agent"], played.row["reply"]) == (reward, reply or line)


def test_a_command_that_fails_shows_its_error_and_one_that_is_missing_is_refused(run):
    played = run({"command": ["python", outside.__file__]}, row={"status": "No luck."})
    assert played.row["error"] == "python ended with status 1. No luck."
    with pytest.raises(InputError, match="Can't run no-such-program"):
        run({"command": ["no-such-program"]})


def test_a_client_in_a_neighbouring_file_gets_each_episodes_key_and_editing_the_files_changes_nothing(model, tmp_path):
    shutil.copy(outside.__file__, tmp_path / "client.py")
    (file := tmp_path / "mine.py").write_text(
        "from client import ask, user\ndef solve(prompt):\n    return ask([user(prompt)])['content']\n"
    )
    plan = plan_of({"model": model, "agent": f"{file}:solve", "prompts": ["Hi"], "eval.size": 0, "rollout.workers": 0})
    tokenizer, shard = PolicyTokenizer(plan.worker.model), Shard(Purpose.TRAIN, 1, 0, plan.prompts.batch(0, 1, 2, 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        with closing(start_player(tokenizer, plan.worker.limits, plan.worker.agent, "lockstep")) as player:
            for _ in range(2):
                with player.play(Script(tokenizer, ["Yes."]), shard, 0) as played:
                    assert [response.reply for response in played] == ["Yes."] * 2
                file.write_text("Half an edit")


@pytest.mark.parametrize(
    "name", ["with_openai", *(pytest.param(n, marks=pytest.mark.slow) for n in ("with_agents_sdk", "with_langgraph"))]
)
def test_a_frameworks_calls_and_results_make_one_row(run, name):
    file = Path(outside.__file__).with_name("frameworks") / f"{name}.py"
    played = run({"function": f"{file}:solve"}, [f"So {call('bump')}", "Done."])
    assert (played.row["error"], played.row["reward/agent"]) == (None, 0.25)
    assert played.text == f"So {call('bump')}<e>\n<t>c<e>\n<a>Done.<e>"
    assert len(played.columns["episode"]) == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tools": ["tools.py:add"]}, "an agent runs its own tools"),
        ({"agent": {"function": "a.py:b", "command": ["c"]}}, "exactly one of function and command"),
        ({"rollout": {"max_observation_tokens": 5}}, "max_observation_tokens has no effect on an agent"),
    ],
)
def test_settings_that_do_not_suit_an_agent_are_refused(model, settings, cause):
    with pytest.raises(InputError, match=cause):
        play(model, [], **{"agent": f"{outside.__file__}:count", **settings})
