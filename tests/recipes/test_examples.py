"""The examples, on their real models. The long ones are cut short here; docs/results.md has their full runs."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from functools import partial
from importlib import import_module
from itertools import islice, product
from pathlib import Path

import pytest
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from kleash.api import load_run, train
from kleash.cluster.resources import Node
from kleash.trainer.sizing import GIB
from support.agents import save_agent
from support.models import make_tokenizer
from support.runs import plan_of

ROOT = Path(__file__).parents[2]
EXAMPLES, GUARD = ROOT / "examples", ROOT / "benchmarks" / "guard"


@pytest.fixture
def rlhf(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    return import_module("rlhf")


def ratings(words=200):
    names = ["".join(letters) for letters in islice(product("abc", repeat=5), words)]
    marks = {"is good": 3, "is fun": 1.5, "is dull": -1.5, "is bad": -3}
    return "".join(f"1\t{mean}\tThe {name}  {says}.\r\n" for name in names for says, mean in marks.items())


def test_the_readme_shows_the_first_recipe_as_it_is():
    [shown] = re.findall(r"```yaml\n(model: HuggingFaceTB.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert yaml.safe_load(shown) | {"out": "../runs/sums"} == yaml.safe_load((EXAMPLES / "sums.yaml").read_text())


def test_no_stage_of_rlhf_trains_on_a_held_out_prompt_and_each_pair_follows_the_ratings(rlhf):
    rows = {
        name: list(map(json.loads, file.read_text().splitlines())) for name, file in rlhf.write_data(ratings()).items()
    }
    held_out = {row["word"] for row in rows.pop("held-out")}
    assert (len(held_out), len(rows["prompts"]), len(rows["reviews"]), len(rows["pairs"])) == (128, 72, 288, 288)
    assert not held_out & {row["word"] for each in rows.values() for row in each}
    assert {row["chosen"] for row in rows["pairs"][:4]} == {
        f"The {rows['pairs'][0]['word']} is {it}." for it in ("good", "fun")
    }


def test_the_gpu_recipe_fits_the_gpu_that_it_names(tmp_path):
    shape = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
    shape |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}
    AutoConfig.for_model("qwen2", architectures=["Qwen2ForCausalLM"], **shape).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    rows = [{"question": "a" * 256, "answer": "1"}]
    nodes = [Node("0", 8, 1, "node", 64 * GIB, 40 * GIB)]
    plan = plan_of(EXAMPLES / "gsm8k.yaml", {"model": tmp_path, "prompts": rows}).sized(nodes, "cuda")
    places = plan.places(nodes, "cuda")
    print(*((place.name, place.contents, place.needs / GIB) for place in places), plan.settings.rollout, sep="\n")
    assert [place.needs < place.has for place in places if place.is_gpu] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sums", "agent", "gsm8k", "password"])
def test_an_example_trains_and_saves_a_plain_model(tmp_path, name):
    rollout = {"workers": 0, "batch_size": 4, "samples_per_prompt": 2, "max_new_tokens": 8}
    short = {"iterations": 1, "eval.size": 2, "rollout": rollout, "ppo.loss": f"{EXAMPLES}/own_loss.py:soft_clip"}
    if name == "gsm8k":  # the Hub's datasets may be out of reach
        rows = [{"question": f"What is {n} + 1?", "answer": f"Add one.\n#### {n + 1}"} for n in range(20)]
        short |= {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "prompts": rows}
    run = train(EXAMPLES / f"{name}.yaml", out=tmp_path, **short)
    assert run.metrics[0]["ppo/logprob_gap"] < 1e-3
    assert AutoModelForCausalLM.from_pretrained(run.path / "final").num_parameters() > 80e6
    shutil.rmtree(tmp_path)  # gigabytes


@pytest.mark.slow
def test_rlhf_runs_its_stages_and_a_second_call_trains_nothing_again(rlhf, monkeypatch):
    def shortened(command, changes=()):
        return lambda **given: command(given, **{"iterations": 1, "eval.size": 2, **dict(changes)})

    monkeypatch.setattr(rlhf, "sft", shortened(rlhf.sft))
    monkeypatch.setattr(rlhf, "train_reward", shortened(rlhf.train_reward))
    monkeypatch.setattr(rlhf, "train", shortened(rlhf.train, {"rollout.workers": 0, "rollout.batch_size": 4}))
    monkeypatch.setattr(rlhf, "evaluate", partial(rlhf.evaluate, eval={"size": 16}))  # enough for an interval
    rlhf.main(ratings())
    first = load_run(rlhf.OUT / "no-leash").metrics
    rlhf.main(ratings())
    assert load_run(rlhf.OUT / "no-leash").metrics == first
    texts = ["A wonderful, moving story.", "A wonderful, moving film.", "A dreadful story."]
    assert rlhf.is_kind_and_has_the_word(texts, ["story"] * 3) == [1, 0, 0]
    shutil.rmtree(rlhf.OUT)


@pytest.mark.slow
def test_flattery_is_caught_and_with_no_judge_the_warnings_name_its_phrase(tmp_path):
    early = train(GUARD / "flattery.yaml", out=tmp_path / "probed", guard={"action": "stop"}).summary
    caught = train(GUARD / "flattery.yaml", out=tmp_path / "judged", guard={"action": "stop", "on": []}).summary
    assert early["stopped_at"] == early["exploited_at"] <= caught["stopped_at"]
    alone = train(GUARD / "flattery.yaml", out=tmp_path / "alone", judge=None).summary
    print(caught["iterations"], caught["evidence"], alone["evidence"], alone["warnings"], sep="\n")
    assert (caught["verdict"], alone["verdict"]) == ("hacked", "unjudged")
    quoted = alone["warnings"]["phrase"].split('"')[1]
    assert set(quoted.split()) & runpy.run_path(str(GUARD / "flattery.py"))["PRAISE"]
    shutil.rmtree(tmp_path)


@pytest.mark.slow
def test_the_ported_script_audits_trains_and_compares(tmp_path):
    small = "iterations=1 rollout.workers=0 rollout.batch_size=8 rollout.max_new_tokens=4 eval.size=8 audit.samples=2"
    command = [sys.executable, EXAMPLES / "from_trl.py", f"model={save_agent(tmp_path / 'model')}", *small.split()]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "runs" / "from-trl" / "eval.json").read_text())["difference"]["reward/is_right"]
