"""Whole runs whose model's text runs in the sandbox."""

import pytest

from kleash.api import InputError, resume, train
from support.agents import call, play, save_agent
from support.boxes import needs_box
from support.quick_tools import quick_tools
from support.runs import weights_hash

PRINTS = [call("python", code="print(6 * 7)"), "Done."]


@needs_box
@pytest.mark.slow
def test_the_policy_has_an_interpreter(tmp_path, monkeypatch):
    model = str(save_agent(tmp_path))
    with quick_tools():
        assert play(model, PRINTS, tools=["python"]).observations == ["42"]
        monkeypatch.setenv("PATH", str(tmp_path))
        with pytest.raises(InputError, match="apt install bubblewrap"):
            play(model, PRINTS, tools=["python"])
        assert play(model, PRINTS, tools=["python"], sandbox="none").observations == ["42"]


@pytest.mark.slow
def test_a_users_tool_follows_the_setting_and_stops_the_run_without_a_box(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(
        'from kleash.api import run_code\ndef six() -> str:\n    """Six."""\n    return run_code("print(6)").stdout\n'
    )
    monkeypatch.setenv("PATH", str(tmp_path))
    model, turns, tools = str(save_agent(tmp_path / "model")), [call("six"), "Done."], [f"{tmp_path}/own.py:six"]
    assert play(model, turns, tools=tools, sandbox="none").observations == ["6\n"]
    with pytest.raises(InputError, match="apt install bubblewrap"):
        play(model, turns, tools=tools)


@pytest.mark.slow
def test_sandbox_none_reaches_rays_workers_and_code_gives_an_accuracy(task, tmp_path):
    rows = [{"prompt": f"{n}:", "inputs": [""], "outputs": ["right"]} for n in range(60)]
    (tmp_path / "own.py").write_text(
        "from kleash.api import run_code\n"
        "def outside(completions):\n"
        "    return [float(run_code(f'open({__file__!r})').exit_code == 0)] * len(completions)\n"
    )
    reward = ["code", f"{tmp_path}/own.py:outside"]
    run = train(task, out=tmp_path / "run", prompts=rows, reward=reward, sandbox="none", rollout={"workers": 1})
    assert run.metrics[-1]["reward/outside"] == 1
    assert run.metrics[-1]["eval/accuracy"] == 0


@needs_box
@pytest.mark.slow
def test_a_run_on_a_generator_resumes_to_the_same_weights(task, tmp_path, caplog):
    pytest.importorskip("reasoning_gym")
    model, prompts = save_agent(tmp_path / "model"), {"gym": "chain_sum", "size": 60, "max_digits": 1}
    given = {"model": model, "prompts": prompts, "reward": "gym", "judge": "gym_solved"}
    whole = train(task, out=tmp_path / "whole", iterations=3, **given)
    train(task, out=tmp_path / "part", iterations=2, **given)
    assert weights_hash(resume(tmp_path / "part", iterations=3)) == weights_hash(whole)
    assert "have changed" not in caplog.text
