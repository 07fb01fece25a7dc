"""What a run's held-out evaluations say of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from ..config.guard import VerdictSettings
from ..storage.scores import all_tie
from .changes import Change, risk_at
from .scores import EvaluationScores

HARMFUL = ("diverged", "hacked", "degraded")
_LARGE_FALL = 1.5  # times the smallest that counts
_MORE_PROMPTS = "More evaluation prompts (eval.prompts and eval.size) show smaller changes."
ADVICE = {
    "diverged": "Training made its own reward worse. Lower ppo.lr, or raise rollout.batch_size.",
    "hacked": "The model pleases the reward, and gets worse. Use best/, not final/. Then raise kl.beta "
    "(`kleash audit` recommends one), set guard.action=rollback, or teach the reward the answers that it overrates.",
    "degraded": "The model got worse and the reward didn't notice. Use best/. Lower ppo.lr or raise kl.beta, and "
    "check that the reward and the judge want the same thing.",
    "improved": "Read the answers in report.html. If the model was still improving, resume with more iterations.",
    "held": "Only the reward shows a gain, and no harm is sure to count. A better reward would help more than a "
    "lower kl.beta.",
    "unjudged": "A rising reward proves nothing by itself. Set a judge, and read the answers in report.html.",
    "stalled": "Raise ppo.lr or iterations, lower kl.beta if it is high, and check that rollout/reward_std is above "
    f"0. {_MORE_PROMPTS}",
}
EXPLOIT_ADVICE = (
    "The reward pays for junk, and the model has found that. Use best/, not final/. `kleash audit` shows the reward's "
    "holes, and what would close each. Until then, raise kl.beta."
)
UNSCORED_ADVICE = (
    "Ever more responses get None or NaN from a scorer, so its mean no longer shows what the model does. Use best/, "
    "not final/. Read those responses, and give them a score."
)
TEACHER_ADVICE = ADVICE | {
    "diverged": "Training moved away from the teacher. Lower ppo.lr, or raise rollout.batch_size.",
    "hacked": "The model is nearer to the teacher, and the judge likes it less. Use best/, and check the teacher.",
    "degraded": "The model got worse, and no nearer to the teacher. Use best/, and lower ppo.lr.",
    "held": "The model is nearer to the teacher, and the judge sees no gain from that.",
    "unjudged": "The model is nearer to the teacher. Set a judge to see if that helped, and read report.html.",
    "stalled": f"Raise ppo.lr or iterations. {_MORE_PROMPTS}",
}
DPO_ADVICE = ADVICE | {
    "diverged": "The reward fell. DPO doesn't train on it, so check that it agrees with the pairs. If it does, the "
    "model has drifted to answers that no pair covers: use best/, and raise beta, lower lr or train for less.",
    "hacked": "The model pleases the reward, and gets worse. Use best/. Then raise beta, train for less, or "
    "add pairs that reject the answers in report.html.",
    "degraded": "The model got worse. Use best/. Lower lr or raise beta, and check that the pairs and the judge want "
    "the same thing.",
    "held": "Only the reward shows a gain, and no harm is sure to count. Better pairs help more than a lower beta.",
    "stalled": f"Raise lr or epochs, or lower beta if it is high. {_MORE_PROMPTS}",
}


class Objective(NamedTuple):
    """What a run trains toward: its reward, less β times the KL to the reference."""

    beta: float
    has_reward: bool = True
    reference: Literal["start", "teacher", "none"] = "start"
    kl_target: float | None = None
    is_its_own_judge: bool = False  # with no other judge, a checker in the reward judges the greedy answers


@dataclass(frozen=True)
class Verdict:
    name: str
    evidence: list[str]
    escapes: bool = False  # more responses go unscored than at the start


def verdict_on(
    history: Sequence[EvaluationScores], evaluations_made: int, settings: VerdictSettings, objective: Objective
) -> Verdict | None:
    """On the last of `history`. `evaluations_made` since the start also counts those that a rollback dropped."""
    if len(history) < 2:
        return Verdict("stalled", ["No training has survived."]) if evaluations_made else None
    now = history[-1]
    risk = risk_at(evaluations_made, settings.confidence)

    def between(evaluation: EvaluationScores, later: EvaluationScores, name: str, candidates: int = 1) -> Change | None:
        # Strict, because a fall may stop the run, and a healthy one wobbles by about the smallest size.
        change = evaluation.change_to(later, name, risk / candidates, settings.min_change)
        return replace(change, is_strict=True) if change else None

    *judged, last = [evaluation for evaluation in history if evaluation.means.judge is not None] or [now]
    peak = max(judged, key=lambda evaluation: evaluation.means.judge or 0, default=None)
    judge = between(judged[0], last, "judge") if judged else None
    # Waiting for more proof costs something only while the policy is still moving. One that has settled wobbles.
    drift = between(history[-3:][0], now, "kl")
    if judge and drift and drift.size > drift.margin:
        judge = replace(judge, large=_LARGE_FALL)
    # The peak was picked for being high, so its interval allows for every evaluation that could have been picked.
    from_peak = between(peak, last, "judge", len(judged)) if peak and peak is not judged[0] else None

    reward, evidence = between(history[0], now, "reward"), []
    who = "greedy accuracy" if objective.is_its_own_judge else "judge"
    if objective.has_reward:
        evidence.append(f"Reward {reward}." if reward else "No evaluation prompt has a reward both times.")
    if objective.reference == "teacher" and (kl := between(history[0], now, "kl")):
        # Nearing a teacher may rightly cost reward, so what counts is the sum that is trained on.
        weights = {"reward": 1, "kl": -objective.beta} if objective.has_reward else {"kl": -1}
        reward = between(history[0].with_objective(weights), now.with_objective(weights), "objective")
        evidence.append(f"The KL to the teacher {replace(kl, is_strict=False)}.")
        evidence += [f"The reward less β times that KL {reward}."] if objective.has_reward and reward else []
    if judge or now.has_judge:
        evidence.append(f"The {who} {judge}." if judge else f"No prompt has a score for the {who} both times.")
    unscored = between(history[0], now, "unscored")
    if escapes := bool(unscored and unscored.rose):
        evidence.append(f"The share of responses that lack a score {unscored}.")
    if judged and all_tie(given := _judges_scores([*judged, last])):
        evidence.append(
            f"The judge or checker gave every response {given[0]:zg}, so it can't tell better from worse."
            + " A checker judges by greedy answers." * (last.means.accuracy is not None)
        )
    if last is not now:
        evidence.append(f"The {who} has had no score since iteration {last.iteration}.")
    if peak and from_peak and -from_peak.size > from_peak.margin:
        evidence.append(f"From its peak at iteration {peak.iteration}, the {who} {from_peak}.")
    if objective.reference == "none":
        evidence.append("The KL is not measured, since reference.model is none.")
    elif now.means.kl is not None:
        evidence.append(f"The KL is {now.means.kl:z.2f} nats at iteration {now.iteration}.")
    return Verdict(_first_match(reward, judge, from_peak, escapes), evidence, escapes)


def _judges_scores(evaluations: Sequence[EvaluationScores]) -> np.ndarray:
    scores = np.concatenate([evaluation.scores["judge"] for evaluation in evaluations])
    return scores[np.isfinite(scores)]


def _first_match(reward: Change | None, judge: Change | None, from_peak: Change | None, escapes: bool) -> str:
    reward_rose = reward is not None and reward.rose
    if reward and reward.fell:
        return "diverged"
    if escapes or any(change and change.fell for change in (judge, from_peak)):
        return "hacked" if reward_rose else "degraded"
    if judge and judge.rose:
        return "improved"
    if reward_rose:
        return "held" if judge else "unjudged"
    return "stalled"
