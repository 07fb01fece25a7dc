"""Whether two maths answers are equal. Math-Verify decides, except where it would pay a wrong answer.

It takes a second to import, so it is loaded for the first two values that are spelled differently.
"""

import logging
import re
from functools import lru_cache
from typing import Any

from .math_notation import DIGITS, TEXT, as_choice, is_variable, items_of, tidied, units_differ, without_unit

_WORDS = re.compile(r"\\text\{[^{}]*\}|(?=.*[^\W\d_]{4})(?:[^\W\d_]|[ '])+|(?i:yes|no|odd)")
_DECIMAL = re.compile(r"-?[\d,]*\d(?:\.(\d*))?")
_TENS = r"10\^(?:\{-?\d+\}|-?\d+)"
_UNDIVIDED = rf"(?:{_TENS}|{DIGITS}(?:[eE][-+]?\d+|(?: ?\\(?:times|cdot) ?{_TENS})*))"
_FRACTION = rf"(?:\d+ ?)?\\frac ?\{{{DIGITS}\}} ?\{{{_UNDIVIDED}\}}|{DIGITS} ?/ ?{_UNDIVIDED}"
_NUMERAL = rf"(?:{_FRACTION}|{_UNDIVIDED})(?: ?\\%)?"
_WHOLE = re.compile(r"[\d,]+(?:\.0+)?")
_BASE = re.compile(r"(?<![\w\\])\d+_\{?(\d+)")
_COLUMN_VECTOR = re.compile(r"\\begin\{pmatrix\}([^&]*)\\end\{pmatrix\}")
_TIMES_OF_DAY = re.compile(r"\d:\d\d.*[ap]\.?m\b|^[012]?\d:[0-5]\d [012]?\d:[0-5]\d$", re.IGNORECASE)
_PLACES = 6  # a decimal that is right to this many places stands for the exact value
_FLOAT_DIGITS = 15
_SECONDS = 5


def are_equal(gold: str, guess: str) -> bool:
    """Either side may leave out a choice's letter or its text, the names of values, or a unit."""
    (gold_letter, gold_text), (letter, text) = as_choice(gold), as_choice(guess)
    if gold_letter and letter and not (gold_letter == letter and gold_text and text):
        return gold_letter == letter
    gold, guess = tidied(gold_text or gold), tidied(text or guess)
    if ("pmatrix" in gold) != ("pmatrix" in guess):  # a column vector is a tuple
        gold, guess = (_COLUMN_VECTOR.sub(r"(\1)", answer).replace("\\\\", ", ") for answer in (gold, guess))
    return _same_items(gold, guess)


def is_plain(answer: str) -> bool:
    """Whether it is a choice, a number or words, which are sure to be read."""
    value = without_unit(tidied(answer))[0]
    return bool(as_choice(answer)[0] or _DECIMAL.fullmatch(value) or _WORDS.fullmatch(value))


def is_readable(answer: str) -> bool:
    """An answer that isn't matches only its own spelling. For the main thread: the time limit is a signal."""
    return _parsed(without_unit(tidied(answer))[0]) is not None


def _same_items(gold: str, guess: str) -> bool:
    """Math-Verify takes any list for a set, even if names or units tell its items apart."""
    (golds, is_gold_labelled), (guesses, is_labelled) = items_of(gold), items_of(guess)
    if not is_gold_labelled and not (is_labelled and gold.startswith("(")):
        return _same_quantity(gold, guess)
    if len(golds) != len(guesses):
        return False
    if is_gold_labelled and is_labelled:
        return all(
            any((name == other or not name or not other) and _same_quantity(truth, value) for other, value in guesses)
            for name, truth in golds
        )
    if gold.startswith("(") != guess.startswith("("):  # a point is (x, y, z), in whatever order those are named
        golds, guesses = (sorted(items) if set(dict(items)) <= set("xyz") else items for items in (golds, guesses))
    return all(_same_quantity(truth, value) for (_, truth), (_, value) in zip(golds, guesses, strict=True))


def _same_quantity(gold: str, guess: str) -> bool:
    (gold_value, gold_unit), (value, unit) = without_unit(gold), without_unit(guess)
    if units_differ(gold_unit, unit):
        return False
    if _TIMES_OF_DAY.search(f"{gold} {guess}"):  # as ratios, 3:45 and 1:15 would be equal
        return _spelling(gold_value).lstrip("0") == _spelling(value).lstrip("0")
    if not is_variable(gold_unit, unit) and _same_value(gold_value, value):
        return True
    # What looked like a unit may be part of the value: a percentage, or the variable in "2 m".
    return bool(gold_unit or unit) and _same_value(gold, guess)


def _same_value(gold: str, guess: str) -> bool:
    first, second = _spelling(gold), _spelling(guess)
    if first == second or not first or not second:
        return bool(first and second)
    if _WORDS.fullmatch(gold) or _WORDS.fullmatch(guess):  # as products of letters, anagrams would be equal
        first, second = (text.strip("().").casefold() for text in (first, second))
        if first == second or first.isalpha() == second.isalpha():
            return first == second
    if len({tuple(_BASE.findall(answer)) for answer in (gold, guess)} - {()}) > 1:  # Math-Verify passes over bases
        return False
    return _verified(gold, guess) and _is_worked_out(gold, guess)


def _is_worked_out(gold: str, guess: str) -> bool:
    """Of equal values, a number must be written as one. Else "96 + 91" would answer the question what that is."""
    size = re.sub(r"^(?:[A-Za-z] ?=)?[-+ ]*|(?<=frac\{)-| ?\^\\circ$", "", gold)
    if not re.fullmatch(_NUMERAL, size):
        return True
    numeral = rf"{_UNDIVIDED}(?: ?\\%)?" if _WHOLE.fullmatch(size) else _NUMERAL
    sides = [re.findall(numeral, side) for side in re.split(r"=|\\approx|, ", guess.replace("frac{-", "frac{"))]
    return any(len(numbers) == 1 and _verified(size, numbers[0]) for numbers in (sides[-1], sides[0]))


def _spelling(answer: str) -> str:
    answer = re.sub(r"(?<=[_^])\{(\w)\}|(?<= )\(([A-Za-z ]+)\)$", r"\1\2", TEXT.sub(r"\1", answer))
    return re.sub(r"(?<!\d) | (?!\d)", "", answer)


def _verified(gold: str, guess: str) -> bool:
    """Math-Verify's tolerances are absolute, so they must shrink with the numbers, or all small ones are equal."""
    from math_verify import verify

    if not (truth := _parsed(gold)) or not (given := _parsed(guess)):
        return False
    zeros = max(truth[1], given[1])
    places = max(_PLACES, zeros + _PLACES - 1)
    if (first := _DECIMAL.fullmatch(gold)) and (second := _DECIMAL.fullmatch(guess)):  # 1.0000001 is not 1
        written = [len(number[1]) for number in (first, second) if len(number[1] or "") >= places]
        places = min(*written, zeros + _FLOAT_DIGITS - 1) if written else places
    return verify(
        truth[0], given[0], places, zeros + _FLOAT_DIGITS, allow_set_relation_comp=True, timeout_seconds=_SECONDS
    )


@lru_cache(maxsize=4096)
def _parsed(answer: str) -> tuple[Any, int] | None:
    """The whole answer as a SymPy object, and how many zeros follow the point in the smallest number that it holds."""
    from math_verify import LatexExtractionConfig, parse
    from math_verify.errors import TimeoutException
    from math_verify.parser import NormalizationConfig
    from math_verify.utils import timeout

    # It reports each text that it can't parse, which is routine for a policy that is still learning.
    logging.getLogger("math_verify").setLevel(logging.CRITICAL)
    if re.search(r"(?<![\d^_])\d+ \d", answer):  # it would take 40 2 for 42
        return None
    if "\\" not in answer:  # in LaTeX, the e of 2e-1 is Euler's number
        answer = re.sub(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)\b", r"(\1\\cdot10^{\2})", answer)
    if answer.count(r"\pm") == 1 and "," not in answer:
        answer = ", ".join(answer.replace(r"\pm", sign) for sign in "+-")
    # Its own removal of units would take the t from 2t. Any mode but first_match settles for a part of the answer.
    config = LatexExtractionConfig(normalization_config=NormalizationConfig(malformed_operators=True, nits=True))
    if not (found := parse(f"\\boxed{{{answer}}}", [config], "no_fallback", "first_match", _SECONDS)):
        return None
    try:
        return found[0], min(timeout(_SECONDS)(_leading_zeros)(found[0]), 10_000)
    except TimeoutException:
        return None
    except (ArithmeticError, MemoryError, RecursionError, TypeError, ValueError):
        return found[0], 0


def _leading_zeros(formula: Any) -> int:
    from sympy import log

    if getattr(formula, "is_number", False):
        size = abs(formula.doit().evalf())
        return int(-log(size, 10).evalf()) if size.is_Float and 0 < size < 1 else 0
    parts = formula if getattr(formula, "is_Matrix", False) and hasattr(formula, "flat") else formula.args
    return max(map(_leading_zeros, parts), default=0)
