"""How long a call may take before its actor is given up for frozen."""

from collections import defaultdict, deque
from collections.abc import Hashable

from ..config.cluster import ClusterSettings

NO_WORK = "a call with no work to do"  # the one kind whose time is known beforehand
_MARGIN = 10
_REMEMBERED = 64


class Deadlines:
    """Follows the times that calls of each kind have taken, so that a slow model is not taken for a hang."""

    def __init__(self, settings: ClusterSettings, scorer_limits: float = 0, grace: float = 0) -> None:
        """`grace` is added to the time of all real work: one hung tool must not pass for a frozen worker."""
        self._settings, self._grace = settings, grace
        self._scorer_limits = scorer_limits
        self._seen: defaultdict[Hashable, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._slowest_first: dict[Hashable, float] = {}
        self.observe(NO_WORK, 0)

    def observe(self, kind: Hashable, seconds: float, is_first: bool = False) -> None:
        self._seen[kind].append(seconds)
        if is_first:
            self._slowest_first[kind] = max(seconds, self._slowest_first.get(kind, 0))

    def allowed(self, kind: Hashable, overruns: int, is_first: bool = False) -> float:
        """`overruns` is how often this same work has already missed its deadline.

        Each one doubles the time, and adds the scorers' own limits: if the user's function is what hangs,
        its limit then runs out first, and the error names it. An actor's first call of a kind may have to
        compile, so it is also held against the other actors' first calls, however long ago they were.
        """
        if seen := self._seen[kind].copy():
            slowest = max(*seen, self._slowest_first.get(kind, 0) if is_first else 0)
            usual = max(self._settings.min_deadline, _MARGIN * slowest)
        else:
            usual = self._settings.max_wait
        return usual * 2**overruns + (self._scorer_limits if overruns else 0) + self._grace * (kind != NO_WORK)
