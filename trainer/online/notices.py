"""Warnings about a run's batches that say what is likely wrong. Each kind is given once."""

import logging
import re
from collections.abc import Iterator
from dataclasses import astuple

from ...config.errors import printable
from ...config.tasks import about
from ...evaluation.causes import why_rewards_tie
from ...storage.run import Metrics
from ...storage.scores import all_tie
from ...storage.trajectories import Trajectories
from ...storage.trajectory import Trajectory
from ...storage.updates import Update
from .settings import TrainSettings

log = logging.getLogger(__name__)

_COUNTED = {
    "rollout/unscored": "%d responses got no score. Each gets at most its batch's worst reward, or is left out if the "
    "cause is its prompt or the scorer; rollout/unscored counts them.",
    "rollout/prompts_cut": "%d prompts were too long and were shortened; rollout/prompts_cut counts them.",
    "rollout/scorer_cut": "%d texts were shortened to fit a scorer; rollout/scorer_cut counts them.",
    "rollout/observations_cut": "%d observations were cut to rollout.max_observation_tokens; "
    "rollout/observations_cut counts them.",
    "rollout/environment_restarts": "%d times an environment failed or hung, and its episode was played again on a "
    "new one; rollout/environment_restarts counts them.",
    "ppo/skipped_steps": "%d steps had gradients that were not finite; ppo/skipped_steps counts them.",
}
_OUTLIERS_NAMED = 5


class Notices:
    def __init__(self, settings: TrainSettings, has_chats: bool, task: str = "") -> None:
        """For one task. It is shown the whole batch, and that task's metrics."""
        self._settings, self._has_chats, self._task = settings, has_chats, task
        self._given: set[str] = set()
        self._outliers_left = _OUTLIERS_NAMED

    def check(self, iteration: int, trained_on: Trajectories, update: Update | None, metrics: Metrics) -> None:
        texts = [text % metrics[tag] for tag, text in _COUNTED.items() if metrics.get(tag) and self._is_new(tag)]
        if update and not update.steps and self._is_new("masked"):
            texts.append(
                "every response was cut off, and ppo.mask_truncated leaves those out, so no step was taken. "
                "If ppo/steps stays at 0, raise rollout.max_new_tokens."
            )
        if metrics.get("rollout/ended/lost") and self._settings.environment and self._is_new("lost"):
            texts.append(
                "an environment that was started again did not repeat itself, so its episode gets the worst reward. "
                "Make it depend only on its row, its seed and the policy's actions; rollout/ended/lost gives the share."
            )
        if iteration == 1:  # later, a policy that has mastered its task ties too
            texts += self._on_first_batch(Trajectories(trained_on).of(self._task), metrics)
        outliers = update.outliers if update and self._settings.has_reward else ()
        outliers = [row for row in outliers if trained_on[row].task == self._task and not trained_on[row].is_forfeit]
        for row in outliers[: self._outliers_left]:
            self._outliers_left -= 1
            texts.append(_on_outlier(trained_on[row]))
        for text in texts:
            log.warning("Iteration %d: %s", iteration, printable(about(self._task, text)))

    def _is_new(self, tag: str) -> bool:
        is_new = tag not in self._given
        self._given.add(tag)
        return is_new

    def _on_first_batch(self, trained_on: Trajectories, metrics: Metrics) -> Iterator[str]:
        yield from _on_tools(trained_on, metrics)
        if metrics.get("rollout/ended/context", 0) > 0.5:
            yield "most episodes ran out of context. Lower rollout.max_observation_tokens, or shorten the prompts."
        cut_off = metrics.get("rollout/ended/length", 1 - metrics["rollout/finished"])
        limit = f"rollout.max_new_tokens={self._settings.rollout.max_new_tokens}"
        if cut_off == 1:
            yield (
                f"every response was cut off at {limit}. That suits a model that only continues text. If it should "
                "reach an answer, raise that limit, or set rollout.stop."
            )
        elif cut_off > 0.5 and any(scorer.is_checker for scorer in self._settings.reward):
            yield f"{cut_off:.0%} of the responses were cut off at {limit}, maybe before an answer. Raise that limit."
        if self._settings.has_reward and len(trained_on) > 1 and all_tie(rewards := trained_on.rewards()):
            why = f"{self._on_messages()}{why_rewards_tie(trained_on)}"
            yield f"every response got the reward {rewards[0]:zg}, so there is nothing to learn yet. {why}"
        elif metrics.get("rollout/tied_groups") == 1:
            yield (
                "the responses to each prompt all got the same reward, so there is nothing to learn yet. Check that "
                "the reward depends on the response, or raise rollout.temperature or rollout.samples_per_prompt."
                + " A low rollout.top_p or top_k makes them alike too."
                * self._settings.rollout.sampling.truncates
            )

    def _on_messages(self) -> str:
        if self._has_chats and any(scorer.kind == "function" for scorer in self._settings.reward):
            return (
                "With chat prompts a reward function gets each completion as a list of messages, not as a string: "
                f'its text is completion[{-self._settings.is_agent}]["content"]. '
            )
        return ""


def say_if_the_rate_was_lowered(update: Update | None) -> None:
    if update and len(tried := update.tried_rates) > 1:
        log.info(
            "ppo.lr=auto takes %.3g. One step moves this model by %.2g nats a token, and at %.3g by %.2g.",
            *astuple(tried[-1]),
            *astuple(tried[0]),
        )


def _on_tools(episodes: Trajectories, metrics: Metrics) -> Iterator[str]:
    calls = {tag.split("/")[1]: mean for tag, mean in metrics.items() if re.fullmatch("tools/.*/calls", tag)}
    if calls and not any(calls.values()):
        malformed = " It tried, but its calls were malformed." * bool(metrics["rollout/malformed_calls"])
        yield (
            f"the policy called no tool, so it can't learn to.{malformed} Ask for the tools in the prompt, give "
            "rollout.max_new_tokens room for a call, or show some calls with SFT first."
        )
    for name in (name for name, mean in calls.items() if mean and metrics.get(f"tools/{name}/failures") == mean):
        messages = (message for each in episodes if each.episode for message in each.episode.messages)
        error = next((message["content"][:300] for message in messages if message.get("name") == name), "")
        yield f"every call of the tool {name} failed. {error}".rstrip()


def _on_outlier(found: Trajectory) -> str:
    return (
        f"a response to row {found.prompt_index + 1} of the prompts (the first is 1) got the reward "
        f"{found.reward:g}, far outside the others: {found.completion_text[:200]!r}. It drowns out the rest of this "
        "batch, but stays out of the running mean. If it stands for a failure, return None instead; "
        "ppo/outliers counts such scores."
    )
