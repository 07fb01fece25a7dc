import pytest
import yaml

from kleash.config.algorithms import ALGORITHMS
from kleash.config.errors import InputError
from kleash.config.layers import flattened
from kleash.config.loading import load_settings, to_yaml
from kleash.trainer.offline.dpo import DPOSettings
from kleash.trainer.online.settings import TrainSettings

BASE = {"model": "m", "prompts": "p.txt", "reward": "math"}


def keys(*layers):
    return flattened(load_settings(TrainSettings, *layers).model_dump(mode="json"))


def test_ppo_is_the_defaults():
    assert keys({**BASE, "algorithm": "ppo"}) == keys(BASE)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_is_only_its_keys_and_the_stored_file_shows_them(name, tmp_path):
    settings = load_settings(TrainSettings, {**BASE, "algorithm": name})
    assert keys(BASE, ALGORITHMS[name]) == keys(yaml.safe_load(to_yaml(settings))) | {"algorithm": "ppo"}
    (tmp_path / "config.yaml").write_text(to_yaml(settings))
    assert keys(tmp_path / "config.yaml", {"algorithm": "ppo"}) == keys(BASE)


def test_another_algorithm_over_a_stored_file_brings_its_own_epochs_unless_they_were_chosen(tmp_path):
    def as_ppo(**ppo):
        stored = load_settings(TrainSettings, {**BASE, "algorithm": "grpo", "lora.rank": 4, "ppo": ppo})
        (tmp_path / "config.yaml").write_text(to_yaml(stored))
        return [keys(tmp_path / "config.yaml", {"algorithm": "ppo"})[key] for key in ("ppo.epochs", "ppo.lr")]

    assert (as_ppo(), as_ppo(epochs=3, lr=1e-3)) == ([2, "auto"], [3, 1e-3])
    assert keys({**BASE, "ppo.epochs": 2}, {"algorithm": "grpo"})["ppo.epochs"] == 2


def test_a_teacher_is_learned_from_under_an_algorithm_that_has_no_leash():
    changes = [{"reference.model": "teacher"}, {"reference.model": "none"}, {"reference.model": "t", "kl.beta": 0}]
    assert [keys({**BASE, "algorithm": "dapo", **change})["kl.beta"] for change in changes] == [0.05, 0, 0]


def test_keys_beside_an_algorithm_win_in_either_order():
    for layer in ({"algorithm": "dapo", "ppo.clip_high": 0.5}, {"ppo": {"clip_high": 0.5}, "algorithm": "dapo"}):
        for found in (keys({**BASE, **layer}), keys(BASE, layer)):
            assert (found["ppo.clip_high"], found["ppo.advantage"]) == (0.5, "grpo")


def test_as_an_override_it_replaces_the_files_values_for_its_keys_and_says_so(caplog):
    file = {**BASE, "kl": {"beta": 0.3}, "ppo": {"clip": 0.2, "lr": 0.5, "critic_lr": 0.1}}
    found = keys(file, {"algorithm": "dr_grpo"})
    assert (found["kl.beta"], found["ppo.lr"], found["ppo.critic_lr"]) == (0, 0.5, None)
    assert "algorithm=dr_grpo replaces kl.beta=0.3 (now 0), ppo.critic_lr=0.1 (now null). " in caplog.text
    assert file["kl"] == {"beta": 0.3}


def test_a_functions_file_is_relative_to_the_settings_file(tmp_path):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({**BASE, "ppo": {"loss": "own.py:f", "advantage": "own.py:g"}}))
    found = keys(tmp_path / "run.yaml")
    assert (found["ppo.loss"], found["ppo.advantage"]) == (f"{tmp_path}/own.py:f", f"{tmp_path}/own.py:g")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": "dpo"}, "`kleash dpo`"),
        ({"ppo.loss": "dapo"}, "set algorithm=dapo"),
        ({"algorithm": ["grpo"]}, "'ppo', 'grpo'"),
        ({"ppo.loss": "gpso"}, "clip, gspo, cispo, or file.py:name"),
        ({"ppo.loss": None}, "clip, gspo, cispo, or file.py:name"),
        ({"ppo.advantage": "dr_grpo"}, "samples_per_prompt of 2 or more"),
        ({"algorithm": "grpo", "rollout.batch_size": 12}, "samples_per_prompt, which is 8"),
        ({"reference.model": "teacher", "reward": None, "kl.target": 1}, "there is none"),
        ({"rollout.resample_tied": 2}, "samples_per_prompt must be 2"),
        ({"ppo.overlong_tokens": 257}, "max_new_tokens"),
        ({"ppo.overlong_tokens": 25, "rollout.max_new_tokens": 24}, "max_new_tokens"),
        ({"rollout.top_p": 0}, "greater than 0"),
        ({"reference.model": "none"}, "kl.beta must be 0"),
        ({"reference.model": "none", "kl.beta": 0, "guard.action": "rollback"}, "rollback raises kl.beta"),
        ({"reference.model": "none", "kl.beta": 0, "reward": None}, "nothing to learn"),
        ({"reference.model": "teacher", "kl.beta": 0, "reward": None}, "kl.beta must be above 0"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        keys(BASE, changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout.max_new_tokens": 5}, "rollout has no effect"),
        ({"judge": "math", "rollout.batch_size": 5}, "Unknown setting rollout.batch_size"),
        ({"judge": "math", "guard.action": "rollback"}, "'warn' or 'stop'"),
        ({"judge": "math", "eval.size": 0}, "would go unused"),
        ({"reference.model": "teacher"}, "always the starting model"),
        ({"beta": 0}, "greater than 0"),
    ],
    ids=str,
)
def test_dpo_refuses_keys_that_would_do_nothing(changes, message):
    with pytest.raises(InputError, match=message):
        load_settings(DPOSettings, {"model": "m", "data": "d.jsonl"}, changes)
