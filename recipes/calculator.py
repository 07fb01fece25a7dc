"""The tool of `kleash demo --agent`. A tool is a function with type hints and a docstring."""

import math


def calculator(expression: str) -> int:
    """Multiply whole numbers.

    Args:
        expression: Such as 37*52.
    """
    return math.prod(int(factor) for factor in expression.split("*"))
