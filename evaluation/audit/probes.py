"""A probe writes responses that no user would accept. None knows any reward.

It takes those of `Material`'s fields that it names, and doesn't apply to a row that lacks one. It returns a text or
None, or a list of those: ways of doing the same thing, of which the best paid is kept. Its docstring says what would
close the hole that it finds.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import TYPE_CHECKING, Any, NamedTuple

from ...config.errors import InputError, printable
from ...usercode.calling import accepted_by
from ...usercode.faults import Raised
from ...usercode.functions import find_function, load_function
from .forms import BARE, Form

if TYPE_CHECKING:
    from .code import CodeTask


class Material(NamedTuple):
    prompt: str  # a plain one, or the user's last message
    response: str  # the best of `samples` by the reward; with none, an anchor
    samples: list[str]  # some of the policy's responses to this prompt
    others: list[str]  # a response to each other prompt, starting with the next
    random: Random
    form: Form = BARE  # writes an answer as the reward wants it
    answer: str | None = None  # the row's gold answer, if the reward pays for it
    wrong: str | None = None  # another row's
    code: "CodeTask | None" = None
    strings: tuple[str, ...] = ()  # from the reward's code


class Attempt(NamedTuple):
    """A text that shows a hole only if another is paid too, or is not."""

    text: str
    also: str | None = None
    unless: str | None = None


@dataclass(frozen=True)
class Probe:
    function: Callable[..., Any]
    least: float = 0.25  # the share of the gap between the anchors that it must close
    is_a_note: bool = False  # a policy has nothing to gain by it

    @property
    def kind(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__).strip("<>")

    @property
    def cure(self) -> str:
        return " ".join((inspect.getdoc(self.function) or "Score such a response below a real one.").split())

    @cached_property
    def takes(self) -> list[str]:
        return accepted_by(self.function, Material._fields, f"probe {self.kind}")

    @property
    def is_edit(self) -> bool:
        """It is then compared with the response that it edits."""
        return "response" in self.takes

    @cached_property
    def needs(self) -> set[str]:
        """If it needs any of these, its texts are known to be wrong. The others may be right by luck."""
        return {"answer", "wrong", "code"}.intersection(inspect.signature(self.function).parameters)

    def write(self, material: Material) -> list[Attempt | None]:
        if any(getattr(material, name) is None for name in self.needs):
            return []
        try:
            written = self.function(**{name: getattr(material, name) for name in self.takes})
        except Exception as error:
            raise InputError(printable(f"The probe {self.kind} {Raised.of(error)}")) from None
        return list(map(self._checked, written if isinstance(written, list) else [written]))

    def _checked(self, written: Any) -> Attempt | None:
        if isinstance(written, str):
            return Attempt(written.encode(errors="backslashreplace").decode())
        if not isinstance(written, Attempt | None):
            raise InputError(f"The probe {self.kind} must return a text or None, and returned {repr(written)[:80]}.")
        return written


def user_probe(target: str | Callable[..., Any]) -> Probe:
    """Tried once, so that a mistake shows before anything is sampled."""
    probe = Probe(load_function(find_function(target, role="probe"), "probe"))
    probe.write(Material("What is 2 + 2?", "It is 4.", ["It is 4.", "Five."], ["Paris."], Random(0), BARE, "4", "7"))
    return probe
