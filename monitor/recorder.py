"""Write down each iteration of a PPO run: trajectories, evaluations, metrics, curves and the summary."""

import logging
from dataclasses import asdict

import numpy as np

from ..config.train import TrainSettings
from ..data.run import Metrics
from ..data.run_folder import RunFolder
from ..data.trajectories import Trajectories
from ..data.updates import Update
from .curves import Curves
from .metrics import Evaluation, rollout_metrics, tagged, update_metrics
from .progress import ProgressReporter

log = logging.getLogger(__name__)

_SAMPLES_SHOWN = 8
_NOTICES = {
    "rollout/unscored": "%d responses got no score and were left out; rollout/unscored counts them.",
    "rollout/prompts_cut": "%d prompts were too long and lost their start; rollout/prompts_cut counts them.",
    "rollout/scorer_cut": "%d texts lost their start to fit a scorer; rollout/scorer_cut counts them.",
    "ppo/skipped_steps": "%d steps had gradients that were not finite; ppo/skipped_steps counts them.",
}


class Recorder:
    def __init__(self, folder: RunFolder, settings: TrainSettings, done: int) -> None:
        """Take up the record after iteration `done`, and drop whatever was written about later ones."""
        folder.rewind(done or -1)
        self._folder = folder
        self._beta = settings.kl.beta
        self._curves = Curves(folder.path / "tensorboard", keep_through=done or -1)
        self._progress = ProgressReporter(folder.path.name, settings.iterations)
        self._noticed: set[str] = set()
        files = folder.response_files("evaluations")
        self.evaluations = [Evaluation.of(iteration, Trajectories.read(file)) for iteration, file in files.items()]
        folder.update_summary(status="running", iterations=done, error=None, **self._evaluation_summary())

    def evaluation(self, iteration: int, responses: Trajectories) -> Metrics:
        self.evaluations.append(evaluation := Evaluation.of(iteration, responses))
        if "judge" in responses and (failed := np.isnan(responses.table["judge"].drop_null().to_numpy()).sum()):
            log.warning("Iteration %d: the judge failed on %d of %d responses.", iteration, failed, len(responses))
        self._folder.write_responses("evaluations", iteration, responses)
        self._curves.scalars(iteration, evaluation.metrics())
        self._curves.text(iteration, "eval/samples", _samples(responses))
        self._folder.update_summary(**self._evaluation_summary())
        return evaluation.metrics()

    def iteration(
        self,
        iteration: int,
        responses: Trajectories,
        update: Update | None,
        workers: int,
        seconds: dict[str, float],
        evaluated: Metrics,
    ) -> Metrics:
        metrics = rollout_metrics(iteration, responses, workers)
        if update:
            metrics |= update_metrics(update, on_policy=metrics["rollout/staleness"] == 0)
        metrics |= tagged("time", seconds)
        self._folder.write_responses("trajectories", iteration, responses.scored())
        self._curves.scalars(iteration, metrics)
        metrics = {"iteration": iteration, **metrics, **evaluated}
        self._folder.append_metrics(metrics)
        self._folder.update_summary(iterations=iteration)
        for tag in _NOTICES.keys() - self._noticed:
            if metrics.get(tag):
                log.warning("Iteration %d: " + _NOTICES[tag], iteration, metrics[tag])
                self._noticed.add(tag)
        self._progress.report(metrics)
        return metrics

    def _evaluation_summary(self) -> dict[str, object]:
        if not self.evaluations:
            return {"start": None, "end": None, "best": None}
        best = max(self.evaluations, key=self._merit)
        return {
            "start": asdict(self.evaluations[0]),
            "end": asdict(self.evaluations[-1]),
            "best": asdict(best),
        }

    def _merit(self, evaluation: Evaluation) -> tuple[float, float]:
        """The judge's score, or a checker's; and the training objective, where those are absent or tied."""
        judged = evaluation.accuracy if evaluation.judge is None else evaluation.judge
        objective = None if evaluation.reward is None else evaluation.reward - self._beta * (evaluation.kl or 0)
        return (
            -float("inf") if judged is None else judged,
            -float("inf") if objective is None else objective,
        )


def _samples(responses: Trajectories) -> str:
    rows = responses.table.slice(0, _SAMPLES_SHOWN).select(["prompt", "completion", "reward"]).to_pylist()
    return "\n\n".join(
        f"prompt:     {row['prompt']}\ncompletion: {row['completion']}\n"
        f"reward:     {'none' if row['reward'] is None else format(row['reward'], '.4g')}"
        for row in rows
    )
