"""Under `tasks.NAME.`, a setting is read, checked and stored as it is at the top."""

import pytest

from kleash.config.errors import InputError
from kleash.config.layers import parse_overrides
from kleash.config.loading import load_settings, to_yaml
from kleash.config.traits import A_FUNCTION, Circumstance, is_under, values_with
from kleash.trainer.online.settings import TrainSettings

FILE = """
model: gpt2
tasks:
  maths: {prompts: sums.jsonl, reward: math, weight: 2, eval: {prompts: test.jsonl}}
  agent: {prompts: [a.csv, b.csv], reward: [r.py:done, math], tools: [t.py:ls]}
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mix.yaml").write_text(FILE)
    return tmp_path / "mix.yaml"


def loaded(file, *overrides):
    return load_settings(TrainSettings, file, parse_overrides(overrides))


def test_each_task_has_the_settings_of_a_run_of_its_own(file):
    shared = ["tasks.maths.weight=3", "tasks.agent.reward.1.weight=-1", "rollout.max_turns=2", "eval.size=9"]
    mix, folder = loaded(file, *shared), file.parent
    alone = {"model": "gpt2", "prompts": [folder / "a.csv", folder / "b.csv"], "tools": f"{folder}/t.py:ls"}
    alone |= {"reward": [f"{folder}/r.py:done", {"builtin": "math", "weight": -1}]}
    expected = load_settings(TrainSettings, alone, parse_overrides(shared[2:]))
    assert (to_yaml(mix.by_task["agent"]), mix.weights) == (to_yaml(expected), {"maths": 3, "agent": 1})
    assert (mix.by_task["maths"].eval.prompts.path, mix.by_task["maths"].eval.size) == (folder / "test.jsonl", 9)
    assert [task.uses_chat for task in mix.by_task.values()] == [False, True]
    assert ("tasks.agent.tools.function", f"{folder}/t.py:ls") in values_with(mix, A_FUNCTION)
    assert is_under(TrainSettings, "tasks.agent.reward.0.replicas", Circumstance)
    assert list(loaded(file, "tasks.agent=null").by_task) == ["maths"]


@pytest.mark.parametrize(
    ("override", "error"),
    [
        ("reward=math", r"each has its own reward: set tasks\.NAME\.reward"),
        ("prompts=p.jsonl", "each has its own prompts"),
        ("judge=math", "each has its own judge"),
        ("agent=a.py:solve", "each has its own agent"),
        ("eval.prompts=p.jsonl", r"each has its own eval\.prompts"),
        ("tasks.a/b.prompts=p.jsonl", "which 'a/b' is not"),
        ("tasks.maths.weight=0", r"Bad setting tasks\.maths\.weight=0"),
        ("tasks.maths.wieght=2", r"Did you mean tasks\.maths\.weight\?"),
        ("tasks.maths.kl.beta=0", r"All tasks share kl\.beta"),
        ("tasks.maths.reward=null", r"tasks\.maths, there is nothing to learn"),
        ("tasks.maths.prompts=null", r"tasks\.maths, prompts may be left out only"),
        ("tasks.agent.agent=a.py:solve", r"tasks\.agent, an agent runs its own tools"),
        ("tasks.agent.reward.weight=2", r"as in tasks\.agent\.reward\.0\.weight=2"),
        ("tasks.maths.reward.replicas=1 rollout.workers=0", "replicas run on Ray"),
        ("tasks.agent=null rollout.max_turns=2", "max_turns has no effect"),
        ("tasks.maths.reward=null reference.model=big", r"tasks\.maths has no reward"),
        ("ppo.critic_from=reward", "the tasks share one critic"),
        ("tasks=[a,b]", "Bad setting tasks"),
        ("tasks.maths=math", "Bad setting tasks"),
    ],
)
def test_a_mistake_is_refused_by_name(file, override, error):
    with pytest.raises(InputError, match=error):
        loaded(file, *override.split())


def test_a_secret_in_a_tasks_scorer_is_not_stored_and_is_asked_for_again(file):
    url = "tasks.maths.reward.url=http://localhost:1/score?key=Zx81kQ0pLm39Tt7w"
    stored = to_yaml(given := loaded(file, url))
    assert "Zx81kQ0pLm39Tt7w" not in stored
    file.write_text(stored)
    with pytest.raises(InputError, match=r"give these again.*tasks\.maths\.reward\.0\.url"):
        loaded(file)
    assert loaded(file, url).tasks == given.tasks


def test_tasks_from_elsewhere_are_stored_and_read_back(file):
    given = loaded(
        file,
        "tasks.sums={prompts: {gym: chain_sum, size: 50}, reward: gym}",
        "tasks.agent.tools.1.mcp=[python, server.py]",
        "tasks.game.environment.openenv=http://localhost:8000",
    )
    assert (given.tasks["sums"].prompts.options, len(given.tasks["agent"].tools)) == ({"size": 50}, 2)
    file.write_text(to_yaml(given))
    assert loaded(file).tasks == given.tasks
