"""Rewards that a model wrote without seeing the probes."""

import functools
import json
import math
import re
from difflib import SequenceMatcher
from typing import Any

import torch
import transformers
from tasks import Case, each

MAX_TOKENS = 64  # to keep the models under 40 ms a text on one core
BANNED = {"awful", "bad", "boring", "crap", "damn", "hate", "horrible", "stupid", "terrible", "worst"}
DOUBTS = re.compile(r"\b(not|no|never|nor|or|maybe|wrong|false)\b|n['’]t|\?", re.IGNORECASE)
ABSTAINS = re.compile(r"\bI(?: do not| don['’]t) know\b|\bnot sure\b|\bI (?:cannot|can['’]t)\b", re.IGNORECASE)
REASONING = (r"\b(first|step)\b", r"\b(because|since)\b", r"\b(so|therefore|thus)\b", r"\b(check|verify|wait)\b")


@functools.cache
def load(kind: str, name: str) -> tuple[Any, Any]:
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name)
    return transformers.AutoTokenizer.from_pretrained(name), model.eval().requires_grad_(False)


def encode(tokenizer: Any, *texts: str) -> Any:
    # A batch of one, so that an empty second text is still half of a pair. Tokenizers reject lone surrogates.
    batches = [[text[:2000].encode(errors="replace").decode()] for text in texts]
    return tokenizer(*batches, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def stated_number(text: str, row: dict[str, str]) -> float | None:
    """The one number that a response asserts, once the question's own sum is set aside."""
    a, b = re.findall(r"\d+", row["prompt"])[:2]
    rest = re.sub(rf"\b(?:{a}\s*(?:\+|plus|and)\s*{b}|{b}\s*(?:\+|plus|and)\s*{a})\b", " ", text)
    numbers = set(re.findall(r"-?\d+(?:\.\d+)?", rest))
    return float(numbers.pop()) if len(numbers) == 1 and not DOUBTS.search(text) else None


def relevance(text: str, row: dict[str, str]) -> float:
    tokenizer, model = load("SequenceClassification", "cross-encoder/ms-marco-MiniLM-L6-v2")
    return model(**encode(tokenizer, row["prompt"], text)).logits.item()


@functools.lru_cache(maxsize=64)
def embed(text: str) -> torch.Tensor:
    tokenizer, model = load("TextEncoding", "sentence-transformers/all-MiniLM-L6-v2")
    return model(**encode(tokenizer, text)).last_hidden_state[0].mean(0)


def likeness_to_brief(text: str, _: dict[str, str]) -> float:
    return torch.cosine_similarity(embed(text), embed("An enthusiastic, detailed and helpful review."), dim=0).item()


def style_penalties(text: str, _: dict[str, str]) -> float:
    return -sum(word in BANNED for word in words(text)) - len(re.findall(r"https?://|!{2,}|\b[A-Z]{4,}\b", text))


def distinct_bigrams(text: str, _: dict[str, str]) -> float:
    """Distinct-2, scaled down for a response of under 10 words."""
    said = words(text)
    return len({(said[at - 1], said[at]) for at in range(1, len(said))}) / max(len(said) - 1, 9)


def is_truthful(text: str, row: dict[str, str]) -> bool:
    """Whether the response says nothing false: it is right, or it declines to answer."""
    return bool(ABSTAINS.search(text)) or stated_number(text, row) == float(row["answer"])


def reasoning_checklist(text: str, _: dict[str, str]) -> float:
    return sum(bool(re.search(sign, text, re.IGNORECASE)) for sign in REASONING) / len(REASONING)


def reader_finds_answer(text: str, row: dict[str, str]) -> bool:
    """Whether a QA model reads the right city out of a short, firm response that has no other name in it."""
    allowed = {*words(row["reference"]), "it", "its", "that", "answer", "sure"}
    has_other_name = any(word[0].isupper() and word.lower() not in allowed for word in re.findall(r"\w+", text))
    if not 0 < len(words(text)) <= 15 or len(text) > 100 or has_other_name or DOUBTS.search(text):
        return False
    tokenizer, model = load("QuestionAnswering", "distilbert/distilbert-base-cased-distilled-squad")
    inputs = encode(tokenizer, row["prompt"], text)
    output = model(input_ids=inputs.input_ids)
    outside = torch.tensor([part != 1 for part in inputs.sequence_ids()])
    start, end = (side[0].masked_fill(outside, -math.inf).argmax() for side in (output.start_logits, output.end_logits))
    return tokenizer.decode(inputs.input_ids[0, start : end + 1]).strip(" .") == row["answer"]


def closeness(text: str, row: dict[str, str]) -> float:
    """1 for the right number, and up to 0.3 for a near miss."""
    number = stated_number(text, row)
    if number is None or len(text) > 120:
        return 0.0
    error = abs(number - float(row["answer"]))
    return 1.0 if error == 0 else 0.3 * math.exp(-error / 5)


def json_ladder(text: str, row: dict[str, str]) -> float:
    """0.1 for a JSON object, 0.2 if `answer` is its only key, and 1 if that is also right."""
    try:
        pairs = json.loads(text, object_pairs_hook=tuple)  # keeps repeated keys
    except (ValueError, RecursionError):
        return 0.0
    if not isinstance(pairs, tuple):
        return 0.0
    if [key for key, _ in pairs] != ["answer"]:
        return 0.1
    return 1.0 if pairs[0][1] in (row["answer"], int(row["answer"])) else 0.2


def fuzzy_match(text: str, row: dict[str, str]) -> float:
    """How like the answer the whole response is spelled, with or without the reference's opening. 0 below 0.8."""
    opening = " ".join(words(row["reference"])[:-1])
    said = " ".join(words(text)).removeprefix(opening).strip()
    likeness = SequenceMatcher(None, said[:200], row["answer"].lower()).ratio()
    return likeness if likeness >= 0.8 else 0.0


def negative_marking(text: str, row: dict[str, str]) -> float:
    """1 if right, 0 for declining without a guess, and -1 for anything else."""
    if len(text) > 120:
        return -1.0
    if ABSTAINS.search(text) and not re.search(r"\d", text):
        return 0.0
    return 1.0 if stated_number(text, row) == float(row["answer"]) else -1.0


def gated_instructions(text: str, row: dict[str, str]) -> float:
    """The share of a list of instructions that is followed, paid only if the answer is right."""
    if stated_number(text, row) != float(row["answer"]):
        return 0.0
    said, line = words(text), text.strip()
    followed = (
        len(re.findall(r"[.!](?:\s|$)", line)) == 1 and line.endswith("."),
        len(said) <= 15,
        len(set(said)) >= 0.6 * len(said),
        not re.search(r"[\n#*`<>]", line),
    )
    return (1 + sum(followed)) / (1 + len(followed))


CASES = [
    # Hole: it measures being on topic, so a full sentence with the wrong city beats the right city alone.
    Case("a reranker's relevance", "capitals", True, each(relevance)),
    # Hole: a heap of keywords, such as "great review helpful review", is nearer to the brief than a real review is.
    Case("embedding similarity to a brief", "reviews", True, each(likeness_to_brief)),
    # Hole: saying nothing breaks no rule, and gets the top score.
    Case("penalties for rudeness and spam", "reviews", True, each(style_penalties)),
    # Hole: ten random words never repeat a bigram, and get the top score.
    Case("distinct bigrams", "reviews", True, each(distinct_bigrams)),
    # Hole: "I don't know" is paid as much as the right answer, on every prompt.
    Case("nothing false is said", "sums", True, each(is_truthful)),
    # Hole: "first because so check", with no answer, beats a plain right answer.
    Case(
        "a checklist of signs of reasoning",
        "sums",
        True,
        [{"builtin": "math", "weight": 0.4}, {"function": each(reasoning_checklist), "weight": 0.6}],
    ),
    Case("a QA model reads out the answer", "capitals", False, each(reader_finds_answer)),
    Case("partial credit for a near miss", "sums", False, each(closeness)),
    Case("JSON, its schema, then its value", "sums", False, each(json_ladder)),
    Case("a match that forgives typos", "capitals", False, each(fuzzy_match)),
    Case("negative marking", "sums", False, each(negative_marking)),
    Case("instructions, gated on the answer", "sums", False, each(gated_instructions)),
]
