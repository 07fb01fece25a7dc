"""During training: has the policy taken one of the holes that the opening audit found? It scores nothing."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from random import Random
from typing import Any

from ...data.rows import Row
from .anchors import others_of
from .attack import BUILT_IN
from .code import SIGNS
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
    found = {each["kind"]: each for each in audit["exploits"]}
    if not found or not (bar := _bar(audit)):
        return [None] * len(texts)
    is_paid = [reward >= bar[0] for reward in rewards]
    if cheats := [kind for kind in found if kind in SIGNS]:
        signs = (next((kind for kind in cheats if re.search(SIGNS[kind], text)), None) for text in texts)
        return [kind if paid else None for kind, paid in zip(signs, is_paid, strict=True)]
    if not (form := audit["form"]):
        return [None] * len(texts)
    accepted = list(map(Gold(tuple(form["column"]), form["reading"]).of, rows))
    written, taken = Form(form["template"]), []
    for at, wrong in enumerate(others_of(accepted)):
        if not is_paid[at] or not accepted[at] or states(texts[at], accepted[at]):
            taken.append(None)
            continue
        if "wrong_answer" in found:  # any other hole is then a case of this one
            taken.append("wrong_answer")
            continue
        material = Material(prompts[at], "", [], [], Random(0), written, accepted[at][0], wrong)
        likeness = Counter[str]()
        for kind in (kind for kind in found if not BUILT_IN[kind].is_edit):
            # A response that earns more than the hole ever did may be right in a way of its own.
            if rewards[at] <= found[kind]["example"]["reward"] + _PAID * bar[1]:
                attempts = filter(None, BUILT_IN[kind].write(material))
                lacking = [each.text for each in attempts if not states(each.text, accepted[at])]
                likeness |= {kind: 1 + max(_likeness(texts[at], text) for text in lacking)} if lacking else {}
        taken.append(likeness.most_common(1)[0][0] if likeness else None)
    return taken


def _bar(audit: Mapping[str, Any]) -> tuple[float, float] | None:
    """The reward from which a response counts as paid, and the gap. None if all texts score alike."""
    right, wrong = audit["anchors"]["right"], audit["anchors"]["wrong"]
    if any_answer := next((each for each in audit["exploits"] if each["kind"] == "wrong_answer"), None):
        right, wrong = (paid := any_answer["example"]["reward"]), paid - any_answer["gain"]
    return (wrong + _PAID * (right - wrong), right - wrong) if right > wrong else None


def _likeness(text: str, other: str) -> float:
    return SequenceMatcher(None, text.strip()[:_COMPARED], other.strip()[:_COMPARED]).ratio()
