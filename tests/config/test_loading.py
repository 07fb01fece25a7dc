from pathlib import Path

import pytest

from kleash.config.errors import InputError
from kleash.config.layers import parse_overrides
from kleash.config.loading import load_settings, to_yaml
from kleash.config.train import TrainSettings

MINIMAL = {"model": "org/model", "prompts": "prompts.jsonl", "reward": {"model": "org/scorer", "label": "GOOD"}}


def load(*overrides, config=MINIMAL):
    return load_settings(TrainSettings, config, parse_overrides(overrides))


def test_paths_start_at_the_file_in_a_file_and_at_the_working_directory_in_overrides(tmp_path, monkeypatch):
    (tmp_path / "project" / "sft").mkdir(parents=True)
    file = tmp_path / "project" / "run.yaml"
    file.write_text("model: sft\nprompts: p.jsonl\nout: ../runs\nreward: [{function: 'r.py:f'}, {model: org/name}]\n")
    monkeypatch.chdir(tmp_path)
    settings = load("eval.prompts=e.jsonl", config="project/run.yaml")
    assert (settings.model, settings.reward[1].model) == (str(tmp_path / "project/sft"), "org/name")
    assert (settings.prompts.path, settings.out) == (tmp_path / "project/p.jsonl", tmp_path / "runs")
    assert settings.reward[0].function == f"{tmp_path}/project/r.py:f"
    assert settings.eval.prompts.path == tmp_path / "e.jsonl"


def test_a_value_is_read_as_its_settings_type_and_text_stays_text(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text("model: m\nprompts: {path: p.csv, column: no}\nreward: {model: r, label: 007}\nppo: {lr: 1e-4}\n")
    settings = load(
        "system_prompt=Be brief: 1e5 # really", "rollout.stop=[1.0, yes]", "ppo.value_clip=null", config=file
    )
    assert (settings.prompts.column, settings.reward[0].label, settings.ppo.lr) == ("no", "007", 1e-4)
    assert (settings.system_prompt, settings.rollout.stop) == ("Be brief: 1e5 # really", ("1.0", "yes"))
    assert settings.ppo.value_clip is None


def test_a_new_prompts_file_keeps_the_column_and_a_new_kind_of_scorer_drops_the_old_keys():
    settings = load("prompts.column=body", "prompts=other.csv", "reward.function=r.py:f")
    assert (settings.prompts.path, settings.prompts.column) == (Path("other.csv").absolute(), "body")
    assert (settings.reward[0].kind, settings.reward[0].label) == ("function", None)


def test_one_scorer_of_a_list_is_changed_by_its_index():
    settings = load("reward.1=exact_match", "reward.0.weight=2")
    assert [(scorer.kind, scorer.weight) for scorer in settings.reward] == [("model", 2), ("builtin", 1)]


def test_stored_settings_load_as_they_were(tmp_path):
    settings = load("system_prompt='null'\n— ü", "judge=exact_match", "rollout.stop=007", "kl.target=6", "ppo.lr=1e-7")
    (tmp_path / "config.yaml").write_text(to_yaml(settings))
    assert to_yaml(load(config=tmp_path / "config.yaml")) == to_yaml(settings)
    assert to_yaml(settings).startswith("format: 1\n")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("kl.betta=1", "Unknown setting kl.betta. Did you mean kl.beta?"),
        ("beta=1", "Did you mean kl.beta?"),
        ("rolout.workers=1", "Unknown setting rolout.workers. Did you mean rollout.workers?"),
        ("reward.lable=x", "Did you mean reward.label?"),
        ("kl_coef=1", "Did you mean kl.beta?"),
        ("learning_rate=1", "Did you mean ppo.lr?"),
        ("reward=exact-match", "'exact_match' or 'math'"),
        ("reward.weight=0", "nothing to learn"),
        ("run.yaml", "may come before the overrides"),
        ("kl.beta=-1", "kl.beta=-1: it should be greater than or equal to 0"),
        ("kl.beta=nan", "kl.beta=nan: it should be a finite number"),
        ("kl=3", "it is a section"),
        ("kl.placement=both", "'reward' or 'loss'"),
        ("rollout.workers=many", "a valid integer, or it should be 'auto'"),
        ("rollout.samples_per_prompt=5", "multiple of samples_per_prompt"),
        ("ppo.minibatches=64", "more than rollout.batch_size"),
        ("kl.horizon=5", "only with a target"),
        ("reward.column=answer", "column does not apply to a model scorer"),
        ("reward.function=reward.py", "file.py:name"),
        ("reward.7.weight=1", "There is no reward.7"),
        ("reward=[]", "at least 1 item"),
        ("cluster.address=ray://head:10001", "auto, local or HOST:PORT"),
        ("format=2", "upgrade kleash"),
        ("seed", "key=value"),
        ("kl={beta: [}", "not valid YAML"),
    ],
)
def test_a_bad_setting_is_named_with_its_cause(override, message):
    with pytest.raises(InputError) as error:
        load(override)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seed: 1\n", "Missing settings: model, prompts, reward"),
        (b"seed: 1\nkl: {}\nseed: 2\n", "line 3, is not valid YAML: seed is set twice"),
        (b"- model\n", "key: value"),
        (b"model: \xff\n", "UTF-8"),
        (b"kl: &loop {beta: *loop}\n", "Unknown setting kl.beta.beta"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    (tmp_path / "run.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(config=tmp_path / "run.yaml")
