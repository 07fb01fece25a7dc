import logging
from contextlib import closing
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from kleash.data.rows import Rows
from kleash.models.compute import Compute
from kleash.models.source import find_model
from kleash.rewards import answer_columns as choosing
from kleash.rewards.checkers import answer_in, exact_match
from kleash.rewards.math_answers import math_match
from kleash.rewards.protocol import ScoringBatch
from kleash.rewards.spec import ScorerRole
from kleash.trainer.workers import scorers_of
from support.models import save_causal
from support.runs import plan_of
from support.scoring import score

PROOF = "Suppose that n is even. Then 2 divides it, and the claim follows for all 3 cases."
SOLUTION = "Each of the 6 has 7 pens.\n#### 42"


@pytest.mark.parametrize("check", [exact_match, math_match])
@pytest.mark.parametrize(
    ("completion", "mark"),
    [
        ("<think>Is it 5?</think>\n6", 1),
        ("Is it 5?</think>\n6", 1),
        ("[THINK]5[/THINK]6", 1),
        ("<think>\n6", 0),
        (r"<think>Perhaps \boxed{6}", 0),
        (r"<think>5</think><think>\boxed{6}", 0),
        (r"\boxed{6}</think>", 0),
    ],
)
def test_only_what_follows_a_finished_thought_is_an_answer(check, completion, mark):
    assert check(completion, "6") == mark


def test_a_thought_that_the_prompt_opened_must_end_too(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(save_causal(tmp_path, chat=True))
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.chat_template = "{{ messages[0].content }}<think>\n{% if off %}</think>\n{% endif %}"
    tokenizer.save_pretrained(tmp_path)
    chat, completions, rows = [{"role": "user", "content": "a"}], ["6", "5</think>6", "6"], [{"answer": 6}] * 3
    ids = [tokenizer.apply_chat_template(chat, return_dict=False, off=off) for off in (False, False, True)]
    scores = score([chat] * 3, completions, rows, find_model(str(tmp_path)), ids, builtin="exact_match")
    assert scores.values == [0, 1, 1]
    assert score(["A: <think>\n", "A: <think>", "A:"], completions, rows, builtin="math").values == [0, 1, 1]


def test_exact_match_passes_over_how_a_cell_was_stored():
    cells = {
        "café": "cafe\u0301",
        "a\nb": "a\r\nb",
        "0.0000001": 1e-7,
        "1e-07": 1e-7,
        "300": 300.0,
        "Oslo": {"text": ["Bergen", "Oslo"], "answer_start": [3, 9]},
        "7": [{"role": "assistant", "content": "7"}],
    }
    rows = [{"answer": cell} for cell in cells.values()]
    assert score(["p"] * len(rows), list(cells), rows, builtin="exact_match").values == [1] * len(rows)


@pytest.mark.parametrize(
    ("stop", "marks"),
    [
        ("</answer>", {r"<answer>\frac{1}{2}</answer>": 1, "3 steps. <answer>\n2^{-1}\n</answer>": 1, "<answer>2^": 0}),
        ("\n", {"<answer>sin(pi/6)\n": 1, "\\boxed{0.5\n": 0}),
        ("}", {r"\boxed{1/2}": 1, r"\boxed{1/2": 0, r"\boxed{\frac{1}": 0}),
        ("}$.", {r"It is $\boxed{\frac{1}{2}}$.": 1}),
        (r"\)", {r"The share is \(1 - 1/2\)": 1}),
        ("\n2.", {"It is 0.5\n2.": 1}),
    ],
)
def test_a_marker_counts_as_closed_if_the_stop_string_closed_it(stop, marks):
    policy = SimpleNamespace(
        tokenizer=lambda: SimpleNamespace(chat_template=None),
        decoder=lambda: lambda ids: bytes(ids).decode(),
        bundles=(),
    )
    seen, ids = [text.removesuffix(stop) for text in marks], [list(text.encode()) for text in marks]
    rows = [{"answer": "2^{-1}"}] * len(marks)
    scores = score(["p"] * len(marks), seen, rows, policy, completion_ids=ids, stops=["Q:", stop], builtin="math")
    assert scores.values == list(marks.values())


@pytest.mark.parametrize(
    ("checker", "formed", "misformed"),
    [
        (
            "math",
            ["6", "It is 7.", r"\boxed{x}", "north"],
            ["", "<think>6", r"\boxed{6", "Sorry, but that one has me beaten."],
        ),
        ("exact_match", ["6", "7", "<think>a b c d</think> 7", "New York"], ["", "<think>6", "The answer is 6.", " "]),
    ],
)
def test_a_checker_reports_the_share_of_responses_with_no_answer_in_its_form(checker, formed, misformed):
    rows = [{"answer": "6"}] * 9 + [{"answer": None}]
    scores = score(["p"] * 10, [*formed, *misformed, "6", ""], rows, builtin=checker)
    assert scores.metrics == {"misformed": pytest.approx(4 / 9)}


def test_the_checker_of_a_run_knows_its_stop_strings(task):
    rows, text = [{"prompt": "a:", "answer": "abed"}], "<answer>abed"
    plan = plan_of({**task, "prompts": rows}, {"reward": "math", "rollout.stop": ".", "eval.size": 0})
    [spec] = scorers_of(plan.worker)
    with closing(spec.build(Compute())) as scorer:
        scorer.decode = lambda ids: bytes(ids).decode()
        batch = ScoringBatch(
            ["a:"] * 2, [text] * 2, [list(f"{text}{end}".encode()) for end in (".", "")], rows * 2, [0, 0]
        )
        assert scorer.score(batch).values == [1, 0]


def test_an_answer_that_is_a_place_among_the_options_is_that_choice():
    rows = [{"choices": ["3", "2", "1", "0"], "answer": 1}] * 5 + [{"choices": ["tin", "zinc"], "answer": 0}] * 3
    marks = {"B": 1, "(B) 2": 1, "2": 1, "1": 0, "(C) 2": 0, "The answer is A.": 1, "tin": 1, "zinc": 0}
    assert score(["p"] * 8, list(marks), rows, builtin="math").values == list(marks.values())


@pytest.mark.parametrize("rows", [[([1, 2, 0], 1), ([2, 5, 7], 2)], [(["tin", "zinc"], 1), (["tin", "zinc"], 2)]])
def test_an_answer_that_is_an_option_or_counts_from_one_is_no_place(rows):
    [column] = chosen([{"options": options, "answer": answer} for options, answer in rows])
    assert column.options is None


def chosen(*datasets, **settings):
    datasets = [Rows(f"file{number}", rows) for number, rows in enumerate(datasets)]
    return choosing.answer_columns(
        ScorerRole("mine", "reward"), datasets, settings.get("column"), settings.get("builtin", "math")
    )


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"solution": [PROOF], "final_answer": ["$42$"]}, "final_answer"),
        ({"answer": PROOF, "Final Answer": "42"}, "Final Answer"),
        ({"answer": SOLUTION, "ground_truth": "42"}, "ground_truth"),
        ({"solution": None, "target": "42"}, "target"),
        ({"answer": SOLUTION, "correct_answer": True}, "answer"),
        ({"answer": True, "label": "algebra"}, "answer"),
        ({"answer": None, "solution": SOLUTION}, "solution"),
        ({"answer": SOLUTION, "label": "algebra"}, "answer"),
        ({"answer": "42", "final_answer": "41"}, "answer"),
    ],
)
def test_the_short_answer_is_preferred_to_a_proof_and_the_run_says_so(row, column, caplog):
    caplog.set_level(logging.INFO, "kleash")
    assert [found.path for found in chosen([row] * 3)] == [(column,)]
    assert [record.levelname for record in caplog.records] == ["INFO"]
    assert f"reads answers from the column {column} of file0" in caplog.text


def test_each_dataset_is_marked_by_its_own_column():
    training, evaluation = {"solution": SOLUTION}, {"solution": PROOF, "final_answer": "8"}
    columns = chosen([training], [evaluation])
    assert [answer_in(row, columns) for row in (training, evaluation)] == [SOLUTION, "8"]


@pytest.mark.parametrize(
    ("checker", "answer", "warning"),
    [
        ("math", PROOF, "1 of 3 rows hold prose that marks no final answer"),
        ("math", "", "1 of 3 rows have no answer"),
        ("math", {"value": 3}, "1 of 3 rows have no answer"),
        ("math", r"1 \heartsuit \oplus", "can't read 1 of the 2 formulas"),
        ("exact_match", SOLUTION, "1 of 3 rows hold a long or worked answer"),
    ],
)
def test_gold_answers_that_cannot_be_checked_are_named(checker, answer, warning, caplog):
    chosen([{"answer": gold} for gold in ("7", answer, r"\sqrt{2}")], builtin=checker)
    [message] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert warning in message
    assert "file0, row 2" in message


def test_a_large_dataset_is_only_sampled(monkeypatch, caplog):
    parsed = []
    monkeypatch.setattr(choosing, "is_readable", lambda gold: not parsed.append(gold))
    chosen([{"answer": rf"\sqrt{{{number}}}" if number < 90_000 else None} for number in range(100_000)])
    assert len(parsed) == 50
    assert "200 of 2000 sampled rows have no answer" in caplog.text


def test_a_topic_is_not_preferred_to_an_answer_in_words():
    [found] = chosen([{"answer": "She has 5 apples left in the end.", "label": "algebra"}])
    assert found.path == ("answer",)


def begun(text):
    return [{"role": "user", "content": "?"}, {"role": "assistant", "content": text, "prefix": True}]


@pytest.mark.parametrize(
    ("prompt", "is_open"),
    [
        *((begun(text), True) for text in ("Let me see.\n<think>", "<think>Okay, x")),
        ("User: ?\nAssistant: <think>\nOkay, x", True),
        (begun("<think>Easy.</think>"), False),
        ("Reason in <think> tags.\nWhat is it?", False),
    ],
)
def test_a_response_that_never_leaves_the_thought_that_its_prompt_began_has_no_answer(prompt, is_open):
    scores = score([prompt] * 2, ["Maybe it is 12", "Hm.</think>12"], [{"answer": 12}] * 2, builtin="math")
    assert scores.values == [not is_open, 1]
