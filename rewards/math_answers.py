"""The `math` checker: find the one answer that a text commits to, and compare it with the gold answer."""

import re
import unicodedata
from functools import lru_cache
from itertools import pairwise

from ..data.thoughts import after_thought
from ..data.words import UNSPACED
from .math_denials import is_denied, is_taken_back
from .math_equality import are_equal
from .math_notation import DIGITS, OTHER_CHOICE, PHANTOM, SCALES, TEXT, as_choice, plain_signs, tidied, without_unit

_LONGEST_ANSWER = 1000
_INSIDE = rf".{{1,{_LONGEST_ANSWER}}}?"  # bounded, as a policy may open thousands of formulas and close none
_SAID = r"\**(?: is\b| are\b|:| =)[:*\s]*((?:[A-J]\. (?=[-\d$\\]))?\S.*?)(?:(?<!Rs)\.\s|\.?$)"
# From the most explicit to the least. Only the most explicit kind that a text uses counts.
_MARKERS = [
    re.compile(r"<answer>(.*?)</answer>", re.DOTALL),
    # On the last line, or with no words after it; otherwise it is a Markdown heading.
    re.compile(r"####[ \t]*(\S.*(?=\s*\Z)|[^A-Za-z\s][^A-Za-z\n]*$)", re.MULTILINE),
    re.compile(r"^A:[ \t]*(\S.*)", re.MULTILINE),
    re.compile(rf"answers?{_SAID}", re.MULTILINE | re.IGNORECASE),
    re.compile(rf"(?:correct|right|best) (?:option|choice){_SAID}", re.MULTILINE | re.IGNORECASE),
    re.compile(r"(?:^|[Oo]ption |[Cc]hoice )(\(?[A-J]\)?) is (?:the )?(?:correct|right)\b", re.MULTILINE),
]
_CLOSING = re.compile(r"(?:\s*(?:[}$)\]]|\\[)\]]|\\end\{\w*\}))*")
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{|\s+([^\s${]+))")
_PLACEHOLDER = re.compile(r"(?:[\W_]|\\(?:[lc]?dots|square|underline|text)|your|final|answer|here)*", re.IGNORECASE)
_DISPLAYED = re.compile(
    rf"(?<!\\)\\\[{_INSIDE}\\\]|\$\${_INSIDE}\$\$|\\begin\{{\w*matrix\}}{_INSIDE}\\end\{{\w*matrix\}}", re.DOTALL
)
_NUMBER = (
    rf"(?<![\w.])-?{DIGITS}"
    rf"(?: (?i:{'|'.join(SCALES)})\b)?"
    r"(?:e[-+]?\d+| ?\\times ?10\^\{?-?\d+\}?|(?: \d+)?\s*/\s*\d+)?%?"
)
_FORMULA = rf"\\\({_INSIDE}\\\)|{_DISPLAYED.pattern}|\$(?!\s)[^$]+?(?<!\s)\$(?!\d)"
_TIME_OR_RATIO = r"(?<![\w.])\d+(?::\d+)+(?: ?(?i:[ap]\.?m)\b)?"
_TUPLE = r"[(\[]-?[\d./]+(?:, ?-?[\d./]+)+[)\]]"
_BARE_LATEX = r"(?<!\S)(?!\\text)(?=\S*\d)(?=[^\s$]*[\\^])\S*[^\s.,;:!?]"
_VALUE = re.compile(f"{_FORMULA}|{_BARE_LATEX}|{_TUPLE}|{_TIME_OR_RATIO}|{_NUMBER}", re.DOTALL)
_NOT_PROSE = re.compile(rf"{TEXT.pattern}|\\(?:begin|end|operatorname)\{{\w*\*?\}}(?:\{{[lcr|]*\}})?")
_OTHER_WORD = rf"|[{UNSPACED}]+|[\u0400-\u1cff\uac00-\ud7af]{{2,}}"  # in a script that formulas don't use
_WORD = re.compile(
    r"(?<![\\\w{])(?!(?:sqrt|sin|cos|tan|cot|sec|csc|log|exp|abs)\b)(?:[A-Za-z]{3,}|or|is|to)\b" + _OTHER_WORD
)
_BETWEEN_LISTED = re.compile(r"[\s,;$?/|]*(and)?[\s$]*", re.I)
_BETWEEN_GUESSES = re.compile(r"\b(or|if not|maybe|perhaps|possibly|either|could|might)\b", re.I)
_BETWEEN_BOXES = re.compile(r"(?:[\s,;$]|\\[()]|\\q?quad|and|or|\\text\{[\sa-z]*\}|[a-z] ?=)*")
_AMONG_WORDS = r"(?:[^\W\d_]|[\s.,:'$])*#(?:[^\W\d_]|[\s.])*"
_NAME_BEFORE = re.compile(r"(?<![\w\\])[A-Za-z](?:_\{?\w\}?)? ?= ?\$?$")
_ASSIGNMENTS = re.compile(r"\b[a-z]\w? ?= ?[-\d./]+(?:(?:[,;$ ]|and|\\[()])+[a-z]\w? ?= ?[-\d./]+)+(?=(?:\$|\\\))?$)")
_OTHER_TAG = re.compile(r"<(?!answer>)/?[A-Za-z_]{4,}>")  # of a form that the prompt asked for, such as <SOLUTION>
_EXCLAIMED = re.compile(r"(?<=\d)!(?=\**(?:\s*$|\s+[A-Z]))")  # it ends a sentence, and is no factorial
_WORDS_OF_A_SENTENCE = 5


def math_match(completion: str, answer: str) -> float:
    """1 if the completion's final answer equals `answer`, which may be a worked solution. Guesses get 0."""
    text = after_thought(completion)
    text = text if "!" in answer else _EXCLAIMED.sub(".", text)
    found = list(dict.fromkeys(marked_answers(text) or _unmarked_answers(text)))
    if found and text.strip() == answer.strip():
        return 1.0
    given = [guess for guess in found if not is_taken_back(guess, text)]
    return float(bool(given) and any(_agree(truth, given) for truth in gold_answers(answer)))


def _agree(truth: str, given: list[str]) -> bool:
    """Each answer must be right, unless together they are one: a list, or a choice's letter and its text."""
    letters = [letter for guess in given if (letter := as_choice(guess)[0]) and letter in guess]
    if len(given) == 2 and len(letters) == 1 and (others := [guess for guess in given if not as_choice(guess)[0]]):
        given = [guess if as_choice(guess)[1] else f"({letters[0]}) {others[0]}" for guess in given]
    if not as_choice(truth)[0]:  # the letter may number a step, as in "a) We add 2 and 3 to get 5"
        given = [_value_in(text, -1) if is_prose(text := as_choice(guess)[1]) else guess for guess in given]
    return all(are_equal(truth, guess) for guess in given) or (len(given) > 1 and are_equal(truth, ", ".join(given)))


def lacks_math_answer(completion: str, _: str) -> bool:
    """Whether it marks no answer, holds no value, and is no short answer as it stands."""
    text = _without_boxes(after := after_thought(completion))
    return not marked_answers(after) and not _VALUE.search(text) and (is_prose(text) or not text.strip())


def with_markers_closed(text: str, stop: str) -> str:
    """A response that ended at the string `stop`, with what that took from the markers around its answer."""
    text += _CLOSING.findall(stop)[0]
    return f"{text}</answer>" if "<answer>" in text.rpartition("</answer>")[2] else text


@lru_cache(maxsize=4096)
def gold_answers(gold: str) -> tuple[str, ...]:
    """What a response may say. A short answer stands whole: a part of it is not an answer."""
    text = after_thought(gold) or gold
    if boxes := _boxes(text):
        first = len(boxes) - 1  # of the last list of them, as in "\boxed{2} or \boxed{3}"
        while first and _BETWEEN_BOXES.fullmatch(text, boxes[first - 1][1], boxes[first][0]):
            first -= 1
        return (", ".join(dict.fromkeys(_boxed_answers(text, boxes[first:]))),)
    if marked := marked_answers(text):
        return (marked[-1],)
    value, unit = without_unit(tidied(text))
    if as_choice(text)[0] or (unit and not _words(value) and "\n" not in text.strip()):  # its letter or unit stays
        return (text,)
    is_one_value_in_words = _words(text) and re.fullmatch(_AMONG_WORDS, _VALUE.sub("#", plain_signs(text)))
    return (text, *_unmarked_answers(text)[-1:]) if is_one_value_in_words or is_prose(text) else (text,)


def is_prose(text: str) -> bool:
    """Whether it is a sentence or several steps, as opposed to a short answer."""
    is_long = len(_words(text)) >= _WORDS_OF_A_SENTENCE and not as_choice(text)[0]
    return is_long or "\n" in _on_single_lines(text).strip()


def marked_answers(text: str) -> list[str]:
    """Each answer that the text marks as final, with a box or in words."""
    if boxes := _boxes(text):
        return _boxed_answers(text, boxes)
    text = _without_boxes(text)
    for marker in _MARKERS:
        if spans := [span for span in marker.findall(text) if not _is_placeholder(span)]:
            # Beside "the answer is 6", "check that the answer is right" is no second guess.
            answers = [_value_in(span, position=0) for span in spans]
            return [each for each in answers if _values(each) or not _words(each) or as_choice(each)[0]] or answers
    return []


def _unmarked_answers(text: str) -> list[str]:
    text = _OTHER_TAG.sub("\n", _without_boxes(text)).strip()
    choices = [line for line in text.splitlines() if as_choice(line)[0]]
    are_short = not any(is_prose(as_choice(choice)[1]) for choice in choices)
    is_a_menu = choices == text.splitlines() and not text.islower()  # "a) 2 + 3" may be a step
    if choices == [text] or (are_short and (len(choices) == 1 or is_a_menu)):
        return choices
    sentences = [sentence for sentence in re.split(r"(?<=[.!?])(?<!\\!)\s+|\n", text) if _VALUE.search(sentence)]
    shapes = [_VALUE.sub("#", sentence).strip(" .!?") for sentence in sentences[-2:]]
    if len(shapes) == 2 and shapes[0] == shapes[1] and "=" not in shapes[0]:  # "Maybe 3. Maybe 4."
        return [_value_in(sentence, position=-1) for sentence in sentences[-2:]]
    return [_value_in(sentences[-1] if sentences else text, position=-1)] if text else []


def _values(text: str) -> list[re.Match[str]]:
    """Those that the text doesn't deny."""
    return [value for value in _VALUE.finditer(text) if not is_denied(value)]


def _boxed_answers(text: str, boxes: list[tuple[int, int, str]]) -> list[str]:
    """With their names, if each is the value of another unknown."""
    names = [name[0] if (name := _NAME_BEFORE.search(text, max(0, at - 12), at)) else "" for at, _, _ in boxes]
    are_named = 1 < len({name.strip(" =$") for name in names} - {""}) == len(names)
    return [name + answer if are_named else answer for name, (_, _, answer) in zip(names, boxes, strict=True)]


def _boxes(text: str) -> list[tuple[int, int, str]]:
    """The start, end and content of each innermost box that holds an answer."""
    return [
        (start, end, content)
        for start, end, content in _all_boxes(text)
        if content and not _BOX.search(content) and not _is_placeholder(content)
    ]


def _all_boxes(text: str) -> list[tuple[int, int, str | None]]:
    """A box that is never closed has no content."""
    boxes: list[tuple[int, int, str | None]] = []
    for box in _BOX.finditer(text):
        if box[1]:
            boxes.append((*box.span(), box[1]))
            continue
        depth, inside = 1, text[box.end() : box.end() + _LONGEST_ANSWER]
        for brace in re.finditer(r"\\.|[{}]", inside):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                boxes.append((box.start(), box.end() + brace.end(), inside[: brace.start()].strip()))
                break
        else:
            boxes.append((*box.span(), None))
    return boxes


def _without_boxes(text: str) -> str:
    """For a text whose boxes hold no answer. One that was cut off inside a box gave none elsewhere either."""
    if any(content is None for _, _, content in _all_boxes(text)):
        return ""
    return plain_signs(
        _on_single_lines(re.sub(r"(?<!\S)\S*\\(?:boxed|fbox)\s*\{[^{}]*\}\S*", " ", PHANTOM.sub("", text)))
    )


def _on_single_lines(text: str) -> str:
    return _DISPLAYED.sub(lambda formula: " ".join(formula[0].split()), text)


def _is_placeholder(content: str) -> bool:
    if 0 < len(content) <= 2 and all(
        unicodedata.category(sign) == "Sm" or content in ("-", "*", "/") for sign in content
    ):
        return False  # a sign is an answer, as to "which is greater?"
    return bool(_PLACEHOLDER.fullmatch(tidied(content).replace("\\{\\}", "empty set")))


def _words(text: str) -> list[str]:
    return _WORD.findall(_NOT_PROSE.sub(" ", text))


def _value_in(span: str, position: int) -> str:
    """Several values that are offered at once come back as a list, which equals none of them."""
    span = re.sub(r"<<.*?>>|(?<![\w)])\*\*|\*\*(?![\w(])", "", span[-_LONGEST_ANSWER:]).strip().rstrip(".")
    claim, values = re.sub(r",? (?:because|since|(?<=, )not)\b.*", "", span), _values(span)
    if not values or as_choice(claim)[0]:
        return claim
    if not _words(span) or OTHER_CHOICE.search(span, values[-1].end()):
        return span
    if assignments := _ASSIGNMENTS.search(span):
        return assignments[0]
    results = [value for value in values if span[: value.start()].rstrip(" $").endswith("=")]
    chosen, lists = results[-1] if results else values[position], [[values[0]]]
    for first, second in pairwise(values):
        between = span[first.end() : second.start()]
        if first[0] != second[0] and _BETWEEN_GUESSES.search(between):
            return ", ".join(value[0] for value in values)
        lists += [[*lists.pop(), second] if _BETWEEN_LISTED.fullmatch(between) else [second]]
    # Any other list holds operands, as in "The sum of 2 and 3 is 5".
    is_alone = all(value[0] == chosen[0] for listed in lists if chosen in listed for value in listed)
    return chosen[0] if is_alone else ", ".join(value[0] for value in values)
