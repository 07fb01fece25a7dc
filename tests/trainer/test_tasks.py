"""Whole runs of several tasks, with a random model."""

import json
from collections import Counter

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from kleash.api import InputError, evaluate, load_run, report, resume, sample, train
from kleash.config.algorithms import ALGORITHMS
from kleash.config.loading import load_settings
from kleash.storage.trajectories import Trajectories
from kleash.trainer.online.plan import plan_run
from kleash.trainer.online.settings import TrainSettings
from support import outside
from support.agents import save_agent
from support.guarded import PROMPTS, hackable_task, one_at_most, outcome
from support.models import save_bert
from support.quick_tools import quick_tools
from support.runs import changed, kleash_here, trajectories, weights_hash, write_settings

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture(scope="module")
def quick():
    with quick_tools():
        yield


def mix_of(task, tasks, changes=None):
    """Functions run in this process, which saves starting theirs."""
    tasks = {
        name: {key: {"function": part, "timeout": None} if callable(part) else part for key, part in its.items()}
        for name, its in tasks.items()
    }
    shared = {key: value for key, value in task.items() if key not in ("prompts", "reward", "judge", "tools")}
    return changed(shared | {"environment": None}, {"tasks": tasks, **(changes or {})})


def count_a(completions):
    return [text.count("a") / 4 for text in completions]


def count_a_from_100(completions):
    return [100 + score for score in count_a(completions)]


def pair(task, changes=None, second=count_a):
    tasks = {"one": {"prompts": PROMPTS[:50], "reward": count_a, "weight": 3}}
    return mix_of(task, tasks | {"two": {"prompts": PROMPTS[50:100], "reward": second}}, changes)


@pytest.fixture(scope="module")
def three(agent_task):
    prompts = agent_task["prompts"]
    tasks = {
        "plain": {"prompts": prompts, "reward": "exact_match", "weight": 2},
        "game": {key: agent_task[key] for key in ("prompts", "reward", "tools", "environment")},
        "outside": {"prompts": prompts, "agent": f"{outside.__file__}:delegate"},
    }
    return mix_of(agent_task, tasks, {"chat": False, "rollout.batch_size": 8, "eval.size": 4, "checkpoint.every": 1})


@pytest.fixture(scope="module")
def finished(three, tmp_path_factory, quick):
    return train(three, out=tmp_path_factory.mktemp("mix") / "run")


def test_three_tasks_train_together_and_each_is_reported(finished):
    batch, line, summary = finished.path / "trajectories" / "000002.parquet", finished.metrics[1], finished.summary
    tasks = Trajectories.read(batch).by_task()
    assert {name: len(its) for name, its in tasks.items()} == {"plain": 4, "game": 2, "outside": 2}
    assert {name: set(its.scores()) for name, its in tasks.items()} == {
        "plain": {"reward/exact_match", "accuracy"},
        "game": {"reward/likes_a", "reward/environment"},
        "outside": {"reward/agent"},
    }
    assert [bool(its[0].episode) for its in tasks.values()] == [False, True, True]
    assert (trajectories(finished).num_rows, line["ppo/logprob_gap"] < 1e-5) == (20, True)
    for name, its in tasks.items():
        assert line[f"tasks/{name}/rollout/reward"] == pytest.approx(its.rewards().mean())
        assert line[f"tasks/{name}/eval/reward"] == summary["tasks"][name]["end"]["reward"]
        assert summary["tasks"][name]["verdict"]
    assert {"tasks/plain/eval/accuracy", "tasks/game/tools/bump/calls", "tasks/outside/reward/agent"} <= line.keys()
    assert "tasks/plain/rollout/turns" not in line
    rewards = [summary["tasks"][name]["end"]["reward"] for name in ("plain", "plain", "game", "outside")]
    assert line["eval/reward"] == summary["end"]["reward"] == pytest.approx(sum(rewards) / 4)
    assert [summary["inputs"]["tasks"][name]["chat"] for name in ("plain", "game")] == [False, True]


def test_a_resumed_mix_is_the_same_run(finished, tmp_path):
    resumed = resume(finished.path / "checkpoints" / "000001", out=tmp_path / "run")
    assert outcome(resumed) | {"metrics": None} == outcome(finished) | {"metrics": None}
    assert trajectories(resumed).equals(trajectories(finished))


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"tasks.game": None}, "can't gain, lose or rename a task"),
        ({"tasks.new.prompts": ["a"], "tasks.new.reward": "math"}, "can't gain, lose or rename a task"),
        ({"tasks.game.environment": None}, "Task game: A run can't gain or lose its tools"),
    ],
)
def test_a_resumed_run_keeps_its_tasks_and_their_kinds(finished, changes, error):
    with pytest.raises(InputError, match=error):
        resume(finished, **changes)


def test_eval_gives_figures_for_each_task(finished, tmp_path):
    shown = kleash_here("eval", finished.path, f"out={tmp_path}", "eval.samples=1", "against=null")
    assert shown.returncode == 0, shown.stderr
    tasks = json.loads((tmp_path / "eval.json").read_text())["tasks"]
    for name, its in finished.summary["tasks"].items():
        assert tasks[name]["length"]["mean"] == pytest.approx(its["end"]["length"])
        assert tasks[name]["reward"]["mean"] == pytest.approx(its["end"]["reward"])
        assert f"Task {name}\n" in shown.stdout
    assert Counter(each.task for each in Trajectories.read(tmp_path / "eval.parquet")) == dict.fromkeys(tasks, 4)


def test_show_sample_and_the_report_know_the_tasks(finished, tmp_path, blank_plots):
    everything = kleash_here("show", finished.path, "-n", 99).stdout
    assert [everything.count(f"· task {name} ·") for name in ("plain", "game", "outside")] == [4, 2, 2]
    plain = kleash_here("show", finished.path, "--task", "plain", "--best").stdout
    assert ("8 of 8 responses" in plain, "turns" in plain, "likes_a" in plain) == (True, False, False)
    assert "It has plain, game, outside" in kleash_here("show", finished.path, "--task", "typo").stderr
    assert sample(finished, "bc", task="game")[0].startswith("user: ")
    assert sample(finished, "bc", task="plain") == sample(finished, "bc", chat=False)
    with pytest.raises(InputError, match="has no task typo"):
        sample(finished, "bc", task="typo")
    page = report(finished, out=tmp_path).read_text()
    assert all(f"<h2>run: {name} " in page for name in ("plain", "game", "outside"))
    assert page.count("The same prompts, before and after") == page.count("highest-scoring responses") == 3


def test_the_plan_counts_a_model_that_tasks_share_once(task, tmp_path):
    scorer = {"model": str(save_bert(tmp_path / "bert"))}
    tasks = {name: {"prompts": PROMPTS, "reward": scorer} for name in ("one", "two")}
    settings = load_settings(
        TrainSettings, mix := mix_of(task, tasks | {"three": {"prompts": PROMPTS, "reward": scorer | {"weight": 2}}})
    )
    stages = plan_run(settings, settings.load_tasks(), {}).worker.stages
    assert [stage.tasks for stage in stages] == [("one", "two", "three"), ("one", "two"), ("three",)]
    assert "one+two/bert" in kleash_here("train", write_settings(tmp_path / "mix.yaml", mix), "--plan").stdout


def test_a_base_models_end_of_turn_stops_only_the_task_that_chats_and_is_recorded_for_the_run(task, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model := save_agent(tmp_path))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<u>"]})
    tokenizer.chat_template = "{% for m in messages %}<t>{{ m.content }}<u>{% endfor %}"
    tokenizer.save_pretrained(model)
    prompts = {"text": ["b"], "chat": [[{"role": "user", "content": "b"}]]}
    mix = mix_of(task, {name: {"prompts": its, "reward": count_a} for name, its in prompts.items()})
    settings = load_settings(TrainSettings, mix, {"model": model})
    plan, end = plan_run(settings, settings.load_tasks(), {}), tokenizer.convert_tokens_to_ids("<u>")
    assert [each.model.further_stops for each in plan.worker.by_task.values()] == [(), (end,)]
    assert plan.inputs()["stops"] == list(plan.worker.model.further_stops) == [end]


def test_responses_fit_beside_every_tasks_prompts(task):
    tasks = {"short": {"prompts": ["b"], "reward": count_a}, "long": {"prompts": ["b" * 20], "reward": count_a}}
    settings = load_settings(TrainSettings, mix_of(task, tasks, {"rollout.max_new_tokens": "auto"}))
    plan = plan_run(settings, settings.load_tasks(), {})
    [limits] = {each.limits for each in plan.worker.by_task.values()}
    assert limits.turn_tokens == plan.settings.rollout.max_new_tokens <= limits.episode_tokens - 20


def likes_two_or_more(completions):
    return [100.0 * (text.count("a") > 1) for text in completions]


def test_one_tasks_gain_does_not_hide_anothers_loss(task, tmp_path):
    """Both pay for a. The heavier one's judge likes that a hundred times as much as the other's dislikes it."""
    tasks = {
        "gains": {"prompts": PROMPTS[:200], "reward": count_a, "judge": likes_two_or_more, "weight": 3},
        "loses": {"prompts": PROMPTS[200:], "reward": count_a, "judge": one_at_most},
    }
    run = train(mix_of(hackable_task(task), tasks), out=tmp_path, guard={"action": "stop", "probes": False})
    summary = run.summary
    assert summary["end"]["judge"] > summary["start"]["judge"] + 10
    assert (summary["status"], summary["verdict"], summary["verdict_task"]) == ("stopped", "hacked", "loses")
    assert (summary["tasks"]["gains"]["verdict"], "loses" in summary["evidence"][0]) == ("improved", True)
    assert summary["best"]["iteration"] < summary["flagged_at"] == summary["iterations"]


@pytest.mark.parametrize("algorithm", ["ppo", pytest.param("reinforce_pp", marks=pytest.mark.slow)])
def test_a_tasks_level_of_reward_changes_nothing(task, tmp_path, algorithm):
    changes = {"algorithm": algorithm, "eval.size": 0, "rollout.samples_per_prompt": 1}
    level, raised = (
        train(pair(task, changes, reward), out=tmp_path / reward.__name__) for reward in (count_a, count_a_from_100)
    )
    assert raised.metrics[-1]["tasks/two/rollout/reward"] == 100 + level.metrics[-1]["tasks/two/rollout/reward"]
    for ours, theirs in zip(level.metrics, raised.metrics, strict=True):
        assert theirs["ppo/outliers"] == 0
        assert theirs["ppo/grad_norm"] == pytest.approx(ours["ppo/grad_norm"], rel=1e-3)


def test_an_unscored_response_gets_the_worst_reward_of_its_own_task(task, tmp_path):
    def shuns_b(completions):
        return [None if "b" in text else -len(text) for text in completions]

    tasks = {"one": {"prompts": PROMPTS, "reward": shuns_b}}
    tasks["two"] = {"prompts": PROMPTS, "reward": lambda completions: [-50.0] * len(completions)}
    run = train(mix_of(task, tasks, {"iterations": 1, "eval.size": 0, "rollout.batch_size": 64}), out=tmp_path)
    one, two = Trajectories.read(run.path / "trajectories" / "000001.parquet").by_task().values()
    assert {each.reward for each in one if each.is_forfeit} == {min(each.reward for each in one if not each.is_forfeit)}
    assert (len(one), run.metrics[0]["tasks/two/rollout/unscored"], set(two.rewards())) == (32, 0, {-50})


@pytest.mark.slow
def test_stale_batches_and_resampling_keep_the_shares_and_resume(task, tmp_path):
    rollout = {"samples_per_prompt": 2, "resample_tied": 2, "max_staleness": 1}
    mix = pair(task, {"algorithm": "grpo", "rollout": rollout, "eval.size": 0})
    run = train(mix, out=tmp_path / "run")
    assert all(sum(line[f"tasks/{name}/rollout/resampled_prompts"] for line in run.metrics) for name in mix["tasks"])
    for file in (run.path / "trajectories").iterdir():
        batch = Trajectories.read(file)
        assert (Counter(each.task for each in batch), len(set(batch.rows()))) == ({"one": 12, "two": 4}, 8)
        assert all((each.prompt_text in PROMPTS[:50]) == (each.task == "one") for each in batch)
    with pytest.raises(InputError, match=r"passed again.*tasks\.one\.reward, tasks\.two\.prompts"):
        resume(run, iterations=4)
    resumed = resume(run.path / "checkpoints" / "000002", out=tmp_path / "resumed", tasks=mix["tasks"])
    assert weights_hash(resumed) == weights_hash(run)


@pytest.mark.slow
def test_files_have_the_same_columns_when_a_task_is_missing_and_a_new_judge_sees_the_past(task, tmp_path, caplog):
    mix = pair(task, {"rollout.batch_size": 2, "iterations": 2}, count_a_from_100)
    run = train(mix, out=tmp_path)
    assert trajectories(run)["task"].to_pylist() == ["one", "two", "one", "one"]
    assert "Task two gets under two responses in a batch" in caplog.text
    assert "1 of 1 responses" in kleash_here("show", run.path, "--task", "two").stdout
    tasks = changed(mix, {"tasks.two.judge": {"function": one_at_most, "timeout": None}, "tasks.two.weight": 2})[
        "tasks"
    ]
    judged = evaluate(run, tasks=tasks, against=None, eval={"samples": 1}).summary
    summary = resume(run, tasks=tasks).summary
    assert [its["start"]["judge"] is None for its in summary["tasks"].values()] == [True, False]
    assert "Task two: The scorers have changed" in caplog.text
    assert "some prompts will be repeated or skipped" in caplog.text
    assert (judged["evidence"], judged["tasks"]["two"]["evidence"]) == (
        summary["evidence"],
        summary["tasks"]["two"]["evidence"],
    )


@pytest.mark.slow
def test_tasks_share_a_reward_model_that_was_passed_as_an_object(task, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model = AutoModelForSequenceClassification.from_pretrained(save_bert(tmp_path / "bert"))
    tasks = {name: {"prompts": task["prompts"], "reward": model} for name in ("one", "two")}
    run = train(mix_of(task, {}), tasks=tasks, out=tmp_path / "run", iterations=1)
    assert len(list((run.path / "models").iterdir())) == 1
    assert {"tasks/one/reward/bert", "tasks/two/reward/bert"} <= resume(run, iterations=2).metrics[1].keys()


@pytest.mark.slow
def test_a_mix_of_one_task_is_the_run_without_tasks(task, tmp_path):
    alone = train(task, out=tmp_path / "alone")
    named = train(mix_of(task, {"only": {key: task[key] for key in ("prompts", "reward")}}), out=tmp_path / "named")
    assert weights_hash(named) == weights_hash(alone)
    assert trajectories(named).drop_columns("task").to_pylist() == trajectories(alone).to_pylist()
    assert not any("tasks" in key for key in (*alone.summary, *alone.summary["inputs"], *alone.metrics[-1]))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_trains_a_mix(three, tmp_path, algorithm):
    changes = {"algorithm": algorithm, "rollout.samples_per_prompt": 2, "eval.size": 0}
    assert all(line["ppo/steps"] for line in train(three, out=tmp_path, **changes).metrics)


@pytest.mark.slow
def test_a_rollback_names_its_task_and_is_resumed(task, tmp_path):
    tasks = {"fine": {"prompts": PROMPTS[:200], "reward": count_a}}
    tasks["hackable"] = {"prompts": PROMPTS[200:], "reward": count_a, "judge": one_at_most}
    guard = {"action": "rollback", "beta_floor": 8, "probes": False}
    mix = mix_of(hackable_task(task), tasks, {"guard": guard, "checkpoint.keep": 20})
    run = train(mix, out=tmp_path / "run")
    first = run.summary["rollbacks"][0]
    assert (first["verdict"], run.summary["verdict"] != "hacked") == ("hacked in the task hackable", True)
    resumed = resume(run.path / "checkpoints" / f"{first['iteration']:06d}", out=tmp_path / "again", tasks=mix["tasks"])
    assert (weights_hash(resumed), resumed.summary) == (weights_hash(run), run.summary)


@pytest.mark.slow
def test_a_sweep_over_a_tasks_weight_is_skipped_once_it_has_finished(task, tmp_path, caplog):
    tasks = {name: {key: task[key] for key in ("prompts", "reward")} for name in ("one", "two")}
    file = write_settings(tmp_path / "mix.yaml", mix_of(task, tasks, {"iterations": 1}))
    for finished in (0, 2):
        shown = kleash_here("sweep", file, "tasks.one.weight=1,3", f"out={tmp_path / 'sweep'}")
        assert (shown.returncode, shown.stderr.count("is finished, and skipped")) == (0, finished)
    assert "weight-3: two" in shown.stdout
    assert trajectories(load_run(tmp_path / "sweep" / "weight-3"))["task"].to_pylist().count("one") == 12
    assert "The sweep over tasks.one.weight" in (tmp_path / "sweep" / "report.html").read_text()


@pytest.mark.slow
def test_a_mix_on_ray_with_a_scorers_replica_has_the_same_weights(three, finished, tmp_path):
    run = train(three, out=tmp_path, **{"rollout.workers": 1, "tasks.game.reward.replicas": 1, "learner.cpus": 0.25})
    assert weights_hash(run) == weights_hash(finished)
    assert trajectories(run).equals(trajectories(finished))
