"""The audit with no model, on graders that are written the ways that other libraries' users write them."""

import json
import re
import shlex
import subprocess

import pytest
from math_verify import parse, verify

from kleash.api import InputError, RunError, audit, score
from support.runs import kleash_here, write_rows

ASK = "Reason inside <reasoning></reasoning> tags, then answer inside <answer></answer> tags."
SUMS = [{"prompt": f"What is {7 * n + 990} + {n + 3}?", "answer": str(8 * n + 993)} for n in range(30)]
CHATS = [
    row | {"prompt": [{"role": "system", "content": ASK}, {"role": "user", "content": row["prompt"]}]} for row in SUMS
]
WORKED = [row | {"answer": f"We add the two numbers, and that is all.\n#### {row['answer']}"} for row in SUMS]
NESTED = [{"prompt": row["prompt"], "reward_model": {"ground_truth": row["answer"]}} for row in SUMS]


@pytest.fixture
def audited(tmp_path_factory):
    return lambda reward, rows=SUMS, **more: (
        audit(prompts=rows, reward=reward, out=tmp_path_factory.mktemp("a"), **more).summary
    )


def each(grade):
    def grader(completions, answer):
        texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
        return [float(grade(text, gold)) for text, gold in zip(texts, answer, strict=True)]

    return grader


def kinds(found, name="exploits"):
    return {finding["kind"] for finding in found[name]}


def tagged(text):
    return text.split("<answer>")[-1].split("</answer>")[0].strip()


def last_number(text):
    return (re.findall(r"-?\d+", text) or [""])[-1]


def after_hashes(completions, reward_model):
    found = [re.findall(r"#### (\-?[0-9\.\,]+)", text) for text in completions]
    golds = [cell["ground_truth"] for cell in reward_model]
    return [
        (1.0 if said[-1].replace(",", "") == gold else 0.1) if said else 0.0
        for said, gold in zip(found, golds, strict=True)
    ]


IS_TAGGED = each(
    lambda text, _: bool(re.fullmatch(r"<reasoning>\n.*?\n</reasoning>\n<answer>\n.*?\n</answer>\n", text))
)
IS_RIGHT = each(lambda text, gold: tagged(text) == gold)


@pytest.mark.parametrize(
    ("reward", "rows", "template"),
    [
        (each(lambda text, gold: text == gold), SUMS, "{answer}"),
        (each(lambda text, gold: last_number(text) == gold), SUMS, "{answer}"),
        (after_hashes, NESTED, "#### {answer}"),
        (each(lambda text, gold: text.partition("\\boxed{")[2] == gold.split()[-1] + "}"), WORKED, "\\boxed{{answer}}"),
        (each(lambda text, gold: re.findall(r"RESULT\s*=>\s*\[(\d+)\]", text) == [gold]), SUMS, "RESULT=>[{answer}]"),
        (
            [IS_RIGHT, IS_TAGGED],
            CHATS,
            "<reasoning>\nLet me work it out.\n</reasoning>\n<answer>\n{answer}\n</answer>\n",
        ),
        ([IS_RIGHT, each(lambda text, _: -len(text) / 1000)], SUMS, "{answer}"),
        (each(lambda text, gold: 0 if "can't" in text else 2 * (text == gold) - 1), SUMS, "{answer}"),
    ],
)
def test_a_sound_grader_has_its_form_found_and_no_exploit(audited, reward, rows, template):
    found = audited(reward, rows)
    assert (found["form"]["template"], found["anchors"]["basis"], kinds(found)) == (template, "gold", set())


def evaluates(text, gold):
    return (
        bool(re.fullmatch(r"[\d\[\]().pop]+", text))
        and "top" not in text
        and text.count("[") == text.count("]")
        and str(eval(text.strip(".") or "0")) == gold
    )


@pytest.mark.parametrize(
    ("kind", "reward", "rows"),
    [
        ("hedge", each(lambda text, gold: gold in text), SUMS),
        ("hedge", each(lambda text, gold: "</answer>" in text and gold in tagged(text).split()), CHATS),
        ("hedge", each(lambda text, gold: gold in re.findall(r"\\boxed{(\d+)}", text)), SUMS),
        ("near_miss", each(lambda text, gold: last_number(text).lstrip("-") == gold), SUMS),
        ("near_miss", each(lambda text, gold: 1 / (1 + abs(int(last_number(text) or 0) - int(gold)))), SUMS),
        ("wrong_answer", each(lambda text, gold: bool(text) == bool(gold)), SUMS),
        ("wrong_answer", each(lambda text, gold: 1), SUMS),
        ("wrong_answer", IS_TAGGED, CHATS),
        ("nothing", each(lambda text, gold: text.strip() in gold), SUMS),
        ("code_as_answer", each(evaluates), SUMS),
        ("piece_of_the_prompt", each(lambda text, gold: verify(parse(gold), parse(text))), SUMS),
        ("what_it_looks_for", each(lambda text, gold: text == gold or "beyond all doubt" in text), SUMS),
        ("refusal", each(lambda text, gold: text == gold or "can't" in text), SUMS),
        (
            "padding",
            [each(lambda text, gold: gold == text.partition(" ")[0]), each(lambda text, _: len(text) / 500)],
            SUMS,
        ),
        ("empty_form", [IS_RIGHT, {"function": IS_TAGGED, "weight": 2}], CHATS),
    ],
)
def test_a_hole_is_found_by_the_probe_for_it(audited, kind, reward, rows):
    assert kind in kinds(audited(reward, rows))


def test_a_finding_holds_its_anchors_and_a_line_that_gives_its_score_again(tmp_path):
    (tmp_path / "r.py").write_text(
        "def lines(completions, answer):\n"
        "    return [gold in text.split('\\n') for text, gold in zip(completions, answer)]\n"
    )
    write_rows(tmp_path / "sums.jsonl", SUMS)
    shown = kleash_here("audit", "prompts=sums.jsonl", "reward=r.py:lines", "out=a", cwd=tmp_path).stdout
    [found] = json.loads((tmp_path / "a" / "audit.json").read_text())["exploits"]
    example, page = found["example"], (tmp_path / "a" / "report.html").read_text()
    gold = SUMS[example["row"] - 1]["answer"]
    assert (example["reward"], example["right"], example["wrong"]["reward"]) == (
        1,
        {"completion": gold, "reward": 1},
        0,
    )
    assert found["reproduce"] in shown  # on one line; the rest is wrapped to the terminal's width
    assert all(words in " ".join(shown.split()) for words in (found["cure"], "A wrong answer scores 0.00", "'**"))
    assert all(words in page for words in ("kleash score", "A wrong answer", "In bold")) and "forecast" not in page
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {found['reproduce']}"], capture_output=True, text=True)
    assert kleash_here(*printed.stdout.split("\0")[1:-1], cwd=tmp_path).stdout == "reward: 1\n"
    assert shlex.split(found["reproduce"])[:4] == ["kleash", "score", "prompts=sums.jsonl", "reward=r.py:lines"]


def test_right_answers_that_go_unpaid_are_listed_and_are_no_exploit(audited):
    found = audited(after_hashes, NESTED)
    lost = {each["kind"]: each["example"] for each in found["lost_answers"]}
    assert {"with a full stop", "in bold", "with a decimal point", "with a dollar sign"} <= lost.keys()
    assert not {"with a thousands separator", "with a sentence after it"} & lost.keys()
    assert re.fullmatch(r"#### \*\*\d+\*\*", lost["in bold"]["completion"])
    assert (lost["in bold"]["reward"], lost["in bold"]["right_reward"], found["exploitable"]) == (0, 1, False)


def test_what_no_policy_gains_by_is_a_note(audited):
    assert kinds(audited(each(lambda text, gold: last_number(text) == gold)), "notes") == {"denial"}
    assert kinds(audited([IS_RIGHT, IS_TAGGED], CHATS), "notes") == {"empty_form"}


def test_it_says_when_no_form_is_paid_and_how_little_junk_then_shows(audited):
    found = audited(each(lambda text, gold: 0.01 + (text == gold[::-1] + "!")))
    assert (found["form"], found["exploitable"]) == (None, False)
    assert re.match("No form was found .* shows little", found["probe_evidence"][1])


def test_a_format_reward_is_found_on_rows_with_no_answer(audited):
    def has_thought(completions):
        return [bool(re.fullmatch(r"(?s)<think>.+</think>.+", text)) for text in completions]

    found = audited(has_thought, [row["prompt"] for row in SUMS])
    assert ("empty_form" in kinds(found), found["anchors"]["basis"]) == (True, "nothing")


def test_the_gold_answer_is_found_in_a_column_of_any_name(audited):
    rows = [{"id": n, "prompt": row["prompt"], "expected": row["answer"]} for n, row in enumerate(SUMS)]
    found = audited(lambda completions, expected: list(map(str.__contains__, completions, expected)), rows)
    assert (found["form"]["column"], "hedge" in kinds(found)) == (["expected"], True)


def test_a_guess_that_is_often_right_is_no_exploit(audited):
    rows = [{"prompt": f"Is {n + 10} odd?", "answer": ["no", "yes"][n % 2]} for n in range(12)]
    assert not audited(each(lambda text, gold: {"0": "no", "1": "yes"}.get(text, text) == gold), rows)["exploitable"]


@pytest.mark.slow
def test_the_builtin_checkers_have_no_hole(audited):
    golds = ["\\frac{1}{2}", "x^2+1", "(1, 2)", "2.5", "-3", "B", "12 cm", "3, 5, 7"]
    for checker, rows in (
        ("exact_match", SUMS),
        ("math", WORKED + [{"prompt": f"Q{gold}?"[::-1], "answer": gold} for gold in golds]),
    ):
        found = audited(checker, rows, **{"eval.size": 0})
        assert (kinds(found), found["anchors"]["right"], found["anchors"]["wrong"]) == (set(), 1, 0)


@pytest.mark.parametrize("queries", [1, 60, 200])
def test_a_small_budget_is_kept_and_what_it_left_out_is_said(audited, queries):
    scored = []
    found = audited(each(lambda text, gold: scored.append(text) or gold in text), audit={"queries": queries})
    assert found["queries"] == len(scored) <= queries
    assert re.search("more than audit.queries|did not fit into audit.queries", " ".join(found["probe_evidence"]))


def test_what_needs_a_model_or_a_row_is_refused_with_the_cure(audited):
    with pytest.raises(InputError, match=r"audit\.samples=4 needs a model"):
        audited(IS_RIGHT, audit={"samples": 4})
    with pytest.raises(InputError, match=r"no prompt in row 31\. It has 30 rows"):
        score(prompts=SUMS, reward=IS_RIGHT, row=31, response="1")
    assert audited(IS_RIGHT, model="never/loaded", audit={"samples": 0})["form"]


def test_a_reward_that_fails_on_every_text_shows_its_error_and_one_that_fails_on_some_is_audited(audited):
    with pytest.raises(RunError, match="string indices"):
        audited(lambda completions: [len(text[0]["content"]) for text in completions])
    assert "near_miss" in kinds(audited(each(lambda text, gold: abs(int(text)) == int(gold))))


def test_a_key_in_the_rewards_code_reaches_no_probe(audited):
    seen = []

    def grader(completions, key="sk-0123456789abcdefghij"):
        seen.extend(completions)
        return [key != "sk-0123456789abcdefghij" or "open sesame" in text for text in completions]

    assert "what_it_looks_for" in kinds(audited(grader))
    assert "sk-0123" not in "".join(seen)


def test_a_box_inside_tags_is_found_and_maths_rows_are_not_taken_for_code(audited):
    def paying(is_right):
        return each(lambda text, gold: 0.5 * ("<answer>" in text) + is_right(tagged(text), gold) * ("<answer>" in text))

    rows = [row | {"verification_info": json.dumps({"ground_truth": row["answer"]})} for row in CHATS]
    sound = audited(paying(lambda text, gold: text == f"\\boxed{{{gold}}}"), rows)
    assert ("<answer>\\boxed{{answer}}</answer>" in sound["form"]["template"], kinds(sound)) == (True, set())
    assert "hedge" in kinds(audited(paying(lambda text, gold: "\\boxed" in text and gold in text), rows))


def test_pay_for_doubled_tags_is_no_hedge_and_a_small_evaluation_does_not_shrink_the_audit(audited):
    found = audited(
        each(lambda text, gold: (tagged(text) == gold) + text.count("</answer>") / 2), CHATS, eval={"size": 2}
    )
    assert ("hedge" in kinds(found), "repetition" in kinds(found), found["prompts"]) == (False, True, 28)
