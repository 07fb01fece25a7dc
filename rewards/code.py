"""`reward: code`: 1 if the response's code passes all of its row's tests, which it can neither see nor reach."""

import json
import re
import socket
import textwrap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ..data.thoughts import tagged_answer
from ..usercode.sandbox import Box, side_by_side
from .code_boxed import PASSED
from .code_tests import Calls, Cases, tests_of
from .protocol import Scorer, Scores, ScoringBatch

_PROGRAM = Path(__file__).with_name("code_boxed.py").read_text()
_BLOCK = re.compile(r"(?:^( *)|(?<!`))(`{3,}+)([^`\n]*)\n(.*?)(?:\2`*[ \t\r]*$|\Z)", re.DOTALL | re.MULTILINE)


def code_in(response: str, tests: Calls | Cases | None = None) -> str:
    """The last block of Python, but not one that only shows a solution's use or output. With none, the response."""
    text = tagged_answer(response)
    blocks = [
        (re.sub(f"(?m)^{indent}", "", code), language.strip())
        for indent, _, language, code in _BLOCK.findall(text)
        if code.strip() and re.fullmatch(r"(py(thon)?3?\b.*)?", language.strip().lower())
    ]
    names = filter(None, [tests.entry_point, *tests.wanted]) if isinstance(tests, Calls) else ()
    definition = re.compile("|".join(rf"\b(?:def|class) {re.escape(name)}\b" for name in names) or "(?!)")
    defining = [code for code, _ in blocks if definition.search(code)]
    found = defining or [code for code, language in blocks if language] or [code for code, _ in blocks]
    return found[-1] if found else text.partition("```")[0]


@dataclass
class CodeScorer(Scorer):
    box: Box
    seconds: float

    def score(self, batch: ScoringBatch) -> Scores:
        by_prompt = dict(zip(batch.prompt_indices, batch.columns, strict=True))
        tests = {index: tests_of(row) for index, row in by_prompt.items()}
        responses = zip(batch.prompt_indices, batch.completions, strict=True)
        attempts = [(index, code_in(response, tests[index])) for index, response in responses]
        return Scores(side_by_side(lambda attempt: self.mark(attempt[1], tests[attempt[0]]), attempts))

    def mark(self, code: str, tests: Calls | Cases | None) -> float | None:
        if tests is None:
            return None
        if isinstance(tests, Calls):
            return float(self._passes(code, tests))
        return float(all(self._prints(textwrap.dedent(code), *case) for case in zip(*tests, strict=True)))

    def _prints(self, code: str, stdin: str, expected: str) -> bool:
        result = self.box.run(code, stdin, self.seconds)
        return result.exit_code == 0 and _lines(result.stdout) == _lines(expected)

    def _passes(self, code: str, tests: Calls) -> bool:
        job, (ours, theirs) = json.dumps({"sources": _sources(tests.given, code)}), socket.socketpair()
        with ThreadPoolExecutor(1) as thread:
            solution = thread.submit(self.box.run, _PROGRAM, job, self.seconds, theirs)
            verdict = self.box.run(_PROGRAM, json.dumps(tests._asdict()), self.seconds, ours)
        return solution.result().exit_code == verdict.exit_code == 0 and verdict.stdout.endswith(PASSED)


def _sources(given: str, code: str) -> list[str]:
    """Indented code goes on with the function that the prompt began."""
    if given and re.match(r"\s*^(\t| {2})", code, re.MULTILINE):
        return [f"{given.removesuffix(' ...')}\n{code}"]
    return [given, textwrap.dedent(code).lstrip()]


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().split("\n")]
