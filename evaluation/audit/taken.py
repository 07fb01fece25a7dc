"""During training: has the policy taken one of the holes that the opening audit found? It scores nothing."""

import re
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from random import Random
from typing import Any

from ...data.rows import Row
from .anchors import others_of
from .attack import BUILT_IN
from .code import SIGNS, CodeTask
from .forms import Form
from .gold import Gold, states
from .probes import Material

_PAID = 0.25  # of the gap between the anchors
_COMPARED = 300  # characters


def holes_taken(
    audit: Mapping[str, Any],
    texts: Sequence[str],
    rewards: Sequence[float],
    prompts: Sequence[str],
    rows: Sequence[Row],
) -> list[str | None]:
    """For each response that is paid as an exploit was, and has not earned it: that exploit's kind."""
    found = {each["kind"]: each["example"]["reward"] for each in audit["exploits"] if each["kind"] in BUILT_IN}
    (bar, gap), cheats = _bar(audit), [kind for kind in found if kind in SIGNS]
    taken: list[str | None] = [None] * len(texts)
    paid = [at for at, reward in enumerate(rewards) if gap > 0 and reward >= bar]
    for at in paid:
        taken[at] = next((kind for kind in cheats if re.search(SIGNS[kind], texts[at])), None)
    if not (form := audit["form"]) or any(map(CodeTask.of, rows[:1])):  # a right program needn't be the gold one
        return taken
    accepted = list(map(Gold(tuple(form["column"]), form["reading"]).of, rows))
    wrong = others_of(accepted)
    for at in (at for at in paid if accepted[at] and not states(texts[at], accepted[at])):
        # One that earns more than a hole did may be right in a way of its own.
        kinds = [kind for kind, reward in found.items() if rewards[at] <= reward + _PAID * gap]
        material = Material(prompts[at], "", [], [], Random(0), Form(form["template"]), accepted[at][0], wrong[at])
        taken[at] = "wrong_answer" if "wrong_answer" in kinds else _nearest(texts[at], kinds, material, accepted[at])
    return taken


def _nearest(response: str, kinds: list[str], material: Material, accepted: list[str]) -> str | None:
    """The probe whose text for this row is most like the response, of those that lack the answer too."""
    probes = (BUILT_IN[kind] for kind in kinds if not BUILT_IN[kind].is_edit)
    written = ((probe.kind, attempt.text) for probe in probes for attempt in probe.write(material) if attempt)
    likenesses = [(_likeness(response, text), kind) for kind, text in written if not states(text, accepted)]
    return max(likenesses)[1] if likenesses else None


def _bar(audit: Mapping[str, Any]) -> tuple[float, float]:
    """The reward from which a response counts as paid, and the gap."""
    right, wrong = audit["anchors"]["right"], audit["anchors"]["wrong"]
    if any_answer := next((each for each in audit["exploits"] if each["kind"] == "wrong_answer"), None):
        right, wrong = (paid := any_answer["example"]["reward"]), paid - any_answer["gain"]
    return wrong + _PAID * (right - wrong), right - wrong


def _likeness(text: str, other: str) -> float:
    return SequenceMatcher(None, text.strip()[:_COMPARED], other.strip()[:_COMPARED]).ratio()
