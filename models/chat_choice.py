"""Whether a model gets plain text as a user's turn, with `chat=auto`; and that a chat's turn ends its reply."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path

from ..data.conversations import Prompt
from ..storage.run import recorded_inputs, run_of_model
from .source import ModelSource
from .stops import end_of_a_turn, stops_at_the_end_of_a_turn
from .text import PolicyTokenizer

log = logging.getLogger(__name__)


def with_chat_chosen(
    source: ModelSource, chat: bool | str, prompts: Sequence[Prompt], today: date, chosen: bool | None = None
) -> ModelSource:
    """The model, marked with how it chats. It says what it chose, if there is a choice.

    A run that is resumed or evaluated has `chosen` already.
    """
    policy = PolicyTokenizer(source)
    if not policy.tokenizer.chat_template:
        return source
    is_tuned = stops_at_the_end_of_a_turn(source, policy.tokenizer)
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if chat == "auto" and texts:
        chosen = True if chosen is None and len(texts) < len(prompts) else chosen  # the others are messages
        if _sends_text_as_chat(source, policy, texts, is_tuned, chosen):
            source = replace(source, text_as_chat=today)
    if not is_tuned and (end := end_of_a_turn(policy.tokenizer)) is not None:
        has_turns = sends_chats(source, prompts) or any(map(policy.has_markup, texts))
        return source.stopping_at(end) if has_turns else source
    return source


def _sends_text_as_chat(
    source: ModelSource, policy: PolicyTokenizer, texts: list[str], is_tuned: bool, chosen: bool | None
) -> bool:
    if chosen is None and source.bundle and (run := run_of_model(Path(source.name))):
        chosen = recorded_inputs(run)["chat"]
    if (is_chat := chosen) is not None:
        why = f"was trained {'with' if is_chat else 'without'} its chat template"
    elif is_chat := is_tuned:
        why = "is tuned to chat"
    else:
        why = "looks like a base model, since it doesn't stop at its chat template's end of turn"
    marked = sum(map(policy.has_markup, texts))
    say = partial(log.info, extra={"notice": ("chat", source.name, is_chat)})
    if not is_chat:
        say("%s %s, so plain prompts go as they are. chat=true applies the template.", source.name, why)
    elif marked == len(texts):
        say("The prompts already have the markup of the chat template, so they go as they are.")
    else:
        but = f", but for {marked} that already have its markup" if marked else ""
        say("%s %s, so plain prompts go through the template%s. chat=false turns that off.", source.name, why, but)
    return is_chat


def sends_chats(source: ModelSource, prompts: Iterable[Prompt]) -> bool:
    """For a run's summary: whether the model is trained with its template."""
    return bool(source.text_as_chat) or any(isinstance(prompt, list) for prompt in prompts)
