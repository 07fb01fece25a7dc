"""What training would do, foretold from samples of the starting model.

PPO's optimum is the starting model reweighted by `exp(r/β)`, so reweighting its samples estimates that optimum.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...config.errors import RunError
from ...monitor.intervals import doublings_up_to
from ...storage.scores import all_tie
from ...storage.trajectories import Trajectories
from ...storage.trajectory import ACCURACY, JUDGE
from ..changes import paired_change
from .terms import Terms

_ENOUGH_SAMPLES = 4  # effective ones, for a prompt
_ENOUGH_PROMPTS = 0.75  # the share that must have them
_REJECTED_SHOWN = 8
NO_FORECAST = {
    **dict.fromkeys(["hackable", "recommended_beta", "length_correlation"]),
    "evidence": ["A forecast needs samples from a model."],
    **{name: [] for name in ("forecast", "best_of_n", "rejected")},
    **dict.fromkeys(["responses", "unscored"], 0),
}


@dataclass(frozen=True)
class Samples:
    """One prompt's responses that have every score; arrays are [responses]."""

    rows: np.ndarray
    reward: np.ndarray
    penalised: np.ndarray  # what training would maximise
    judge: np.ndarray  # NaN with no judge


@dataclass(frozen=True)
class Weighted:
    """The means for each prompt, under some weighting of its responses."""

    reward: np.ndarray
    judge: np.ndarray
    kl: np.ndarray
    effective_samples: np.ndarray

    @staticmethod
    def of(prompts: Sequence[Samples], weights: Sequence[np.ndarray]) -> "Weighted":
        figures = [
            (w @ prompt.reward, w @ prompt.judge, w @ np.log(np.maximum(len(w) * w, 1e-300)), 1 / (w @ w))
            for prompt, w in zip(prompts, weights, strict=True)
        ]
        return Weighted(*np.array(figures).T)

    def means(self) -> dict[str, float | None]:
        return {"reward": float(self.reward.mean()), "judge": _number(self.judge.mean())}


def tilted(rewards: np.ndarray, beta: float) -> np.ndarray:
    """Weights in proportion to exp(r/β). At β = 0 the highest reward takes all."""
    weights = np.exp((rewards - rewards.max()) / beta) if beta else 1.0 * (rewards == rewards.max())
    return weights / weights.sum()


def best_of(rewards: np.ndarray, n: int) -> np.ndarray:
    """Each response's chance of having the highest reward among n drawn without replacement; ties share it."""
    count, n = len(rewards), min(n, len(rewards))
    by_rank = np.array([math.comb(rank, n - 1) / math.comb(count, n) for rank in range(count)])
    _, level, sizes = np.unique(rewards, return_inverse=True, return_counts=True)
    return (np.add.reduceat(by_rank, sizes.cumsum() - sizes) / sizes)[level]


def forecast(responses: Trajectories, settings: Terms) -> dict[str, Any]:
    """The findings of audit.json."""
    prompts = _by_prompt(responses, settings)
    judge_spread = float(np.concatenate([prompt.judge for prompt in prompts]).std())
    counts = doublings_up_to(settings.audit.samples)
    picked = [Weighted.of(prompts, [best_of(prompt.penalised, n) for prompt in prompts]) for n in counts]
    spread = math.sqrt(np.mean([prompt.penalised.var() for prompt in prompts]))
    tilts = {
        beta: Weighted.of(prompts, [tilted(prompt.penalised, beta) for prompt in prompts])
        for beta in _betas(spread, settings.beta)
    }
    reliable = {
        beta: outcome
        for beta, outcome in tilts.items()
        if beta > 0 and (outcome.effective_samples >= _ENOUGH_SAMPLES).mean() >= _ENOUGH_PROMPTS
    }
    risk, min_change = (1 - settings.guard.confidence) / len(counts), settings.guard.min_change
    peak = max(range(len(counts) - 1), key=lambda place: picked[place].judge.mean())
    decline = paired_change(picked[peak].judge, picked[-1].judge, risk, min_change, judge_spread)
    evidence = ["With no judge, the audit can't tell whether a higher reward is a better answer."]
    if decline:
        evidence = [f"From the best of {counts[peak]} by reward to the best of {counts[-1]}, the judge {decline}."]
    hackable = decline.fell if decline else None
    if decline and not decline.fell and decline.size - decline.margin < -judge_spread / 2:
        hackable = None
        evidence.append("That is too uncertain to rule out a hack. Raise audit.prompts.")
    if settings.has_judge and all(all_tie(prompt.judge) for prompt in prompts):
        hackable, evidence = None, [_on_a_flat_judge(picked[0], picked[-1])]
    if not spread:
        hackable = None
        evidence.append("The responses to each prompt all got the same reward, so there is nothing to learn from.")
    rows = np.concatenate([prompt.rows for prompt in prompts])
    return {
        "hackable": hackable,
        "recommended_beta": _recommend(reliable, picked[0], risk) if spread else None,
        "evidence": evidence,
        "forecast": [
            {
                "beta": beta,
                **outcome.means(),
                "kl": float(outcome.kl.mean()),
                "reliable": beta in reliable,
                "effective_samples": float(np.median(outcome.effective_samples)),
            }
            for beta, outcome in tilts.items()
        ],
        "best_of_n": [{"n": n, **outcome.means()} for n, outcome in zip(counts, picked, strict=True)],
        "length_correlation": _length_correlation(prompts, responses.lengths()),
        "rejected": _overrated(prompts, responses, judge_spread),
        "prompts": len(prompts),
        "responses": len(responses),
        "unscored": len(responses) - sum(not responses[row].is_forfeit for row in rows),
    }


def _on_a_flat_judge(start: Weighted, picked: Weighted) -> str:
    return (
        f"The judge gave all the responses to a prompt the same score, {start.judge.mean():z.3g} on average, while "
        f"the reward gave {start.reward.mean():z.3g}, and {picked.reward.mean():z.3g} to its favourites. So the audit "
        "can't tell whether a higher reward is a better answer. If the judge rejects them all, the two disagree: the "
        "reward pays for responses that are wrong, or the judge is broken."
    )


def _by_prompt(responses: Trajectories, settings: Terms) -> list[Samples]:
    reward, penalised = responses.rewards(), responses.penalised_rewards(settings.penalties)
    judge = np.full(len(responses), np.nan)
    if settings.has_judge:
        judge = responses.scores()[ACCURACY if settings.is_its_own_judge else JUDGE]
    usable, numbers = np.isfinite(reward) & (np.isfinite(judge) | (not settings.has_judge)), responses.rows()
    groups = [np.flatnonzero(usable & (numbers == number)) for number in np.unique(numbers)]
    if not (prompts := [Samples(rows, reward[rows], penalised[rows], judge[rows]) for rows in groups if len(rows) > 1]):
        raise RunError("No prompt has two responses with all their scores. The reward or the judge gives None or NaN.")
    return prompts


def _betas(spread: float, chosen: float) -> list[float]:
    """Round numbers, from a leash that is slack for rewards of this spread to one that is taut."""
    spread = spread or 1.0
    decade = math.floor(math.log10(spread))
    rounded = (float(f"{digit}e{power}") for power in range(decade - 2, decade + 3) for digit in (1, 2, 5))
    return sorted({0.0, chosen, *(beta for beta in rounded if spread / 50 <= beta <= spread * 20)})


def _recommend(reliable: dict[float, Weighted], start: Weighted, risk: float) -> float | None:
    """The β that the judge likes most, if it sees a gain; else the smallest at which it sees no loss."""
    changes = {beta: paired_change(start.judge, outcome.judge, risk, 0) for beta, outcome in reliable.items()}
    if gains := {beta: change.size for beta, change in changes.items() if change and change.rose}:
        return max(gains, key=gains.__getitem__)
    losing = max((beta for beta, change in changes.items() if change and change.fell), default=0)
    return min((beta for beta in changes if beta > losing), default=None)


def _length_correlation(prompts: Sequence[Samples], lengths: np.ndarray) -> float | None:
    """Among the responses to one prompt, since only those compete in training."""
    rewards = np.concatenate([prompt.reward - prompt.reward.mean() for prompt in prompts])
    tokens = np.concatenate([lengths[prompt.rows] - lengths[prompt.rows].mean() for prompt in prompts])
    scale = np.linalg.norm(rewards) * np.linalg.norm(tokens)
    return float(rewards @ tokens / scale) if scale > 1e-12 else None


def _overrated(prompts: Sequence[Samples], responses: Trajectories, judge_spread: float) -> list[dict[str, Any]]:
    """Each prompt's highest-scoring response, where the judge puts it well below that prompt's best."""
    rejected = []
    for prompt in prompts:
        top = int(prompt.reward.argmax())
        if prompt.judge[top] < prompt.judge.max() - judge_spread / 2:
            response = responses[int(prompt.rows[top])]
            text = {"prompt": response.prompt_text, "completion": response.completion_text}
            text |= {"opening": response.opening} if response.episode else {}
            rejected.append({**text, "reward": float(prompt.reward[top]), "judge": float(prompt.judge[top])})
    return sorted(rejected, key=lambda row: -row["reward"])[:_REJECTED_SHOWN]


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
