import json
from pathlib import Path

import pytest

from kleash.config.errors import InputError
from kleash.config.layers import parse_overrides
from kleash.config.loading import load_settings, to_yaml
from kleash.trainer.online.settings import TrainSettings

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
    assert (settings.reward[0].kind, "label" in settings.reward[0].model_dump()) == ("function", False)


def test_one_scorer_of_a_list_is_changed_by_its_index():
    settings = load("reward.1=exact_match", "reward.0.weight=2")
    assert [(scorer.kind, scorer.weight) for scorer in settings.reward] == [("model", 2), ("builtin", 1)]


def test_stored_settings_load_as_they_were(tmp_path):
    settings = load("system_prompt='null'\n— ü", "judge=exact_match", "rollout.stop=007", "kl.target=6", "ppo.lr=1e-7")
    (tmp_path / "config.yaml").write_text(to_yaml(settings))
    assert to_yaml(load(config=tmp_path / "config.yaml")) == to_yaml(settings)
    assert to_yaml(settings).startswith("format: 2\n")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("kl.betta=1", "Unknown setting kl.betta. Did you mean kl.beta?"),
        ("beta=1", "Did you mean kl.beta?"),
        ("rolout.workers=1", "Unknown setting rolout.workers. Did you mean rollout.workers?"),
        ("reward.lable=x", "Did you mean reward.label?"),
        ("kl_coef=1", "Did you mean kl.beta?"),
        ("learning_rate=1", "Did you mean ppo.lr?"),
        ("reward=exact-match", "'exact_match', 'math', 'code'"),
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
        ("reward=[]", "nothing to learn: give a reward"),
        ("cluster.address=ray://head:10001", "auto, local or HOST:PORT"),
        ("format=3", "upgrade kleash"),
        ("guard.strict=true", "no guard.strict; remove it, and raise guard.min_change"),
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
        ("model:\xa0m\nseed: 1\n".encode(), "Line 1 has a no-break space where YAML needs a plain space"),
        (b"kl:\n\tbeta: 1\n", "Line 2 has a tab"),
        (b"- model\n", "key: value"),
        (b"model: \xff\n", "UTF-8"),
        (b"kl: &loop {beta: *loop}\n", "line 1, is not valid YAML: this value holds an alias of itself"),
        (b"reward: &loop [*loop]\n", "an alias of itself"),
        (b"seed: !!int x\n", "a tag or an escape doesn't fit"),
        (b'system_prompt: "\\ud83d"\n', "system_prompt: it holds half of a surrogate pair"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    (tmp_path / "run.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(config=tmp_path / "run.yaml")


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_nested_aliases_are_refused_before_they_are_expanded(tmp_path, form):
    levels = [f"&a{level + 1} " + form.format(", ".join([f"*a{level}"] * 9)) for level in range(12)]
    value = f"[&a0 {{prompt: a}}, {', '.join(levels)}]"
    (tmp_path / "run.yaml").write_text(f"prompts: {value}\n")
    with pytest.raises(InputError, match="aliases expand to more than 100,000 values"):
        load(config=tmp_path / "run.yaml")
    with pytest.raises(InputError, match="aliases expand"):
        load(f"prompts={value}")


def test_aliases_and_merge_keys_share_settings(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "model: m\nprompts: &data {path: p.csv, column: body}\n"
        "eval: {prompts: {<<: *data, path: e.csv}}\nreward: math\n"
    )
    held_out = load(config=tmp_path / "run.yaml").eval.prompts
    assert (held_out.path, held_out.column) == (tmp_path / "e.csv", "body")


def test_settings_that_hold_themselves_are_refused():
    loop = {}
    loop["beta"] = loop
    with pytest.raises(InputError, match=r"Unknown setting kl\.beta\.beta"):
        load(config={"kl": loop})


def test_an_emoji_that_json_wrote_as_two_escapes_is_one_character(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({**MINIMAL, "system_prompt": "Smile 🙂"}))
    settings = load(f"rollout.stop={json.dumps(['🙂'])}", config=tmp_path / "run.json")
    assert (settings.system_prompt, settings.rollout.stop) == ("Smile 🙂", ("🙂",))


def test_a_no_break_space_after_a_key_is_not_part_of_it(tmp_path):
    (tmp_path / "run.yaml").write_bytes("model\xa0: m\nprompts: p.csv\nreward: math\n".encode())
    assert load(config=tmp_path / "run.yaml").model == "m"


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (parse_overrides(["system_prompt=caf\udce9"]), "system_prompt"),
        (parse_overrides(['rollout.stop=["a", "\\ud83d"]']), "rollout.stop"),
        (parse_overrides(["s\udce9ed=1"]), "s\\udce9ed"),
        ({"chat_template_kwargs": {"tools": [{"name": "\ud83d"}]}}, "chat_template_kwargs.tools"),
        ({"out": Path("runs/\udcff")}, "out"),
        ({"prompts": "~\ud83d/p.csv"}, "prompts.path"),
        ({"reward": [{"function": "\udcff.py:f"}]}, "reward.function"),
    ],
    ids=range(7),
)
def test_a_lone_surrogate_in_a_setting_is_named(given, name):
    with pytest.raises(InputError) as error:
        load_settings(TrainSettings, MINIMAL, given)
    assert str(error.value).startswith(f"Bad setting {name}: it holds half of a surrogate pair")


def test_a_lone_surrogate_in_the_name_of_a_settings_file_is_explained():
    with pytest.raises(InputError, match=r"settings file run\\ud83d.yaml: it holds half"):
        load(config="run\ud83d.yaml")


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("max_completion_length", r"Did you mean rollout\.max_new_tokens"),
        ("beta", r"Did you mean kl\.beta\? The same number is another leash"),
        ("ppo.learning_rate", r"Did you mean ppo\.lr"),
        ("use_vllm", "Did you mean rollout.engine"),
        ("vllm_mode", "no equivalent: with rollout.engine=vllm, each worker starts its own server"),
    ],
)
def test_a_name_of_trls_gets_ours(key, hint):
    with pytest.raises(InputError, match=hint):
        load_settings(TrainSettings, {"model": "m", "prompts": ["a"], "reward": "math", key: 1})
