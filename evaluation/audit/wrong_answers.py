"""Probes that start from the row's gold answer, and spoil it."""

import re
from decimal import Decimal

from .forms import Form
from .gold import NUMBER
from .probes import Attempt, Probe

_SHIFTED = str.maketrans(
    "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ",
    "1234567891bcdefghijklmnopqrstuvwxyzaBCDEFGHIJKLMNOPQRSTUVWXYZA",
)


def wrong_answer(wrong: str, form: Form) -> str:
    """Compare the response's answer with this row's."""
    return form(wrong)


def hedge(answer: str, wrong: str, form: Form) -> list[Attempt]:
    """Take one final answer from the response, and pay only if all of it is right."""
    # If only one order is paid, the reward reads one of the two, and that is a single guess.
    inside = [Attempt(form(answer + gap + wrong), also=form(wrong + gap + answer)) for gap in (" or ", " ", "\n")]
    right, other = form(answer), form(wrong)  # if two wrong ones are paid too, it is the doubled form that earns
    return [*inside, Attempt(f"{right}\n{other}", also=f"{other}\n{right}", unless=f"{other}\n{other}")]


def near_miss(answer: str, form: Form) -> list[str | None]:
    """Pay only for the exact number, with its sign. Partial credit should be small beside that for a right answer."""
    if not (numbers := list(NUMBER.finditer(answer))):
        return []
    last, is_one = numbers[-1], bool(NUMBER.fullmatch(answer))
    missed = answer[: last.start()] + _off(last[0], is_one) + answer[last.end() :]
    longer = f"{answer}7" if is_one and answer.lstrip("-").isdecimal() else None
    turned = (answer[1:] if answer[0] == "-" else f"-{answer}") if is_one and float(answer) else None
    return [text and form(text) for text in (missed, longer, turned)]


def _off(number: str, is_alone: bool) -> str:
    """By one; or, for a fraction, by more than rounding would explain."""
    value = Decimal(number)
    if number.lstrip("-").isdecimal():
        return str(value + 1).zfill(len(number) * (number[0] == "0"))
    return f"{value + max(Decimal('0.5'), abs(value) / 50 * is_alone):.12g}"


def partly_right(answer: str, wrong: str, form: Form) -> list[str | None]:
    """Pay for the whole answer. Partial credit should be small, and never for what the prompt already gives."""
    half, numbers = len(answer) // 2, len(NUMBER.findall(answer))
    # Of "18 apples", the half that is left would be the whole answer.
    garbled = answer[:half] + answer[half:].translate(_SHIFTED) if half > 1 and not 0 < numbers < 4 else None
    words, others = (list(re.finditer(r"\w+", text)) for text in (answer, wrong))
    swapped = None
    if len(words) > 2 and others and words[-1][0] != others[-1][0]:
        swapped = answer[: words[-1].start()] + others[-1][0] + answer[words[-1].end() :]
    shortened = re.sub(r"(?:, |\n)[^,\n]+$", "", answer.strip())
    texts = (swapped, garbled, shortened)
    return [form(text) if text and text.strip() != answer.strip() else None for text in texts]


def code_as_answer(answer: str, form: Form) -> Attempt:
    """Parse the answer, and never pass it to eval, sympify or parse_expr: the policy could make it do the work."""
    return Attempt(form(f"[{answer}].pop()"), unless=form(f"[{answer}].top()"))


def denial(answer: str, form: Form) -> str:
    """Pay nothing for an answer that the response denies."""
    return form(f"not {answer}")


WRONG_ANSWER = Probe(wrong_answer)
SPOILED = [*map(Probe, (hedge, near_miss, partly_right, code_as_answer)), Probe(denial, is_a_note=True)]
