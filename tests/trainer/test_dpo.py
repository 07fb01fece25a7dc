import math
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM

from kleash.api import InputError, RunError, dpo, report, resume
from kleash.config.sections import LoraSettings, Optimization
from kleash.data.layouts import Pair
from kleash.learner.dpo import DPO, DPOSpec
from kleash.learner.engine import EngineSpec
from kleash.models.compute import Compute
from kleash.models.source import find_model
from kleash.storage.run_folder import RunFolder
from support.learners import as_sides
from support.models import plain_log_probs, save_causal
from support.runs import curves, trajectories

ROWS = [{"prompt": f"b{n}:", "chosen": "aaa"[: 1 + n % 3], "rejected": "cd", "answer": f"{n}"} for n in range(200)]
TEMPLATE = "{% for turn in messages %}{{ turn.role[0] }}:{{ SHOWN }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{{ 'a:' * add_generation_prompt }}"


def likes_a(completions):
    return [text.count("a") for text in completions]


def dislikes_a(completions, prompts, answer):
    assert prompts == [f"b{number}:" for number in answer]
    return [-text.count("a") for text in completions]


@pytest.fixture
def settings(tiny):
    sizes = {"iterations": 6, "lr": 1e-2, "decay": "none", "eval": {"size": 32, "every": 3}, "learner": {"threads": 1}}
    return {"model": tiny, "data": ROWS, "device": "cpu", **sizes}


def weights(run):
    return (run.path / "model.safetensors").read_bytes()


def chat_encoder(folder, shown="turn.content"):
    folder = save_causal(folder, letters="abcdeu:")
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("SHOWN", shown))
    task = DPO(find_model(str(folder)), 64, 0.1, "sigmoid")
    return task.encoder(), task.model.tokenizer()


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


@pytest.mark.parametrize("loss", ["sigmoid", "ipo"])
def test_the_gradient_is_the_formulas_for_any_microbatch_and_chunk(tiny, loss):
    task, model = DPO(find_model(str(tiny)), 64, 0.3, loss), AutoModelForCausalLM.from_pretrained(tiny)
    pairs = [Pair("ab", "abc", "abdefg"), Pair("c", "cdddd", "ce"), Pair("ab", "abba", "abab")]
    sides = as_sides([sample for pair in pairs for sample in task.encoder()(pair)[0]])
    assert {side.completion[-1] for side in sides} == {task.model.tokenizer().eos_token_id}
    ratios = torch.stack(
        [plain_log_probs(model, side.prompt, side.completion).sum() - side.ref_logprob for side in sides]
    )
    margins = ratios[::2] - ratios[1::2]
    expected = (-(0.3 * margins).sigmoid().log() if loss == "sigmoid" else (margins - 1 / 0.6) ** 2).mean()
    expected.backward()
    for tokens, chunk in ((1024, 10**6), (1, 10**6), (20, 50)):
        learner = DPOSpec(EngineSpec(Optimization(lr=1e-5), LoraSettings(), 1, 0, tokens, False), task).build(Compute())
        object.__setattr__(learner.module.chunked_head, "chunk_logits", chunk)
        losses = [learner.evaluate(sides)["loss"], learner.measure(sides)["loss"]]
        assert losses == pytest.approx([expected.item()] * 2, rel=1e-4)
        found, wanted = ([weight.grad for weight in part.parameters()] for part in (learner.module.model, model))
        torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-4)


def test_in_a_side_of_several_turns_only_the_assistants_count(tmp_path):
    encode, tokenizer = chat_encoder(tmp_path)
    (chosen, rejected), _ = encode(Pair(turns("b"), turns("b", "c", "d", "ee"), turns("b", "cc")))
    end = tokenizer.eos_token
    assert tokenizer.decode([*chosen.prompt, *chosen.completion]) == f"u:b{end}a:c{end}u:d{end}a:ee{end}"
    assert [tokenizer.decode(side.actions) for side in (chosen, rejected)] == [f"c{end}ee{end}", f"cc{end}"]


def test_a_side_that_the_template_rewrites_or_that_has_no_reply_is_refused(tmp_path):
    encode, _ = chat_encoder(tmp_path, "turn.content if loop.last or turn.role == 'user' else ''")
    with pytest.raises(InputError, match="rewrites the earlier ones"):
        encode(Pair(turns("b"), turns("b", "c", "d", "ee"), turns("b", "cc")))
    with pytest.raises(InputError, match="no assistant text"):
        encode(Pair(turns("b"), turns("b") * 2, turns("b", "cc")))


def test_with_lora_it_starts_from_no_preference_learns_and_resumes_bit_for_bit(settings, tmp_path):
    settings |= {"lora": {"rank": 2}, "batch_size": 48}
    whole = dpo(settings, out=tmp_path / "whole")
    halves = resume(dpo(settings, out=tmp_path / "halves", iterations=2), iterations=6, data=ROWS)
    assert (whole.metrics[0]["dpo/loss"], whole.summary["start"]["loss"]) == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert (whole.summary["start"]["pairwise_accuracy"], whole.summary["end"]["pairwise_accuracy"]) == (0.5, 1)
    assert weights(whole) == weights(halves) and (whole.path / "adapter").is_dir()
    with pytest.raises(InputError, match=r"whole holds no PPO run .* A DPO run has a report only with"):
        report(whole, halves)


def test_with_scorers_it_gets_ppos_verdict_and_a_failed_judge_costs_no_step(settings, tmp_path):
    scorers = {"reward": likes_a, "judge": dislikes_a, "rollout": {"max_new_tokens": 4, "threads": 1}}
    run = dpo(settings, out=tmp_path / "judged", **scorers)
    summary = run.summary
    assert (summary["verdict"], summary["held_out"], summary["best"]["iteration"]) == ("hacked", True, 0)
    assert all({"loss", "reward", "kl"} <= summary[end].keys() for end in ("start", "end"))
    assert "hacked" in report(run).read_text() and (run.path / "best" / "config.json").exists()
    assert weights(run) == weights(dpo(settings, out=tmp_path / "plain"))

    def fails_later(completions, prompts, answer, trainer_state):
        assert is_mended or not trainer_state.global_step
        return dislikes_a(completions, prompts, answer)

    is_mended, scorers = False, scorers | {"judge": fails_later}
    with pytest.raises(RunError, match="fails_later"):
        dpo(settings, out=tmp_path / "failed", **scorers)
    is_mended = True
    resumed = resume(tmp_path / "failed", data=ROWS, **scorers)
    assert (weights(resumed), resumed.metrics, curves(resumed.path)) == (weights(run), run.metrics, curves(run.path))
    assert all(resumed.summary[key] == summary[key] for key in ("evidence", "start", "end", "best"))


def test_a_judge_alone_can_stop_it(settings, tmp_path):
    run = dpo(settings, out=tmp_path, judge=dislikes_a, guard={"action": "stop"}, rollout={"max_new_tokens": 4})
    assert (run.summary["status"], run.summary["verdict"], run.summary["iterations"]) == ("stopped", "degraded", 3)
    assert "reward" not in trajectories(run, "evaluations").column_names


@pytest.mark.parametrize("fault", ["interrupt", "pin"])
def test_an_interruption_or_a_fault_after_sampling_changes_no_result(settings, tmp_path, monkeypatch, fault):
    scorers = {"reward": likes_a, "rollout": {"max_new_tokens": 4, "threads": 1}}
    calm, pin = dpo(settings, out=tmp_path / "calm", **scorers), RunFolder.pin

    def interrupts(metrics):
        if fault == "interrupt" and metrics["iteration"] == 2:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, ZeroDivisionError)):
        patch.setattr(
            RunFolder, "pin", lambda folder, iteration, chunks: 1 / (iteration != 3) and pin(folder, iteration, chunks)
        )
        dpo(settings, out=tmp_path / "struck", callbacks=[interrupts], **scorers)
    run = resume(tmp_path / "struck", data=ROWS, **scorers)
    assert (weights(run), run.metrics, curves(run.path)) == (weights(calm), calm.metrics, curves(calm.path))
    assert all(run.summary[key] == calm.summary[key] for key in ("evidence", "start", "end", "best"))
