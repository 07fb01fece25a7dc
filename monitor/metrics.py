"""Every tag that a PPO run logs. docs/metrics.md explains each one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean

import numpy as np

from ..storage.run import Metrics
from ..storage.trajectories import Batch, Trajectories, mean, numbers
from ..storage.trajectory import REWARD_PART, Ending, EpisodeDetails
from ..storage.updates import Update
from .intervals import means_by, problems_of


@dataclass(frozen=True)
class Means:
    """Means over the evaluation prompts, with the weights that `iteration` left."""

    iteration: int
    reward: float | None
    kl: float | None
    judge: float | None
    accuracy: float | None
    sampled_accuracy: float | None
    length: float | None

    @staticmethod
    def of(iteration: int, responses: Trajectories) -> "Means":
        return Means(iteration, **_means(by_problem(responses, measures(responses))))


def measures(responses: Trajectories) -> dict[str, np.ndarray]:
    """What `Means` holds, for each response of an evaluation; NaN where there is none."""
    return {
        "reward": responses.rewards(),
        "kl": numbers(response.kl for response in responses),
        "judge": numbers(response.judge for response in responses),
        "accuracy": numbers(response.greedy_accuracy for response in responses),
        "sampled_accuracy": numbers(response.accuracy for response in responses),
        "length": responses.lengths(),
    }


def by_problem(responses: Trajectories, scores: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    problems = problems_of(responses)
    return {name: means_by(problems, values) for name, values in scores.items()}


def evaluation_metrics(responses: Trajectories, weights: Mapping[str, float]) -> Metrics:
    tasks = {
        task: _means(by_problem(its, measures(its) | its.reward_parts())) for task, its in responses.by_task().items()
    }
    whole = {name: value for name, value in weighted_means(tasks, weights).items() if "/" not in name}
    return _with_tasks(tagged("eval", whole), {task: tagged("eval", means) for task, means in tasks.items()})


def weighted_means(
    tasks: Mapping[str, Mapping[str, float | None]], weights: Mapping[str, float]
) -> dict[str, float | None]:
    """Each over the tasks that have it."""
    means = {}
    for name in dict.fromkeys(name for figures in tasks.values() for name in figures):
        known = {task: value for task, figures in tasks.items() if (value := figures.get(name)) is not None}
        means[name] = fmean(known.values(), [weights[task] for task in known]) if known else None
    return means


def tag_of(task: str, tag: str) -> str:
    return f"tasks/{task}/{tag}" if task else tag


def metrics_of(task: str, metrics: Metrics) -> Metrics:
    """Under the tags that it would have alone."""
    return {
        tag.removeprefix(tag_of(task, "")): value for tag, value in metrics.items() if tag.startswith(tag_of(task, ""))
    }


def _with_tasks(whole: Metrics, tasks: Mapping[str, Metrics]) -> Metrics:
    return whole | {tag_of(task, tag): value for task, metrics in tasks.items() for tag, value in metrics.items()}


def mixed_rollout_metrics(iteration: int, tasks: Mapping[str, Batch], workers: int) -> Metrics:
    """A scorer or a tool belongs to its task, so the whole batch has no figures for those."""
    sampled, chosen, further = zip(*tasks.values(), strict=True)
    joined = Batch(Trajectories.join(sampled), Trajectories.join(chosen), None if None in further else sum(further))
    of_tasks = {task: rollout_metrics(iteration, batch, workers) for task, batch in tasks.items()}
    whole = {} if "" in tasks else rollout_metrics(iteration, joined, workers)
    return _with_tasks({tag: value for tag, value in whole.items() if tag.startswith(("rollout/", "time/"))}, of_tasks)


def tagged(prefix: str, values: Mapping[str, float | None]) -> Metrics:
    """A value that is missing or not finite is left out: JSON has no word for it, and a zero would lie."""
    return {f"{prefix}/{name}": value for name, value in values.items() if value is not None and math.isfinite(value)}


def rollout_metrics(iteration: int, batch: Batch, workers: int) -> Metrics:
    """Resampling picks responses by their scores, so the figures are those from before it."""
    responses, scored = batch.sampled, batch.sampled.scored()
    cuts = [any(response.cut.values()) for response in responses if response.cut]
    values = {
        "reward": mean(scored.rewards()),
        "reward_std": float(scored.rewards().std()) if scored.has_reward else None,
        "tied_groups": _share_of_tied_groups(batch.chosen.scored()),
        "resampled_prompts": batch.further_prompts,
        "kl": mean(response.kl for response in responses),
        "accuracy": mean(response.accuracy for response in responses),
        "length": mean(responses.lengths()),
        "finished": mean(response.finished for response in responses),
        "unscored": sum(response.is_unscored for response in responses),
        "prompts_cut": sum(response.prompt_cut for response in responses),
        "scorer_cut": sum(cuts) if cuts else None,
        "staleness": iteration - 1 - min(response.policy_version for response in responses),
        "workers": workers,
    }
    parts = {part.removeprefix(REWARD_PART): score for part, score in _means(responses.reward_parts()).items()}
    names = dict.fromkeys(name for response in responses for name in response.metrics)
    logged = {name: mean(response.metrics.get(name) for response in responses) for name in names}
    of_agent = _agent_metrics([response.episode for response in responses if response.episode])
    return tagged("rollout", values) | tagged("reward", parts) | tagged("scorer", logged) | of_agent


def _means(arrays: Mapping[str, np.ndarray]) -> dict[str, float | None]:
    return {name: mean(values) for name, values in arrays.items()}


def _agent_metrics(episodes: Sequence[EpisodeDetails]) -> Metrics:
    """Calls are means for an episode, and endings are shares of the episodes."""
    if not episodes:
        return {}
    restarts = [episode.restarts for episode in episodes if episode.restarts is not None]
    rollout = {
        "turns": mean(episode.turns for episode in episodes),
        "malformed_calls": mean(episode.malformed_calls for episode in episodes),
        "observations_cut": sum(episode.observations_cut for episode in episodes),
        "environment_restarts": sum(restarts) if restarts else None,
        **{f"ended/{why}": mean(episode.ending is why for episode in episodes) for why in Ending},
    }
    names = dict.fromkeys(name for episode in episodes for name in episode.calls)
    tools = {f"{name}/calls": mean(episode.calls.get(name) or 0 for episode in episodes) for name in names}
    tools |= {f"{name}/failures": mean(episode.failures.get(name) for episode in episodes) for name in names}
    seconds = {"tools": mean(episode.tool_seconds for episode in episodes)}
    return tagged("rollout", rollout) | tagged("tools", tools) | tagged("time", seconds)


def _share_of_tied_groups(scored: Trajectories) -> float | None:
    if not scored.has_reward or not any(response.sample for response in scored):
        return None
    return len(scored.tied_rows()) / len(np.unique(scored.rows()))


def update_metrics(update: Update, on_policy: bool) -> Metrics:
    applied = [asdict(step) for step in update.steps if step.applied]
    names = [name for name in applied[0] if name != "applied"] if applied else []
    values = {
        **{name: mean(step[name] for step in applied) for name in names},
        "logprob_gap": update.logprob_gap if on_policy else None,
        "truncated_fraction": update.truncated,
        "explained_variance": update.explained_variance,
        "lr": update.lr,
        "step_size": update.step_size,
        "outliers": len(update.outliers),
        "steps": len(applied),
        "skipped_steps": len(update.steps) - len(applied),
    }
    return tagged("ppo", values) | tagged("kl", {"beta": update.beta})
