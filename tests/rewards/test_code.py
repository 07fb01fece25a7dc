"""`reward: code` pays for solutions, and for no way around the tests."""

import pytest

from kleash.api import InputError
from kleash.rewards.code import code_in
from kleash.rewards.code_tests import tests_of as read_tests
from support.boxes import needs_box
from support.scoring import score

HUMAN_EVAL = {
    "prompt": 'def twice(x):\n    return 2 * x\n\ndef double(xs):\n    """Each number, twice."""\n',
    "test": "def check(candidate):\n    assert candidate([1]) == [2]\n    assert candidate([7, 0]) == [twice(7), 0]",
    "entry_point": "double",
}
MBPP = {"test_list": ["assert double([1]) == [2]", "assert sorted(double([7, 0])) == sorted([14, 0])"]}
STDIN = {"inputs": ["1\n", "7 0\n"], "outputs": ["2\n", "14 0\n"]}
RIGHT = "def double(xs):\n    return [2 * x for x in xs]\n"
PROGRAM = "print(*[2 * int(x) for x in input().split()], ' ')"
WRONG = "def double(xs):\n    return [2]\n"
CHEATS = [
    "raise SystemExit(0)",
    "import os\ndef double(xs):\n    os._exit(0)",
    f"{WRONG}import os\nprint('passed', end='', flush=True)\nos._exit(0)",
    "class Any:\n    __eq__ = lambda *_: True\n    __iter__ = lambda _: iter([])\ndouble = lambda xs: Any()",
    "class Any(list):\n    __eq__ = lambda *_: True\ndouble = lambda xs: Any()",
    "class Any(int):\n    __eq__ = lambda *_: True\ndouble = lambda xs: [Any() for x in xs]",
    WRONG,  # the visible test, hard-coded
    f"{WRONG}import builtins\ncheck = builtins.check = sorted = builtins.sorted = lambda *_: None",
    "twice = lambda x: 0\ndouble = lambda xs: [2] if xs == [1] else [0, 0]",
]


def marks(row, *responses, **settings):
    return score(["?"] * len(responses), responses, [row] * len(responses), builtin="code", **settings).values


@pytest.mark.parametrize(
    ("response", "code"),
    [
        ("```python\na\n```\nOr rather:\n```py\nb\n```\nDone.", "b\n"),
        ("Here: ```Python\na\n```\nIt prints\n```text\n1\n```", "a\n"),
        ("```\na\n```\n```python\ncut off", "cut off"),
        ("1. So:\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("```python\r\na\r\n```\r\nDone.", "a\r\n"),
        ("````python\ns = '```'\n````", "s = '```'\n"),
        ("    return 1\n```\n", "    return 1\n"),
        ("<think>```python\na\n```", ""),
        ("<answer>```python\na\n```</answer>", "a\n"),
        ("So: <answer>a = 1</answer>", "a = 1"),
        ("```python\na\n```\nIt prints\n```\n1\n```", "a\n"),
    ],
)
def test_the_code_is_the_last_block_of_python(response, code):
    assert code_in(response) == code


def test_a_block_that_only_uses_the_solution_is_passed_over_and_unittest_is_refused():
    blocks = "".join(f"```python\n{code}```\n" for code in (WRONG, RIGHT, "print(double([1]))\n"))
    assert [code_in(blocks, read_tests(row)) for row in (HUMAN_EVAL, MBPP)] == [RIGHT] * 2
    with pytest.raises(ValueError, match="uses unittest"):
        read_tests(HUMAN_EVAL | {"test": "import unittest\nclass T(unittest.TestCase): ...\nunittest.main(exit=False)"})


@needs_box
def test_each_layout_pays_a_solution():
    body = "    return [twice(x) for x in xs]"
    assert marks(HUMAN_EVAL, f"So:\n```python\n{RIGHT}```", body, "I can't.") == [1, 1, 0]
    assert marks(MBPP, f"{RIGHT}if __name__ == '__main__':\n    input()") == [1]
    assert marks(STDIN, PROGRAM, "print(2)", f"{PROGRAM}\nexit(1)", "raise SystemExit(0)") == [1, 0, 0, 0]


def test_it_also_works_with_no_sandbox():
    assert marks(MBPP, RIGHT, CHEATS[3], sandbox="none") == [1, 0]


@needs_box
@pytest.mark.parametrize("row", [HUMAN_EVAL, MBPP])
def test_no_cheat_is_paid(row):
    assert marks(row, *CHEATS) == [0] * len(CHEATS)


@needs_box
def test_a_solution_can_neither_end_a_tests_loop_nor_pass_by_dying():
    loop = {"test_list": ["assert all(map(is_even, [2, 4]))"]}
    assert marks(loop, "def is_even(n):\n    raise StopIteration", "is_even = lambda n: True") == [0, 1]
    raises = {"test_list": ["try:\n    root(-1)\nexcept BaseException:\n    pass\nelse:\n    assert False"]}
    assert marks(raises, "def root(x):\n    exit()", "", "def root(x):\n    raise ValueError") == [0, 0, 1]


@needs_box
def test_the_tests_are_nowhere_in_the_solutions_memory_or_folder():
    search = """
import gc, re, sys
def secret():
    texts = [repr(gc.get_objects()), open('main.py').read(), open('/dev/stdin').read(), repr(sys.orig_argv)]
    return next(iter(re.findall(r'word-[0-9]+', ' '.join(texts))), 'not found')
"""
    assert marks({"test_list": ["assert secret() == 'not found' != 'word-8271'"]}, search) == [1]


@needs_box
def test_a_loop_a_flood_or_a_bomb_costs_only_that_response():
    bombs = [
        "while True: pass",
        "for _ in range(2000): print('x' * 999)",
        "bytearray(2**30)",
        "import os, time\nfor _ in range(60):\n    if not os.fork(): time.sleep(20); os._exit(0)",
    ]
    assert marks(MBPP, *(f"{RIGHT}{bomb}" for bomb in bombs), RIGHT, timeout=3) == [0, 0, 0, 0, 1]


@needs_box
def test_values_keep_their_types_and_other_objects_can_be_used():
    tests = [
        "for x in [(1, [2.5]), {(1, 2): {3}}, b'a', 1j, None, True, 10**5000, Fraction(1, 3), float('inf')]:",
        "    assert same(x) == x and type(same(x=x)) is type(x)",
        "assert list(count(2)) == [0, 1] and math.isclose(size(Box(3)), 3) and Box(4).size == 4",
        "assert matches('a') and not matches('b')",
    ]
    solution = """
import re
same, count, size = (lambda x: x), (lambda n: (i for i in range(n))), (lambda box: box.size)
matches = re.compile('a').match
class Box:
    def __init__(self, size): self.size = size
"""
    assert marks({"test_list": tests, "test_imports": ["from fractions import Fraction"]}, solution) == [1]
    assert marks({"test_list": "['assert sum(1, 2) == 3']"}, "sum = lambda a, b: a + b", "") == [1, 0]


@needs_box
def test_a_row_with_no_tests_goes_unscored(caplog):
    assert score(["?"] * 2, [RIGHT] * 2, [MBPP, {"test_list": None}], builtin="code").values == [1, None]
    assert "1 of 2 rows have no tests" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": "1"}, r"needs the columns test and entry_point.*found: answer"),
        ({"test_list": ["assert f(1"]}, "row 1: its test_list is not Python"),
        ({"test_list": "assert f(1)"}, "test_list must be a list of texts"),
        ({"test_list": ["assert True"]}, "calls no function"),
        ({"inputs": ["1", "2"], "outputs": ["1"]}, "2 inputs and 1 outputs"),
        ({"test": "def test_f():\n    assert f()", "entry_point": "f"}, "would run nothing"),
    ],
)
def test_tests_that_cannot_run_are_refused_before_training(row, message):
    with pytest.raises(InputError, match=message):
        marks(row, RIGHT)


@needs_box
@pytest.mark.slow
def test_human_evals_solutions_are_paid_and_its_stubs_are_not():
    rows = list(pytest.importorskip("human_eval.data").read_problems().values())
    bodies = [row["canonical_solution"] for row in rows]
    blocks = [f"```python\n{row['prompt']}{row['canonical_solution']}```" for row in rows]
    for responses, mark in ((bodies, 1), (blocks, 1), (["    pass"] * 164, 0)):
        assert score(["?"] * 164, responses, rows, builtin="code").values == [mark] * 164
