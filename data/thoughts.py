"""A thinking model's answer is what follows its thought."""

_NAMES = ("think", "thinking", "thought", "reasoning")
TAG_NAME = rf"(?:\w+:)?(?:{'|'.join(_NAMES)})"  # a pattern
# How model families open a thought, and how they close it.
THOUGHT_TAGS = {
    **{f"<{name}>": f"</{name}>" for name in (*_NAMES, "seed:think")},
    "[THINK]": "[/THINK]",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}


def after_thought(text: str, may_quote_tags: bool = False) -> str:
    """Empty if the text ends inside a thought. A closing tag needs no opening one, which the prompt may hold.

    In a text that may quote tags, only one at its start opens a thought.
    """
    rest = text
    for closing in THOUGHT_TAGS.values():
        rest = rest.rpartition(closing)[2]
    if may_quote_tags:
        is_open = any(text.lstrip().startswith(tag) and end not in text for tag, end in THOUGHT_TAGS.items())
    else:
        is_open = any(opening in rest for opening in THOUGHT_TAGS)
    return "" if is_open else rest


def tagged_answer(response: str) -> str:
    """What the last pair of answer tags after its thought holds. With none, all that follows the thought."""
    before, closed, _ = (text := after_thought(response)).rpartition("</answer>")
    return before.rpartition("<answer>")[2] if closed and "<answer>" in before else text


def opened_thought(prompt: str, is_reply: bool = False) -> str:
    """The tag with which a prompt starts the response inside a thought. Otherwise empty.

    It ends the prompt, or has a line to itself. Elsewhere a prompt only speaks of it, unless the text `is_reply`.
    """
    for opening, closing in THOUGHT_TAGS.items():
        before, found, rest = prompt.rpartition(opening)
        is_alone = rest.startswith("\n") and before.rstrip(" ")[-1:] in "\n:>"
        if found and closing not in rest and (is_reply or is_alone or not rest.strip()):
            return opening
    return ""
