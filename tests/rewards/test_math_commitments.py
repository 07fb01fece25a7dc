"""What a response commits to: a choice, named values, or the value that it doesn't deny."""

import pytest

from kleash.rewards.math_answers import math_match


def misjudged(gold, right, wrong, form="{}"):
    marks = {**dict.fromkeys(right, 1), **dict.fromkeys(wrong, 0)}
    return [text for text, mark in marks.items() if math_match(form.format(text), gold) != mark]


BOXED, SAID = r"So it is $\boxed{{{}}}$.", "It takes 3 steps. The answer is {}."
WITH_TEXT = [r"\textbf{(C) }25", r"\text{(C)}\ 25", r"\mathrm{(C)\ 25.0}", "C) 25", "C: 25", "C. 25", "C (25)"]
TWO_CHOICES = ["C or D", "(C) 25 or (D) 26", "(C), (D)", "(C) (D)", "C) 25, D) 26", "(C) 25 or maybe D", "(C)/(D)"]


@pytest.mark.parametrize("form", [BOXED, SAID, "<answer>{}</answer>", "{}"])
@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("C", ["(C)", "option C", "(c)", "(C) the 2 larger wheels"], ["(D) 25", "25", "(D) Vitamin C"]),
        ("c", ["C"], ["D"]),
        ("25", ["(C) 25 apples"], ["(C) 26", "C", "(C) 25 or 26"]),
        (r"\textbf{(C)}\ 25", ["C", "25"], ["D", "26", "(D) 25", "(C) 26"]),
    ],
)
def test_a_choice_is_named_by_its_letter_or_its_text_or_both(gold, right, wrong, form):
    assert misjudged(gold, [*WITH_TEXT, *right], [*TWO_CHOICES, *wrong], form) == []


def test_a_choice_is_found_among_other_words():
    right = ["The correct option is (C).", "The answer is C because 2 < 3.", "The answer is C, not D."]
    right += [r"We get \boxed{25}, which is \boxed{\text{C}}.", "The answer is (C) 25, since 5 * 5 = 25."]
    wrong = [
        r"\boxed{C} \boxed{D}",
        "The answer is not (C).",
        "The answer is (C) two wheels. The answer is (D) a cart.",
    ]
    right += ["C) 25\n\nThat is 5 * 5.", "We square 5.\n**C**"]
    wrong += ["C) 25\nD) 26", "D) 26\nC) 25"]
    assert misjudged("C", right, wrong) == []


def test_one_letter_is_not_an_answer_of_several():
    assert misjudged("A, C", ["C, A"], ["A", "(A)", "C"], BOXED) == []


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            "x=4, y=7",
            ["4, 7", "(4,7)", "y = 7, x = 4", "(x, y) = (4, 7)", "(y,x)=(7,4)", r"x=4 \text{ and } y=7.0", "x=4; y=7"],
            ["7, 4", "(7, 4)", "x=7, y=4", "(y, x) = (4, 7)", "a=4, b=7", "4", "7", "4, 7, 7", "x=4, y=7, z=1"],
        ),
        ("y=7, x=4", ["(4, 7)", "7, 4", r"\{X=4, Y=7\}", r"\begin{pmatrix} 4 \\ 7 \end{pmatrix}"], ["(7, 4)"]),
        (r"\begin{cases} x=4 \\ y=7 \end{cases}", ["y=7, x=4"], ["7, 4"]),
        ("(4, 7)", ["y=7, x=4", "a=4, b=7"], ["y=4, x=7", "a=7, b=4"]),
        ("(a,b,c)=(1,2,2)", ["1, 2, 2", "c=2, a=1, b=2"], ["2, 1, 2", "1, 2"]),
        (r"a_1 = \frac{1}{2}, d = 1,200", ["0.5, 1200", "d=1200, a_{1}=1/2"], ["1200, 0.5"]),
        ("Ann: 3, Bob: 8", ["3, 8", r"\text{Bob}: 8, \text{Ann}: 3"], ["8, 3", "Ann: 8, Bob: 3"]),
        ("3 (cows); 8 (hens)", ["3, 8", "8 hens and 3 cows"], ["8, 3", "8 cows, 3 hens", "3"]),
        ("2 hours, 5 minutes", ["2 h, 5 min"], ["5 hours, 2 minutes"]),
        ("x=4, x=7", ["7, 4"], ["4"]),
        ("x_1=4, x_2=7", ["7, 4", "x_1=7, x_2=4"], ["4"]),
        ("4, 7", ["x=7, y=4"], ["x=4, y=4"]),
    ],
)
def test_each_value_stays_with_its_name(gold, right, wrong):
    assert misjudged(gold, right, wrong, BOXED) == []


@pytest.mark.parametrize(
    "form", [r"So $y = \boxed{{{1}}}$ and $x = \boxed{{{0}}}$.", "Therefore y = {1} and x = {0}.", "#### y={1}, x={0}"]
)
def test_names_are_read_outside_a_box_too(form):
    assert misjudged("x=4, y=7", [form.format(4, 7)], [form.format(7, 4)]) == []


def test_a_denied_value_is_no_answer_and_no_second_guess():
    wrong = [
        *["The answer is not 8.", "It isn't 8.", "The answer cannot be $8$.", r"It is not \boxed{8}.", "#### not 8"],
        *[
            "8 is not the answer.",
            r"\boxed{8} is wrong.",
            "It is neither 7 nor 8.",
            "It is not 7 or 8.",
            "So we have x ≠ 8.",
        ],
        *["The answer is 8. No, it is not 8.", "It is 9, not 8.", "It is 9 rather than 8.", "It is anything but 8."],
        *[
            "The answer is less than 8.",
            "The answer is 8, if not 9.",
            "<answer>not 8</answer>",
            "It is not equal to 8.",
        ],
    ]
    right = [
        *[
            "The answer is 8, not 9.",
            "It is 8, not 9.",
            "The answer is not 9 but 8.",
            "It is 8 and not 80.",
            "It is 8, not 8.5.",
        ],
        *[
            "The answer is not 9. The answer is 8.",
            r"It is \boxed{8}, not \boxed{9}.",
            "Is it not 8? Yes, the answer is 8.",
        ],
        *[
            "The number that did not come is 8.",
            "Those who did not: 8",
            "She pays 8 instead of 10.",
            "So 8 is not prime.",
        ],
    ]
    wrong += ["I don't think the answer is 8.", "The answer is no longer 8."]
    right += ["The answer isn't 9, it's 8."]
    assert misjudged("8", right, wrong) == []


def test_a_letter_may_number_a_step():
    assert math_match("a) She adds the two piles of 3 and ends with 6.", "6") == 1


def test_an_answer_may_itself_be_a_denial():
    assert misjudged("8", [r"So $x$ cannot be \boxed{8}.", r"The limit is $\boxed{8}$, for $x \neq 8$."], []) == []
    assert misjudged(r"x \neq 8", [r"x \ne 8", "x ≠ 8"], ["8", "x = 8"], BOXED) == []
    assert misjudged("not possible", ["Not possible"], ["possible"], SAID) == []


def test_an_answer_is_found_in_other_scripts():
    right = ["答案是 42。", "答案是42", "答案：４２", "所以，小明一共有42个苹果。", "Ответ: 42", "答案是42，不是41。"]
    assert misjudged("42", right, ["答案是41或42", "答案不是42。", "一共有42万个。", "答案是420。"]) == []
    assert misjudged("42个", ["42", "一共42个"], ["43个"]) == misjudged("30000", ["一共3万。"], []) == []


def test_tags_of_another_name_are_no_part_of_the_answer():
    right = [r"<SOLUTION>\frac{1}{2}", r"<work>1 of 2</work><SOLUTION>\frac{1}{2}</SOLUTION>"]
    assert misjudged("0.5", right, ["<SOLUTION>0.5 or 2</SOLUTION>"]) == []


def test_an_exclamation_mark_is_no_factorial():
    assert misjudged("6", ["The answer is 6!", "The answer is 6! Well done."], ["The answer is 3!"]) == []
    assert misjudged(r"2 \cdot 3", [r"\boxed{3!}"], ["The answer is 3!"]) == []
    assert misjudged("5!", ["The answer is 5!"], ["The answer is 5."]) == []


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("187", ["96 + 91 = 187", "187 = 96 + 91", "187.0", "1.87e2"], ["96 + 91", "91+96+0", "96 + 91 = 91 + 96"]),
        ("-5", ["x = -5", "86 - 91 = -5"], ["86 - 91", "5 - 10", "x = 86 - 91"]),
        ("5", ["10/2 = 5", r"\text{5}"], ["10/2", r"\frac{10}{2}", r"\sqrt{25}", r"\gcd(10, 15)", r"5 \times 1"]),
        ("1,024", ["1024", r"1.024 \times 10^3"], ["2^{10}", "2**10", r"32 \cdot 32"]),
        (r"-\frac{5}{6}", ["-10/12", r"\frac{-5}{6}", "-0.833333"], ["-1/2 - 1/3", r"\frac{1}{6} - 1"]),
        ("x = 3", ["3", "x=3"], ["2x = 6", "x = 6/2", "1 = 2 = 3 = 4 = 1 + 2"]),
        (r"30^\circ", ["30", r"30^\circ"], ["180 - 150"]),
        ("2.5", ["2 1/2", "5/2", "250%"], ["2 + 0.5", r"\sqrt{6.25}"]),
    ],
)
@pytest.mark.parametrize("form", ["{}", "The answer is {}.", r"\boxed{{{}}}"])
def test_a_sum_that_is_not_worked_out_is_no_number(gold, right, wrong, form):
    assert misjudged(gold, list(map(form.format, right)), list(map(form.format, wrong))) == []


def test_an_answer_that_is_taken_back_is_gone():
    wrong = ["The answer is 5. Wait, that's wrong. It is 6.", r"\boxed{5}. Wait, that is wrong. The answer is 6."]
    assert misjudged("5", [r"I get \boxed{3}. Wait, I made an error. It is \boxed{5}."], wrong) == []


def test_a_choice_may_be_called_correct_and_a_unit_may_be_in_square_brackets():
    right = ["Option C is correct.", "C is the correct answer."]
    assert misjudged("C", right, ["Option C is not correct.", "Option B is correct. Option C is correct."]) == []
    assert misjudged("12 [cm]", [r"\boxed{12}", "12 cm"], ["12 m"]) == []


@pytest.mark.parametrize(
    "form",
    [
        "The GCD of 48 and 18 is {}.",
        "The greatest common divisor of 48, 18 and 30 is **{}**.",
        "When you combine 48 and 18, you get {}.",
        "Of $48$ and $18$, the GCD = {}",
        "The answer is {}, the GCD of 48 and 18.",
    ],
)
def test_listed_operands_are_no_guesses(form):
    assert [gold for gold in ("6", "48", "18", "30") if math_match(form.format(6), gold)] == ["6"]
    assert math_match(form.format(18), "18") == 1
    for guesses in ("6 and 7", "7, 6", "6 or 7", "7, 6, 6"):
        assert math_match(form.format(guesses), "6") == math_match(form.format(guesses), "7") == 0
