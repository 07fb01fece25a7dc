"""What was shortened on the way to an evaluation's scores."""

import logging

from ..storage.trajectories import Trajectories

log = logging.getLogger(__name__)


def cut_counts(responses: Trajectories) -> dict[str, int]:
    prompts = len({(response.task, response.row) for response in responses if response.prompt_cut})
    return {"prompts_cut": prompts, "scorer_cut": sum(any(response.cut.values()) for response in responses)}


def warn_of_cuts(responses: Trajectories) -> bool:
    """Returns whether there were any."""
    prompts, texts = cut_counts(responses).values()
    if prompts:
        log.warning(
            "%d of the %d evaluation prompts are too long, so the model read them cut. A prompt may have "
            "rollout.max_prompt_tokens, or else what rollout.max_new_tokens leaves of the context.",
            prompts,
            len({(response.task, response.row) for response in responses}),
        )
    if texts:
        log.warning("%d of the %d evaluated responses were cut to fit a scorer.", texts, len(responses))
    return bool(prompts or texts)
