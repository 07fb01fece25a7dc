"""Join a running Ray, or start a private one, and say which."""

import logging
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray
from ray._private import ray_constants
from ray._private.utils import read_ray_address
from ray._raylet import AuthenticationTokenLoader  # pyright: ignore[reportAttributeAccessIssue]
from ray.exceptions import AuthenticationError
from ray.util.client import ray as ray_client

from ..config.cluster import NO_RAY_CLIENT, address_problem
from ..config.errors import InputError, first_line
from .nodes import Cluster
from .private_ray import LOOPBACK_ONLY, NO_OUTSIDE_CONTACT, private_ray
from .signals import signal_handlers_restored

log = logging.getLogger(__name__)

_connected: list[Cluster] = []  # so that a job of several runs starts Ray once


@contextmanager
def connect(address: str) -> Iterator[Cluster]:
    """`address` is auto, local or HOST:PORT."""
    if _connected:
        yield _connected[0]
        return
    if ray_client.is_connected():
        raise InputError(f"This program has called ray.init() with a ray:// address, but {NO_RAY_CLIENT}.")
    if ray.is_initialized():
        if address != "auto":
            raise InputError(f"cluster.address={address}, but this program has already called ray.init().")
        log.info("Using the Ray that this program is connected to.")
        yield Cluster()
        return
    with ExitStack() as stack:
        if running := _running_ray(address):
            stack.enter_context(_joined(running))
            cluster = Cluster()
            nodes = cluster.nodes()
            cores, gpus = sum(node.cores for node in nodes), sum(node.gpus for node in nodes)
            log.info(
                "Joined the Ray cluster at %s (nodes: %d, CPUs: %g, GPUs: %g).",
                running,
                len(nodes),
                cores,
                gpus,
            )
        else:
            private = stack.enter_context(private_ray())
            stack.enter_context(_environment({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": private.token}))
            stack.enter_context(_joined(private.address))
            cluster = Cluster(True, {"HOME": str(Path.home())})  # so that caches and tokens are where they were
            log.info("Started a private Ray on this machine, on loopback only.")
        _connected.append(cluster)
        stack.callback(_connected.clear)
        yield cluster


def would_start_a_private_ray(address: str) -> bool:
    return not (ray.is_initialized() or _running_ray(address))


def _running_ray(address: str) -> str | None:
    """None asks for a private Ray. As in Ray itself, RAY_ADDRESS=auto means that one must be running."""
    origin, named = (
        ("RAY_ADDRESS", os.environ.get("RAY_ADDRESS")) if address == "auto" else ("cluster.address", address)
    )
    if named == "local":
        return None
    if named and named != "auto":
        if problem := address_problem(named):
            raise InputError(f"{origin}={named}: {problem}.")
        if not _is_listening(named):
            raise InputError(f"No Ray answers at {named} ({origin}). Check the address, or set cluster.address=local.")
        return named
    # Only the file that `ray start` leaves: Ray's own search would also find other runs' private Rays.
    started = read_ray_address()
    if started and _is_listening(started):
        return started
    if named:
        found = f"the Ray at {started} no longer answers" if started else "`ray start` has left no address here"
        raise InputError(
            f"RAY_ADDRESS=auto, but {found}. Start Ray on this machine, give the head's HOST:PORT, "
            "or set cluster.address=local for a private Ray."
        )
    if started:
        log.warning("The Ray that was started at %s no longer answers.", started)
    return None


def _is_listening(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError):
        return False
    return True


@contextmanager
def _joined(address: str) -> Iterator[None]:
    is_loopback = address.startswith(("127.0.0.1:", "localhost:", "[::1]:"))
    with _environment(NO_OUTSIDE_CONTACT | (LOOPBACK_ONLY if is_loopback else {})), ExitStack() as stack:
        # Ray read these two switches when it was imported, and caches the token.
        for name, is_off in (("ENABLE_RAY_CLUSTER", is_loopback), ("RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)):
            stack.callback(setattr, ray_constants, name, getattr(ray_constants, name))
            setattr(ray_constants, name, getattr(ray_constants, name) and not is_off)
        AuthenticationTokenLoader.instance().reset_cache()
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        stack.callback(ray.shutdown)
        try:
            with signal_handlers_restored():  # ray.init replaces the SIGTERM handler
                ray.init(address=address, logging_level=logging.ERROR)
        except AuthenticationError:
            raise InputError(
                f"The Ray at {address} refused this machine's token. Copy the head's ~/.ray/auth_token here, "
                "or point RAY_AUTH_TOKEN_PATH at it."
            ) from None
        except (ConnectionError, RuntimeError, ValueError) as error:
            cause = " ".join(str(error.__cause__ or error).split()) or first_line(error)
            raise InputError(
                f"Can't join the Ray at {address}: {cause[:400]} kleash must run on one of the cluster's nodes."
            ) from None
        yield


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
