"""`tools: [python]`. The policy reads the function's docstring."""

from .sandbox import run_code


def python(code: str) -> str:
    """Run a Python program, and return what it prints. Nothing is kept between calls. numpy and sympy are installed.

    Args:
        code: The whole program. Use print() to see a value.
    """
    result = run_code(code)
    if output := (result.stdout + result.stderr).rstrip():
        return output
    return f"It ended with status {result.exit_code}." if result.exit_code else "It printed nothing. Use print()."
