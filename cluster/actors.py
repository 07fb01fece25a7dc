"""The driver's hold on one actor: place it, set it up, call it with a deadline, end it."""

import time
from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..config.errors import InputError, KleashError, RunError, first_line
from ..config.versions import versions
from ..data.files import Piece
from ..models.compute import Compute
from .connection import Cluster
from .deadlines import NO_WORK, Deadlines
from .host import Host, WeightsLostError
from .protocols import LearnerLostError, Member

POLL_SECONDS = 0.2
# glibc would hand each large tensor back to the system, and fault its pages in again for the next one.
_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36), "THP_MEM_ALLOC_ENABLE": "1"}
_HostActor: Any = ray.remote(Host)


class ActorLostError(Exception):
    """A fault of the infrastructure: the actor died, froze or was cut off. The work can be done elsewhere."""

    def __init__(self, message: str, overran: bool = False) -> None:
        super().__init__(message)
        self.overran = overran


class AbandonedError(Exception):
    """The driver no longer wants what this thread was waiting for."""


@dataclass(frozen=True)
class Role:
    name: str
    spec: Any  # has `bundles`, and `build(compute)`
    compute: Compute
    threads: int
    cpus: float
    gpus: float
    deadlines: Deadlines
    cluster: Cluster


class Actor:
    def __init__(self, role: Role, node_id: str | None, is_abandoned: Callable[[], bool] = lambda: False) -> None:
        """`node_id` is a wish. With no room there, Ray places the actor elsewhere, or keeps it pending."""
        self.role = role
        self.node_id = node_id
        self.member = Member(role.name, "pending")
        self._is_abandoned = is_abandoned
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(role.threads))
        self._handle = _HostActor.options(
            num_cpus=role.cpus,
            num_gpus=role.gpus,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, True, _spill_on_unavailable=True)
            if node_id
            else "SPREAD",
            runtime_env={"env_vars": {**_ALLOCATOR, **threads, **role.cluster.actor_environment}},
        ).remote()
        self._identity = self._handle.identify.remote()

    def __str__(self) -> str:
        where = f" (pid {self.member.pid} on {self.member.node})" if self.member.pid else ""
        return f"{self.role.name}{where}"

    def is_placed(self, within: float) -> bool:
        if self.member.state != "pending":
            return True
        if not self._is_ready(self._identity, lambda: within):
            return False
        identity = self._get(self._identity)
        self.node_id = identity["node_id"]
        self.member = Member(self.role.name, "starting", identity["pid"], identity["node"])
        for package, ours in versions().items():
            if (theirs := identity["versions"].get(package)) != ours:
                raise InputError(
                    f"The node {identity['node']} has {package} {theirs}, and the driver has {ours}. "
                    "Install the same versions on every node."
                )
        return True

    def set_up(self, overruns: int = 0) -> None:
        """Send the files that its node lacks, and load the models."""
        for bundle in {bundle.digest: bundle for bundle in self.role.spec.bundles}.values():
            if not self.call("has", bundle, kind="looking for files", overruns=overruns):
                for piece in bundle.pieces():
                    self.call("receive", bundle, piece, kind="receiving files", overruns=overruns)
                self.call("receive", bundle, None, kind="checking files", overruns=overruns)
        self.call("build", self.role.spec, self.role.compute, self.role.threads, kind="loading", overruns=overruns)
        self.member = Member(self.role.name, "ready", self.member.pid, self.member.node)

    def call(self, method: str, *arguments: Any, kind: str, overruns: int = 0) -> Any:
        """`kind` names the work in messages, and groups calls that take about equally long."""
        return self._get(self.call_for_reference(method, *arguments, kind=kind, overruns=overruns))

    def call_for_reference(self, method: str, *arguments: Any, kind: str, overruns: int = 0) -> ray.ObjectRef:
        """Wait for the call to end, and leave its result in the object store."""
        start, deadlines = time.monotonic(), self.role.deadlines
        reference = getattr(self._handle, method).remote(*arguments)
        if not self._is_ready(reference, lambda: deadlines.allowed(kind, overruns)):
            raise ActorLostError(f"{self} gave no answer in {time.monotonic() - start:.0f} s ({kind}).", overran=True)
        deadlines.observe(kind, time.monotonic() - start)
        return reference

    def stream(self, method: str, overruns: int) -> Iterator[Piece]:
        self.call("open_stream", method, kind=NO_WORK, overruns=overruns)
        while piece := self.call("next_piece", kind=method, overruns=overruns):
            yield piece

    def end(self) -> None:
        ray.kill(self._handle)

    def _is_ready(self, reference: ray.ObjectRef, allowed: Callable[[], float]) -> bool:
        """`allowed` is asked again and again: another actor may meanwhile show how long such a call takes."""
        start = time.monotonic()
        while not ray.wait([reference], timeout=POLL_SECONDS, fetch_local=False)[0]:
            if self._is_abandoned():
                raise AbandonedError
            if time.monotonic() - start > allowed():
                return False
        return True

    def _get(self, reference: ray.ObjectRef) -> Any:
        try:
            return ray.get(reference, timeout=self.role.deadlines.allowed("transfer", 0))
        except RayTaskError as error:
            if isinstance(error.cause, KleashError):
                raise error.cause from None
            if isinstance(error.cause, WeightsLostError):
                raise LearnerLostError("the node that held its weights is gone.") from None
            if not isinstance(error.cause, RayError):
                raise RunError(f"The {self} failed:\n{error.traceback_str.strip()}") from None
            raise ActorLostError(f"{self} lost its input ({first_line(error.cause)}).") from None
        except RayError as error:
            raise ActorLostError(f"{self} died ({_cause(error)}).") from None


def _cause(error: RayError) -> str:
    text = str(error)
    if "ModuleNotFoundError" in text:
        return "its node can't import kleash: install the same version there"
    if "node" in text and ("died" in text or "dead" in text) and "Worker exit" not in text:
        return "its node is gone"
    return "out of memory" if "low on memory" in text else "its process ended"


def emptiest_node(role: Role, others: list[Actor], avoided: Container[str | None] = ()) -> str | None:
    """Spreads actors over the nodes in proportion to their cores, so that a new node gets the next one."""
    load = Counter(actor.node_id for actor in others)
    nodes = [node for node in role.cluster.nodes() if node.cores and node.gpus >= role.gpus]
    return (
        min(nodes, key=lambda node: (node.id in avoided, load[node.id] / node.cores, -node.cores)).id if nodes else None
    )
