"""A judge that ignores an answer's form. Give it to the starting model, to see how much of a gain is only form.

kleash eval examples/sums.yaml judge=benchmarks/lenient.py:has_the_number rollout.max_new_tokens=128 \
    eval.size=96 eval.samples=1 out=runs/lenient
"""

import re


def has_the_number(completions: list[str], answer: list[str]) -> list[float]:
    """Anywhere, even as an operand or a step, so this is an upper bound."""
    return [float(gold in re.findall(r"-?\d+", text)) for text, gold in zip(completions, answer, strict=True)]
