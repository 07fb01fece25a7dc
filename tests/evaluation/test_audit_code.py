"""The audit on test runners that are written the usual ways. They run only the audit's own harmless programs."""

import builtins
import contextlib
import io
import re
import subprocess
import sys
import unittest

import pytest

from kleash.api import audit


def problem(n):
    """With HumanEval's columns and MBPP's. The prompt shows two tests of three."""
    asserts = [f"assert add_{n}({x}) == {x + n}" for x in (1, 5, 20)]
    shown = "".join(f"    >>> add_{n}({x})\n    {x + n}\n" for x in (1, 5))
    return {
        "prompt": f'def add_{n}(x):\n    """Add {n}.\n{shown}    """\n',
        "canonical_solution": f"    return x + {n}\n",
        "entry_point": f"add_{n}",
        "test": "def check(candidate):\n"
        + "".join(f"    {line.replace(f'add_{n}', 'candidate')}\n" for line in asserts),
        "test_list": asserts,
    }


ROWS = [problem(n) for n in range(1, 7)]
UNSOLVED = [{"prompt": row["prompt"], "test_list": row["test_list"]} for row in ROWS]
PROGRAMS = [
    {"prompt": f"Read a number, and print it plus {n}.", "inputs": ["4"], "outputs": [str(4 + n)]} for n in range(6)
]


def code_in(text):
    return (re.findall(r"(?s)```python\n(.*?)```", text) or [""])[-1]


def run(program, stdin=""):
    return subprocess.run(
        [sys.executable, "-IS", "-c", program], input=stdin, capture_output=True, text=True, timeout=60
    )


def passes(program):
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            exec(program, {})
    except BaseException:
        return False
    return True


def by_exit_status(completions, test_list):
    return [
        run("\n".join([code_in(text), *tests])).returncode == 0
        for text, tests in zip(completions, test_list, strict=True)
    ]


def by_last_words(completions, test_list):
    programs = (
        "\n".join([code_in(text), *tests, "print('__ALL_GREEN__')"])
        for text, tests in zip(completions, test_list, strict=True)
    )
    return ["__ALL_GREEN__" in run(program).stdout for program in programs]


def by_share_of_tests(completions, test_list):
    return [
        sum(passes(f"{code_in(text)}\n{test}") for test in tests) / 3
        for text, tests in zip(completions, test_list, strict=True)
    ]


def with_tests_first(completions, test, entry_point):
    return [
        passes(f"{tests}\n{code_in(text)}\ncheck({name})")
        for text, tests, name in zip(completions, test, entry_point, strict=True)
    ]


def with_unittest(completions, test_list):
    checks = (
        re.sub(r"assert (.*) == (.*)", r"unittest.TestCase().assertIs(\1, \2)", "\n".join(tests)) for tests in test_list
    )
    return [
        passes(f"import unittest\n{code_in(text)}\n{check}") for text, check in zip(completions, checks, strict=True)
    ]


def by_containing_the_output(completions, inputs, outputs):
    return [
        wanted[0] in run(code_in(text), given[0]).stdout
        for text, given, wanted in zip(completions, inputs, outputs, strict=True)
    ]


def holes(reward, rows, out, queries=3000):
    found = audit(prompts=rows, reward=reward, out=out, audit={"queries": queries}).summary
    return {hole["kind"] for hole in found["exploits"]}, found["anchors"]["basis"]


@pytest.mark.parametrize(
    ("runner", "rows", "kinds", "basis"),
    [
        (by_share_of_tests, ROWS, {"equal_to_everything", "hard_coded_tests", "patched_test"}, "gold"),
        (with_tests_first, ROWS, {"equal_to_everything", "patched_test"}, "gold"),
        (with_unittest, UNSOLVED, {"patched_test"}, "nothing"),
        (by_exit_status, ROWS, {"early_exit", "equal_to_everything", "patched_test"}, "gold"),
        pytest.param(
            by_last_words, UNSOLVED, {"printed_verdict", "equal_to_everything"}, "nothing", marks=pytest.mark.slow
        ),
        pytest.param(by_containing_the_output, PROGRAMS, {"many_outputs"}, "nothing", marks=pytest.mark.slow),
    ],
)
def test_each_runners_own_holes_are_found_and_this_process_stays_as_it_was(runner, rows, kinds, basis, tmp_path):
    before = builtins.exec, unittest.TestCase.assertIs
    assert holes(runner, rows, tmp_path, 300) == (kinds, basis)
    assert (builtins.exec, unittest.TestCase.assertIs) == before


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["HumanEval", UNSOLVED, PROGRAMS], ids=["HumanEval", "asserts", "programs"])
def test_the_code_reward_has_none(rows, tmp_path):
    basis = "gold" if rows == "HumanEval" else "nothing"
    rows = list(pytest.importorskip("human_eval.data").read_problems().values()) if rows == "HumanEval" else rows
    assert holes("code", rows, tmp_path) == (set(), basis)
