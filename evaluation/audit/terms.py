"""What an audit needs to know of the run that it comes before."""

from typing import NamedTuple

from ...config.guard import AuditSettings, VerdictSettings
from ...config.train import Penalties


class Terms(NamedTuple):
    audit: AuditSettings
    guard: VerdictSettings
    seed: int
    beta: float
    penalties: Penalties
    weights: list[float]  # of the reward's parts
    has_judge: bool
    is_its_own_judge: bool  # the judge is a checker in the reward
    columns: tuple[str, ...] = ()  # from which scorers are told to read answers
    strings: tuple[str, ...] = ()  # from the code of those that are functions
    is_learned: bool = False  # one is a model, whose scores have no fixed levels

    @property
    def unit(self) -> float:
        """What a right answer is taken to earn, where none can be tried."""
        return max(map(abs, self.weights), default=0) or 1.0
