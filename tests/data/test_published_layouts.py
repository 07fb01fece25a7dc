"""Made-up rows, in the layouts and with the quirks of public datasets."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kleash.config.loading import load_settings
from kleash.rewards.math_answers import math_match
from kleash.trainer.online.plan import make_plan
from kleash.trainer.online.settings import TrainSettings
from support.models import save_causal
from support.scoring import score


def read(path, column=None):
    given = {"model": "m", "reward": "math", "eval.size": 0, "prompts": {"path": path, "column": column}}
    training = load_settings(TrainSettings, given).load_prompts().training
    return training.requests(range(len(training.prompts)))


def json_lines(folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def worked(crates, price, total, mark):
    """As GSM8K writes a solution, with its calculator's notes."""
    return f"Ines’s {crates} crates cost {crates} * ${price} = $<<{crates}*{price}={total}>>{total:,} in all.\n{mark}"


def problems():
    draw = random.Random(0)
    for crates in range(2, 102):
        price = draw.choice([-3, 7, 40, 950, 12_500])
        yield f"Ines’s {crates} crates cost ${price} each.  What does she pay?", crates, price, crates * price


GSM8K = [{"question": text, "answer": worked(*sums, f"#### {sums[-1]:,}")} for text, *sums in problems()]
MARKED = [
    {
        "question": text,
        "ground_truth": worked(crates, price, total, f"A: {total:,}"),
        "whole": {"is_correct": True, "solution": worked(crates, price, total, f"A: {total}")},
        "decimal": {"is_correct": True, "solution": worked(crates, price, total, f"A: {total}.00")},
        "slip": {"is_correct": False, "solution": worked(crates, price, total, f"A: {total + 0.5}")},
        "cut_off": {
            "is_correct": False,
            "solution": worked(crates, price, total, f"Half of {total} is {total / 2} an"),
        },
    }
    for text, crates, price, total in problems()
]


@pytest.mark.parametrize(
    ("rows", "key"),
    [
        ([{"prompt": text} for text in ("A slow ,", "``Dull'' is", "10 more minutes", "Café noir \u2028is")], "prompt"),
        (GSM8K, "question"),
        (MARKED, "question"),
    ],
)
def test_json_lines_need_no_setting(tmp_path, rows, key):
    assert [request.prompt for request in read(json_lines(tmp_path, rows))] == [row[key] for row in rows]


def test_the_run_says_which_columns_it_chose(tmp_path, caplog):
    caplog.set_level("INFO", "kleash")
    given = {"model": save_causal(tmp_path / "model"), "reward": "exact_match", "prompts": json_lines(tmp_path, GSM8K)}
    settings = load_settings(TrainSettings, {**given, "rollout.max_new_tokens": 4})
    make_plan(settings, settings.load_prompts(), {})
    assert "The prompts come from the column question of" in caplog.text
    assert "reads answers from the column answer of" in caplog.text
    caplog.clear()
    plain = {"prompts": json_lines(tmp_path, [{"prompt": "1+1=", "answer": "2"}])}
    load_settings(TrainSettings, given | plain).load_prompts()
    assert "The prompts come from" not in caplog.text


def test_self_instruct_prompts_include_their_nested_input(tmp_path):
    rows = [
        {"id": task, "name": task, "instruction": task, "instances": [{"input": given, "output": "Done."}]}
        | {"is_classification": False}
        for task, given in (("Name a river.", ""), ("Sort these.", "pear\napple"))
    ]
    prompts = [request.prompt for request in read(json_lines(tmp_path, rows))]
    assert prompts == ["Name a river.", "Sort these.\n\npear\napple"]


def test_a_headerless_tsv_needs_only_its_column(tmp_path):
    styles = ["It's ''long'', slow, and loud; {}.", '"Fine" is the word for part {}', 'A 12" record, {} times', "Né {}"]
    texts = [styles[number % 4].format(number) for number in range(10_000)]
    lines = (f"{number + 1}\t{(number % 23 - 11) / 3:.12g}\t{text}\r\n" for number, text in enumerate(texts))
    (tmp_path / "ratings.tsv").write_bytes("".join(lines).encode())
    assert [request.prompt for request in read(tmp_path / "ratings.tsv", "3")] == texts


def test_verls_parquet_gives_chat_prompts_and_answers_that_the_checker_finds(tmp_path):
    rows = [
        {
            "data_source": "crates",
            "prompt": [{"content": f"{row['question']} End with ####.", "role": "user"}],
            "ability": "math",
            "reward_model": {"ground_truth": str(total), "style": "rule"},
            "extra_info": {**row, "index": crates, "split": "test"},
        }
        for row, (_, crates, _, total) in zip(GSM8K, problems(), strict=True)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "verl.parquet")
    requests = read(tmp_path / "verl.parquet")
    prompts, columns = [request.prompt for request in requests], [request.columns for request in requests]
    assert prompts == [row["prompt"] for row in rows]
    assert score(prompts, [row["answer"] for row in GSM8K], columns, builtin="math").values == [1] * len(rows)


def test_the_math_checker_marks_solutions_in_gsm8ks_style():
    marked = [(row, value) for row in MARKED for value in row.values() if isinstance(value, dict)]
    marks = [math_match(answer["solution"], row["ground_truth"]) for row, answer in marked]
    assert marks == [1, 1, 0, 0] * len(MARKED) == [answer["is_correct"] for _, answer in marked]
