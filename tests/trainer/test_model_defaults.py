"""The defaults that follow the model: the chat template, a response's length, and the learning rate."""

import logging

import pytest
import yaml
from transformers import AutoTokenizer

from kleash import api
from kleash.config.loading import load_settings
from kleash.config.sections import Memory
from kleash.learner.engine import EngineSpec
from kleash.models.compute import Compute
from kleash.models.text import PolicyTokenizer
from kleash.trainer.kinds import KINDS
from support.models import save_causal
from support.runs import changed, plan_of, shard_of, trajectories, weights_hash

TURNS = (
    "{% for m in messages %}{{ m.role | length }}:{{ m.content }}END\n{% endfor %}{{ '9:' * add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return save_causal(tmp_path_factory.mktemp("chat"), chat=True)


def with_template(folder, template):
    tokenizer = AutoTokenizer.from_pretrained(save_causal(folder, chat=True))
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def as_read(task, model, prompt, **changes):
    worker = plan_of(task, {"model": model, "prompts": [prompt], "eval.size": 0, **changes}).worker
    tokenizer = PolicyTokenizer(worker.model)
    return tokenizer.tokenizer.decode(tokenizer.prompt_ids(prompt)[0])


@pytest.mark.parametrize(
    ("template", "expected", "said"),
    [
        (TURNS.replace("END", "<e>"), "4:abc<e>\n9:", "is tuned to chat"),
        (TURNS.replace("END", " {{ eos_token if loop.last }}"), "4:abc <e>\n9:", "is tuned to chat"),
        (TURNS.replace("END", "").replace("{{ m.role", "<e>{{ m.role"), "<e>4:abc\n9:", "is tuned to chat"),
        (TURNS.replace("END", "hh"), "<s>abc", "looks like a base model"),
    ],
)
def test_plain_text_goes_through_the_template_of_a_model_that_stops_at_its_end_of_turn(
    task, tmp_path, caplog, template, expected, said
):
    caplog.set_level(logging.INFO, "kleash")
    assert as_read(task, with_template(tmp_path, template), "abc") == expected
    assert said in caplog.text


def test_text_that_has_the_markup_or_is_asked_to_stay_plain_goes_as_it_is(task, chat_model):
    assert as_read(task, chat_model, "4:abc<e>\n9:") == "<s>4:abc<e>\n9:"
    assert as_read(task, chat_model, "abc", chat=False) == "<s>abc"


def test_the_policy_reads_a_chat_and_the_reward_function_gets_text(task, chat_model, tmp_path):
    seen = []

    def reward(prompts, completions):
        seen.extend([*prompts, *completions])
        return [len(str(completion)) for completion in completions]

    run = api.train(task, model=chat_model, reward=reward, iterations=1, out=tmp_path / "auto")
    assert {type(value) for value in seen} == {str}
    assert run.summary["inputs"]["chat"]
    plan = plan_of(task, {"model": chat_model, "chat": True})
    as_chat = plan.worker.build(Compute()).run(shard_of(plan, 16))
    assert trajectories(run)["prompt_ids"].to_pylist() == as_chat.to_table()["prompt_ids"].to_pylist()


@pytest.mark.parametrize("command", [api.sft, api.dpo])
def test_sft_and_dpo_learn_in_the_form_that_rl_will_sample_in(chat_model, tmp_path, command):
    rows = [{"prompt": f"{n}:", "completion": "ab", "chosen": "ab", "rejected": "c"} for n in range(8)]
    runs = {
        chat: command(model=chat_model, data=rows, chat=chat, eval={"size": 0}, out=tmp_path / str(chat))
        for chat in ("auto", True, False)
    }
    auto, on, off = ((run.path / "model.safetensors").read_bytes() for run in runs.values())
    assert auto == on != off


def test_a_runs_model_is_prompted_as_it_was_trained(task, chat_model, tmp_path):
    run = api.sft(model=chat_model, data=[{"prompt": "a", "completion": "b"}], chat=False, out=tmp_path / "sft")
    assert as_read(task, run.path, "abc") == "<s>abc"


def test_a_dialogues_turns_go_through_the_template_too(task, chat_model, tmp_path):
    (tmp_path / "echo.py").write_text(
        "class Echo:\n    def reset(self): return 'a'\n    def step(self, text): return 'b', len(text), False\n"
    )
    environment = {"factory": f"{tmp_path}/echo.py:Echo", "mode": "dialogue"}
    settings = changed(task, {"model": chat_model, "environment": environment, "reward": [], "iterations": 1})
    settings = changed(settings, {"rollout.max_turns": 2, "eval.size": 0})
    auto, on = (api.train(settings, chat=chat, out=tmp_path / str(chat)) for chat in ("auto", True))
    assert weights_hash(auto) == weights_hash(on)


@pytest.mark.parametrize(
    ("context", "prompt", "changes", "expected"),
    [(1024, 40, {}, 256), (64, 40, {}, 24), (64, 200, {}, 8), (64, 200, {"rollout.max_prompt_tokens": 20}, 44)],
)
def test_a_response_may_have_256_tokens_or_what_the_context_leaves(task, tmp_path, context, prompt, changes, expected):
    model = save_causal(tmp_path, max_position_embeddings=context)
    settings = {"model": model, "prompts": ["b", "a" * prompt], "eval.size": 0, "rollout.max_new_tokens": "auto"}
    plan = plan_of(task, settings | changes).sized([], "cpu")
    assert plan.settings.rollout.max_new_tokens == plan.worker.limits.turn_tokens == expected


def test_what_auto_became_is_stored(task, tmp_path):
    given = {key: task[key] for key in ("model", "prompts", "reward")}
    run = api.train(given, iterations=1, rollout={"workers": 0, "batch_size": 2}, eval={"size": 0}, out=tmp_path / "a")
    stored = yaml.safe_load((run.path / "config.yaml").read_text())
    assert (stored["rollout"]["max_new_tokens"], run.metrics[0]["ppo/lr"]) == (58, 1e-5)


@pytest.mark.parametrize(
    ("command", "key", "rates"),
    [
        ("train", "ppo.lr", [1e-5, 2e-4]),
        ("sft", "lr", [5e-5, 5e-4]),
        ("reward", "lr", [5e-5, 5e-4]),
        ("dpo", "lr", [5e-6, 5e-5]),
    ],
)
def test_lora_gets_a_higher_learning_rate_unless_one_is_given(command, key, rates):
    def rate(changes):
        data = {"prompts": "p", "reward": "math"} if command == "train" else {"data": "d"}
        settings = load_settings(KINDS[command].schema(), {"model": "m", **data}, changes)
        return EngineSpec.of(settings, getattr(settings, "ppo", settings), Memory(), 1).optimization.lr

    assert [rate({}), rate({"lora.rank": 8})] == [rate({key: "auto"}), rate({"lora.rank": 8, key: "auto"})] == rates
    assert rate({"lora.rank": 8, key: "3e-6"}) == 3e-6


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (2, "auto")),
        ({"algorithm": "grpo"}, (1, "auto")),
        ({"algorithm": "reinforce_pp", "ppo.epochs": "auto"}, (1, "auto")),
        ({"algorithm": "grpo", "ppo.advantage": "gae"}, (2, "auto")),
        ({"algorithm": "grpo", "ppo.epochs": "3"}, (3, "auto")),
        ({"algorithm": "grpo", "format": 1}, (2, 1e-5)),
    ],
)
def test_with_no_critic_a_batch_gets_one_epoch(tmp_path, changes, expected):
    file = tmp_path / "run.yaml"
    file.write_text(yaml.safe_dump({"model": "m", "prompts": "p", "reward": "math", "lora.rank": 8} | changes))
    ppo = load_settings(KINDS["train"].schema(), file).ppo
    assert (ppo.epochs, ppo.lr) == expected


def test_the_choice_of_template_is_the_runs_when_it_is_resumed_or_its_prompts_had_the_markup(task, chat_model):
    settings = load_settings(KINDS["train"].schema(), task, {"model": chat_model})
    assert settings.job({"chat": False}).summary()["inputs"]["chat"] is False
    marked = {"model": chat_model, "prompts": ["4:abc<e>\n9:"], "eval.size": 0}
    assert plan_of(task, marked).inputs()["chat"] is True


def test_an_agents_turn_leaves_room_for_its_opening_and_for_further_turns(agent_task):
    limits = plan_of(agent_task, {"prompts": None, "rollout.max_new_tokens": "auto"}).worker.limits
    assert (limits.turn_tokens, limits.prompt_tokens) == (24, 72)
