"""Why every response got the same reward, as far as the responses themselves show it."""

from ..rewards.checkers import MISFORMED
from ..storage.trajectories import Trajectories, mean

_SHOWN = 200  # characters


def why_rewards_tie(responses: Trajectories) -> str:
    """The cause that most of them show, with what to do about it."""
    example = f"One is {responses[0].reply[-_SHOWN:]!r}."
    if (mean(response.accuracy for response in responses) or 0) == 1:
        return "Every answer is right already. Give it harder prompts."
    if errors := [each.episode.error for each in responses if each.episode and each.episode.error]:
        cause = errors[0].rpartition("\n")[2]
        return f"The agent gave no result in {len(errors) / len(responses):.0%} of the episodes. One cause: {cause}"
    if (share := mean(response.is_forfeit for response in responses) or 0) > 0:
        return f"{share:.0%} went unscored. They count as the worst of the others, which all got one score."
    if (share := mean(response.finished and not response.reply.strip() for response in responses) or 0) > 0.5:
        return f"{share:.0%} are empty. Check rollout.stop, and whether the model needs its template (chat=true)."
    if (share := mean(not response.finished for response in responses) or 0) > 0.5:
        limit = "rollout.max_new_tokens" + " or rollout.max_turns" * bool(responses[0].episode)
        return f"{share:.0%} were cut off, perhaps before an answer. Raise {limit}. {example}"
    shares = (value for each in responses for name, value in each.metrics.items() if name.endswith(f"/{MISFORMED}"))
    if (share := mean(shares) or 0) > 0.5:
        return f"{share:.0%} give no answer in the form that the checker reads. Ask for that in the prompt. {example}"
    return (
        f"{example} Check that the reward reads answers in that form. If it does, the task is too hard or too easy: "
        "change the prompts, or for rare successes use a larger batch or SFT."
    )
