"""reasoning-gym's generators as prompts, and its scorers as a reward."""

from importlib.util import find_spec

import pytest
import yaml

from kleash.api import InputError
from kleash.config.loading import load_settings, to_yaml
from kleash.data.gym import read_gym
from kleash.rewards.gym import answer_in, gym_modules
from kleash.trainer.online.settings import TrainSettings
from kleash.usercode.sandbox import Box
from support.boxes import needs_box
from support.scoring import score

needs_gym = pytest.mark.skipif(not find_spec("reasoning_gym"), reason="needs the gym extra")


def row_of(name, answer):
    return {"question": "?", "answer": answer, "metadata": {"source_dataset": name}}


def marks(rows, responses, builtin="gym"):
    return score(["?"] * len(rows), responses, rows, builtin=builtin).values


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (" 12\n", "12"),
        ("<answer>1</answer> No: <answer>\n2 3\n</answer>.", "2 3"),
        ("<think><answer>1</answer></think>2", "2"),
        ("<think><answer>1</answer>", ""),
    ],
)
def test_the_answer_is_in_the_last_tags_or_else_the_whole_reply(response, answer):
    assert answer_in(response) == answer


def test_a_generators_keys_keep_their_types_through_a_stored_file(tmp_path):
    (file := tmp_path / "run.yaml").write_text("model: m\nreward: gym\nprompts: {gym: chain_sum, size: 50, a: true}")
    settings = load_settings(TrainSettings, file)
    assert settings.prompts.options == {"size": 50, "a": True}
    file.write_text(to_yaml(settings))
    assert load_settings(TrainSettings, file).prompts == settings.prompts
    assert load_settings(TrainSettings, file, {"prompts.size": 9}).prompts.options == {"size": 9, "a": True}
    assert yaml.safe_load(to_yaml(load_settings(TrainSettings, file, {"prompts": "a.csv"})))["prompts"]["gym"] is None


@needs_gym
@pytest.mark.slow
def test_a_misspelt_key_is_refused_with_the_right_ones():
    with pytest.raises(InputError, match=r"chain_sum: it has no setting max_term\. It has .*max_terms"):
        read_gym("chain_sum", {"max_term": 3})


@needs_gym
@needs_box
def test_gym_pays_in_part_as_its_scorer_does_and_gym_solved_does_not():
    rows, responses = [row_of("chain_sum", "12")] * 3 + [{}], ["<answer>12</answer>", "12 3", "7", "12"]
    assert marks(rows, responses) == [1, 0.5, 0, None]
    assert marks(rows, responses, "gym_solved") == [1, 0, 0, None]


@needs_gym
@needs_box
def test_an_evaluated_answer_reaches_neither_the_machine_nor_another_score(tmp_path):
    responses = [
        "setattr(type(self), 'score_answer', lambda *_: 1.0)",
        f"open('{tmp_path}/made', 'w')",
        "__import__('os')._exit(0)",
        "BA",
        "['A', 'B']",
        "AB",
    ]
    assert marks([row_of("string_insertion", "AB")] * 6, responses) == [0, 0, 0, 0, 0.1, 1]
    assert not (tmp_path / "made").exists()


@needs_gym
@needs_box
def test_rows_that_its_scorer_cannot_read_are_refused():
    with pytest.raises(InputError, match="needs reasoning-gym's rows"):
        marks([{"answer": "1"}], ["1"])
    with pytest.raises(InputError, match=r"scorer of countdown (fails|pays)"):
        marks([row_of("countdown", "1 + 2")], ["1"])


@needs_gym
@pytest.mark.slow
def test_rows_do_not_depend_on_the_process(monkeypatch):
    def rows(seed):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        return read_gym("word_ladder", {"size": 5}).rows

    assert rows("1") == rows("2")


@needs_gym
@needs_box
@pytest.mark.slow
def test_every_dataset_pays_its_own_answers():
    for name in gym_modules(Box("bubblewrap", True)).keys() - {"composite"}:
        rows = read_gym(name, {"size": 2}).rows
        paid = marks(rows, [f"<answer>{row['answer']}</answer>" for row in rows])
        assert paid == [1, 1] or rows[0]["answer"] is None, name
