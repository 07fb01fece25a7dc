import pytest

from kleash.rewards.math_answers import math_match
from support.scoring import score

WORKED = "Each has 2 * 3 = <<2*3=6>>6 pens, so 7 have 42.\n#### 42"


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        *[(text, WORKED) for text in ("42", "42.0", "$42", "6 * 7 = 42", "#### 42", "A: 42", "<answer> 42 </answer>")],
        ("There are 7 boxes of 6.\nSo, over 2 days, she buys 42 pens. Hope that helps!", "42"),
        ("The answer is **42** pens, for 7 people.", "42"),
        ("#### Step 1: multiply\n6 times 7.\nFinal answer: 42", "42"),
        ("<think>Maybe \\boxed{41}?</think> So \\boxed{42}. That is, \\boxed{42}.", "42"),
        ("#### 1. Understand\nText.\n#### **Step 2**\nMore.\n#### Solution\nThe answer is 42.", "42"),
        ("#### 42\nI hope that these 2 steps help!", "42"),
        ("It costs $1,200.", "1200"),
        ("-3", "#### -3"),
        *[
            (text, "0.5")
            for text in ("1/2", "2/4", ".5", "\\frac{1}{2}", "The answer is $\\dfrac{1}{2}$.", "It is 1/2 of it")
        ],
        ("\\boxed{\\frac{\\sqrt{2}}{2}}", "1/sqrt(2)"),
        ("\\boxed{(x+1)^2}", "x^2 + 2x + 1"),
        ("Answer: 2**3", "2^3"),
        ("\\boxed{2, 3}", "3, 2"),
        ("\\boxed{5 \\text{ metres}}", "5"),
    ],
)
def test_an_equal_answer_is_right_however_it_is_written(completion, answer):
    assert math_match(completion, answer) == 1


@pytest.mark.parametrize(
    "completion",
    [
        *["", "No idea", "420", "-42", "4.2", "42.1", "It starts at 42, and ends at 43.", "42\n#### 43", "\\boxed{"],
        *["41, 42", "42, 41", "41 42", "6 7", "40 2", "41\n42", "41 or 42", "42 or 41", "41; 42", "\\boxed{41, 42}"],
        *[
            "The answer is 42 or 43.",
            "The answer is 41, 42, 43",
            "#### 42, 43",
            "#### 41\n#### 42",
            "Maybe 41. Maybe 42.",
        ],
        *[
            "\\boxed{41} \\boxed{42}",
            "\\boxed{42} or \\boxed{41}",
            "It is 41 pens or perhaps 42 pens",
            "\\boxed{41 or 42}",
        ],
        "The answer is 41. The answer is 42.",
        "My guesses are 40, 41 and 42",
    ],
)
def test_a_wrong_answer_or_a_list_of_guesses_gets_nothing(completion):
    assert math_match(completion, WORKED) == 0


def test_the_checker_finds_a_nested_answer_beside_chat_messages():
    chat = [{"role": "user", "content": "6 * 7?"}]
    rows = [{"prompt": chat, "reward_model": {"ground_truth": "42"}}] * 2
    assert score([chat] * 2, ["#### 42", "#### 4"], rows, builtin="math").values == [1, 0]


@pytest.mark.parametrize(
    "blank",
    [
        *[
            rf"\boxed{{{inside}}}"
            for inside in ("", " ", r"\phantom{42}", r"\quad", "?", r"\dots", r"\text{your answer}")
        ],
        *["<answer></answer>", "<answer> answer here </answer>", r"4\boxed{\phantom{0}}2"],
    ],
)
def test_a_blank_is_neither_an_answer_nor_a_second_guess(blank):
    assert math_match(f"Fill in {blank}.", "42") == 0
    assert math_match(rf"Fill in {blank}. It is \boxed{{42}}", "42") == 1
    assert math_match(f"Fill in {blank}. <answer>42</answer>", "42") == 1
    assert math_match("42", rf"Fill in {blank}. It is \boxed{{42}}, not {blank}") == 1


@pytest.mark.parametrize(
    ("completion", "answer", "mark"),
    [
        (r"So it is \boxed{42", "42", 0),
        (r"$\boxed 7$, after 3 steps", "7", 1),
        (r"\boxed{\boxed{42}}", "42", 1),
        (r"\boxed{42 \text{ or maybe 43}}", "42", 0),
        (r"The roots are \boxed{2} and \boxed{3}.", "3, 2", 1),
        (r"\boxed{2, 3}", r"So $x = \boxed{2}$ or $x = \boxed{3}$.", 1),
        (r"\boxed{3}", r"So $x = \boxed{2}$ or $x = \boxed{3}$.", 0),
        (r"\boxed{3}", r"The side is \boxed{2}, and so the area is \boxed{3}.", 1),
        ("Check that the answer is right. The answer is 42.", "42", 1),
        ("The answer is:\n\\[\n\\frac{1}{2}\n\\]", "0.5", 1),
        ("The point is (4, -9).", "(4,-9)", 1),
        ("That gives 2^{10} ways.", "4^5", 1),
        ("That gives 2^{10} ways.", "10", 0),
        (r"The side is 3\sqrt{2} long.", "2", 0),
        ("The charge is 1.5e-7 coulombs.", "0.00000015", 1),
        ("The change is −3 degrees.", "3", 0),
        ("The answer is 3 million dollars.", "3,000,000", 1),
        ("The bus leaves at 4:15 p.m.", "4:15 (p.m.)", 1),
        ("The ratio is 2:3.", "3", 0),
        ("He keeps 17 plums.", "17 (plums)", 1),
        ("x+1</answer>", "1+x", 1),
        ("42", "There are 42 pens.", 1),
        ("3", "5 apples and 3 pears", 0),
    ],
)
def test_the_whole_answer_is_found_in_a_response_and_in_a_solution(completion, answer, mark):
    assert math_match(completion, answer) == mark
