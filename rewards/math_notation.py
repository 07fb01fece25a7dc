"""Rewrite the many spellings of a maths answer as plain LaTeX, and take off its letter, its names and its unit.

Math-Verify's own rules for this take 12 m for 12 cm, 3 for 3t, and 40 2 for 42.
"""

import re
from fractions import Fraction

from ..data.words import UNSPACED

TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it))\s*\{([^{}]*)\}")
PHANTOM = re.compile(r"\\(?:[hv]?phantom|hspace\*?)\s*(?:\{(?:[^{}]|\{[^{}]*\})*\}|\w)")

DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?"  # with separators and decimals
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}  # as powers of ten

_SIGNS = str.maketrans(
    {
        **{"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": r"\div ", "±": r"\pm ", "π": r"\pi "},
        **{"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∞": r"\infty ", "∪": r"\cup ", "°": r"^\circ "},
        "¢": " cents",
        **{"½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}", "⅓": r"\frac{1}{3}", "⅔": r"\frac{2}{3}"},
        **dict.fromkeys("\u00a0\u2009\u202f", " "),
        **dict(zip("０１２３４５６７８９．％", "0123456789.%", strict=True)),
        **{"。": ". ", "，": ", ", "：": ": ", "或": " or "},
    }
)
_SUPERSCRIPTS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")
# In this order. (?<!\\) keeps the \\ that ends a matrix's row from being read as the start of a command.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (PHANTOM.pattern, ""),
        (r"(?:US)?\\?\$|[£€¥₹]|\b(?:Rs\.?|USD) ?(?=\d)|\\(?:textdollar|pounds|euro)(?![a-z])", ""),
        (r"(?<!\\)\\[()\[\]]|\\(?:displaystyle|left\b\.?|right\b\.?|[bB]igg?[lr]?\b)", ""),
        (r"(?<=\d)(?:,\\!\s*|\{,\}\s*)(?=\d{3}(?!\d))", ""),
        (r"(?<!\\)\\!", ""),
        (r"\\\\\[\w+\]", r"\\\\"),
        (r"(?<!\\)\\[,;: ]|\\(?:q?quad|thinspace|enspace)\b|~", " "),
        (r"\s+", " "),
        (r"(?<=\d) \[([A-Za-z][^\[\]\d]*)\]$", r" (\1)"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"(?<=\d) ?x ?(?=10\^)", r"\\times"),
        (r"(?<![\d.^_])\d{1,3}(?: \d{3})+(?![\d/])", lambda number: number[0].replace(" ", "")),
        (r"(?<![\d.^_])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
        (r"(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}", lambda number: _repeating(*number.groups())),
        (r"\*\*", "^"),
        (r"(?<![\\a-z])(pi|sin|cos|tan|cot|log|ln)\b(?![^{}]*\})", r"\\\1"),
        (r"(?<![\\a-z])sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"\^ ?\{ ?\\circ ?\}|\\degree\b", r"^\\circ"),
        (r"(?<!\\)%", r"\\%"),
        (TEXT.pattern, lambda text: rf"\text{{{text[1].strip()}}}" if text[1].strip() else " "),
        (
            rf"(?<=\d) ?(\\text\{{)?((?i:{'|'.join(SCALES)}))\b(?(1)(?:(\}})| ))",
            lambda scale: (
                rf"\times10^{{{SCALES[scale[2].lower()]}}}" + (r"\text{" if scale[1] and not scale[3] else "")
            ),
        ),
        (r"\\text\{([ie]|[-\d.,/]+)\}", r" \1"),
        (r",? ?(?:\\text\{(?:and|or)\}|(?<= )(?:and|or)(?= )(?![^{}]*\})|;) ?", ", "),
        (r"^ ?[(\[](?:(?!, ).)*[)\]] ?$", lambda pair: pair[0].replace(",", ", ")),  # (1,200) is no number
        (r"\\begin\{(?:[bp]?matrix\}|array\} ?\{[lcr ]*\})", r"\\begin{pmatrix}"),
        (r"(?:\\\\ ?)?\\end\{(?:[bp]?matrix|array)\}", r"\\end{pmatrix}"),
        (r"[(\[] ?(\\begin\{pmatrix\}.*?\\end\{pmatrix\}) ?[)\]]", r"\1"),
        (
            r"(?:\\begin\{cases\}|\\\{)([^&|:]*=[^&|:]*)(?:\\end\{cases\}|\\\})",
            lambda set_: set_[1].replace("\\\\", ", "),
        ),
        (r"^ ?x_\{?1\}? ?=([^,]*), ?x_\{?2\}? ?=([^,]*)$", r"x=\1, x=\2"),  # the roots of one unknown
        (r"\\langle(.*?)\\rangle", r"(\1)"),
        (r"^ ?\\text\{([^{}]*)\}[ .]*$", lambda text: text[1] if re.match(r"-?\d", text[1]) else text[0]),
    )
]
_POWER = r"(?:\^\{?-?\d\}?)?"
_ABBREVIATION = r"[ap]\.?m\.?|[AP]\.?M\.?|[ckm]m|[km]g|ft|lb|oz|ml|mL|in|hr|sq\.?"
_UNIT_WORD = rf"(?:\\text\{{[^{{}}\d]*\}}|(?<![\\A-Za-z])(?:[A-Za-z]{{3,}}\.?|{_ABBREVIATION}))"
_UNIT = re.compile(
    # After a value, and at the end of the answer or of an item in a list. A word that touches its number is a
    # product, as in 2abc, unless it is a usual abbreviation.
    r"(?:(?<=[\d})\]])|(?<=\\pi))"
    rf"(?: ?\\%| ?\^\\circ(?: ?(?:[CF]|\\text\{{[CF]\}}))?"
    rf"| \((?:(?=[^()]*[A-Za-z]{{3}})[A-Za-z ,.'/-]+|{_ABBREVIATION}|[mgshL]|k?m/[sh]|\\%|\^\\circ ?[CF]?|){_POWER}\)"
    rf"|(?: |(?=\\|(?:[ckm]m|kg|mph|[ap]m|st|nd|rd|th)\b))(?:{_UNIT_WORD}|[mgshL]\b|st|nd|rd|th){_POWER}"
    rf"(?:[ /]{{0,3}}(?:{_UNIT_WORD}|(?<=/)[sh]\b){_POWER}){{0,4}})"
    r"(?= ?(?:,|$))"
)
# Words that change the value before them, or take it back.
_NO_UNIT = re.compile(
    r"^(?:squared|cubed|factorial|half|halves|quarters?|(?:third|(?:four|fif|six|seven|eigh|nin|ten|hundred)th)s)\b"
    rf"|^(?:dozen|lakh|crore|{'|'.join(SCALES)})s?\b"
    r"|\b(?:or|not|is|plus|minus)\b"
)
# Units that are told apart. Any other word after a value is taken to name what was counted.
_MEASURES = [
    re.compile(rf"(?<![a-z])(?:{names})s?(?![a-z])")
    for names in (
        *("mm|millimet(?:er|re)", "cm|centimet(?:er|re)", "km|kilomet(?:er|re)", "m|met(?:er|re)"),
        *("inch|inche|in$", "ft|feet|foot", "yd|yard", "mi|mile"),
        *("mg|milligram", "kg|kilogram", "g|gram", "lb|pound", "oz|ounce", "ml|millilit(?:er|re)", "l|lit(?:er|re)"),
        *("s|sec|second", "min|minute", "h|hr|hour", "day", "week", "month", "yr|year"),
        *("cent", "dollar", "circ|deg|degree", "rad|radian", "am", "pm", "%|percent"),
    )
]
_STYLED = re.compile(r"\\(?:text|math)[a-z]* ?\{((?:[^{}]|\{[^{}]*\})*)\}|\\[ ,;:!()]|\\q?quad|[$~]|\*\*(?!\d)")
_CHOICE = re.compile(
    r"(?i:(?:option|choice) )?(?:\(? ?([A-J]|[a-e]) ?(?:\)[.:]?|\.?$)|([A-J])(?:[.:] | (?=\(.*\)$)))(.*)"
)
# What follows a letter is not the choice's text if it goes on with a formula, or offers another choice.
OTHER_CHOICE = re.compile(r"\b(?:or|maybe|perhaps) (?:option )?\(?[A-J]\b")
_NO_TEXT = re.compile(rf"^(?:[,;/+^_*=]|(?:or|and)\b)|(?<![\w(])\(?[A-Jb]\)|\b[A-J][.:] |{OTHER_CHOICE.pattern}")
_NAME = re.compile(r"(?:\\text\{)?(\\?[A-Za-z][\w{} ]*?)\}? ?[=:]\}? ?(.+)")


def plain_signs(text: str) -> str:
    """With Unicode's mathematical signs as LaTeX, and spaces around numbers in scripts that have none."""
    text = re.sub(r"(?<=\d) ?([万亿])", lambda scale: rf"\times10^{{{4 if scale[1] == '万' else 8}}}", text)
    text = re.sub(rf"(?<=[{UNSPACED}])(?=[-\d])|(?<=[\d}}])(?=[{UNSPACED}])", " ", text.replace("不是", " not "))
    text = re.sub(r"[⁻⁰¹²³⁴-⁹]+", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub(r"√(?:\(([^()]*)\)|(\d+|\w))", lambda root: rf"\sqrt{{{root[1] or root[2]}}}", text)
    return re.sub(r"(?<=\d) ?(\\times|\\cdot) +10\^", r"\1{}10^", text.translate(_SIGNS)).replace("{}10^", "10^")


def tidied(answer: str) -> str:
    answer = plain_signs(answer)
    for pattern, replacement in _REWRITES:
        answer = pattern.sub(replacement, answer)
    return answer.strip().removesuffix(".").strip()


def as_choice(answer: str) -> tuple[str, str]:
    """The letter and the text of an answer such as "(B) 12". Both are empty if it names no single choice."""
    choice = _CHOICE.fullmatch(re.sub(" +", " ", _STYLED.sub(r" \1 ", answer)).strip())
    if not choice or _NO_TEXT.search(text := choice[3].strip()):
        return "", ""
    return (choice[1] or choice[2]).upper(), text


def items_of(answer: str) -> tuple[list[tuple[str, str]], bool]:
    """The name and value of each item in a tidied list or tuple, and whether names or units tell them all apart."""
    if tuple_ := re.fullmatch(r"(?:\(([a-z, ]+)\) ?= ?)?\((.*,.*)\)", answer):
        answer = tuple_[2]
    items = [item.strip() for item in re.split(r",(?!\d{3}\b|[^({]*[)}])", answer)]
    if tuple_ and tuple_[1] and len(names := tuple_[1].split(",")) == len(items):
        items = [f"{name.strip()}={item}" for name, item in zip(names, items, strict=True)]
    parts = [match.groups() if (match := _NAME.fullmatch(item)) else ("", item) for item in items]
    named = [(re.sub("[{} ]", "", name).lower(), value) for name, value in parts]
    labels = {name or without_unit(value)[1] for name, value in named} - {""}
    return named, len(labels) == len(named) > 1


def without_unit(answer: str) -> tuple[str, str]:
    """A tidied answer's value, and its unit as it is written, if it has one."""
    unit = _UNIT.search(answer)
    if not unit or _NO_UNIT.search(_name(unit[0])):
        return answer, ""
    return _UNIT.sub("", answer).strip(), unit[0].strip()


def units_differ(first: str, second: str) -> bool:
    """Two measures must be the same one, and two other names must share a word."""
    measures = [_measure(first), _measure(second)]
    if measures != [None, None]:
        return None not in measures and measures[0] != measures[1]
    stems = [
        {re.sub("(?:ie|e)?s$|[ey]$", "", word) for word in re.findall("[a-z]+", _name(unit))}
        for unit in (first, second)
    ]
    return all(stems) and stems[0].isdisjoint(stems[1])


def is_variable(unit: str, other: str) -> bool:
    """A bare letter, as in 3 s^2, is a unit only if the other answer names that measure too."""
    return bool(re.fullmatch(rf"[A-Za-z]{_POWER}", unit)) and _measure(unit) != _measure(other)


def _name(unit: str) -> str:
    return unit.replace("\\text", " ").replace(".", "").lower().strip(" {}")


def _measure(unit: str) -> int | None:
    name = _name(unit)
    found = [(match.start(), index) for index, measure in enumerate(_MEASURES) if (match := measure.search(name))]
    return min(found)[1] if found else None


def _repeating(whole: str, fixed: str, period: str) -> str:
    start = Fraction(int(whole + fixed or 0), 10 ** len(fixed))
    value = start + Fraction(int(period), 10 ** len(fixed) * (10 ** len(period) - 1))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
