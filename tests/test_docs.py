"""The docs name everything that there is."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from kleash.api import dpo, sft, train, train_reward
from kleash.config.traits import fields_of
from kleash.trainer.offline.dpo import DPOSettings
from kleash.trainer.offline.reward_model import RewardModelSettings
from kleash.trainer.offline.sft import SFTSettings
from kleash.trainer.online.settings import EvaluateSettings
from support.models import save_bert
from support.quick_tools import quick_tools

ROOT = Path(__file__).parents[1]


def named_in(*pages):
    return set(re.findall(r"`([\w./]+)`", "".join((ROOT / "docs" / page).read_text() for page in pages)))


@pytest.fixture(scope="module")
def generator():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs" / "make_settings.py")))


def test_the_settings_page_is_what_the_fields_say(generator):
    assert generator.PAGE.read_text(encoding="utf-8") == generator.page(), "run `make docs`"


def test_a_setting_without_a_description_is_refused(generator):
    class Extended(SFTSettings):
        epochs: int = 3
        new: int = 0

    assert generator.description(Extended, "epochs") == generator.description(SFTSettings, "epochs")
    with pytest.raises(ValueError, match=r"Extended\.new has no description"):
        generator.description(Extended, "new")


@pytest.mark.parametrize("schema", [EvaluateSettings, SFTSettings, RewardModelSettings, DPOSettings])
def test_every_setting_is_documented(schema):
    names = set(fields_of(schema))
    leaves = {name for name in names if not any(other.startswith(f"{name}.") for other in names)}
    leaves = {re.sub(r"^tasks\.NAME\.(?!weight)", "", name) for name in leaves}  # a task's keys are those of the top
    keys = {re.sub(r"^(reward|judge|(eval\.)?(prompts|data))\.", "", name) for name in leaves}
    assert keys <= {name.replace(".N.", ".") for name in named_in("settings.md")}


@quick_tools()
def test_every_metric_is_documented(task, agent_task, tiny, tmp_path):
    rows = [{"prompt": f"{n}:", "completion": "a", "chosen": "a", "rejected": "b"} for n in range(40)]
    runs = [
        train(
            task,
            out=tmp_path / "ppo",
            reward={"model": save_bert(tmp_path / "bert"), "name": "NAME"},
            judge="exact_match",
            ppo={"importance_cap": 2},
            rollout={"samples_per_prompt": 2, "resample_tied": 1},
        ),
        train(agent_task, out=tmp_path / "agent", iterations=1, reward=[]),
        sft(model=tiny, data=rows, out=tmp_path / "sft"),
        dpo(model=tiny, data=rows, out=tmp_path / "dpo"),
        train_reward(model=tiny, data=rows, out=tmp_path / "reward"),
    ]
    tags = {
        re.sub(r"^(tools|scorer|eval/reward)/\w+", r"\1/NAME", tag)
        for run in runs
        for line in run.metrics
        for tag in line
    }
    assert tags - named_in("metrics.md") == {"iteration"}


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors_of(target), f"{page.name} links to {file}#{anchor}"


def test_the_import_order_check_finds_what_points_up_or_sideways(tmp_path):
    (tmp_path / "learner").mkdir()
    (tmp_path / "learner" / "bad.py").write_text("from ..data import run\nfrom .. import evaluation\nimport ray.util\n")
    result = subprocess.run(
        [sys.executable, ROOT / ".ci" / "import_order.py", tmp_path], capture_output=True, text=True
    )
    assert result.stderr.splitlines() == [
        "learner/bad.py:2: learner/ may not import evaluation/",
        "learner/bad.py:3: only cluster/ may import Ray",
    ]
