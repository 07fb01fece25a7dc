"""Several machines, each a network namespace, running the services of docker-compose.yml by their own commands."""

import os
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from kleash.api import load_run, status
from kleash.cluster.private_ray import quiet_home
from support import enumerable, namespaces
from support.rays import BIN, reaches, short_folder, started
from support.runs import assert_each_iteration_once, wait_until, weights_hash, write_rows, write_settings

pytestmark = pytest.mark.slow

SERVICES = yaml.safe_load((Path(__file__).parents[2] / "docker-compose.yml").read_text())["services"]
# Ray finds its own address by asking for the route to a public DNS server. Here it asks for the route to the head.
TOWARD_THE_HEAD = """
import ray._private.services as services
find = services.node_ip_address_from_perspective
services.node_ip_address_from_perspective = lambda address=None: find(address or "{head}:6379")
"""
GATED_REWARD = """
import pathlib, time
from letters import share_of

def likes_a(completions, **_):
    time.sleep(0.5 * pathlib.Path({gate!r}).exists())
    return [share_of("a", text) for text in completions]
"""


class Compose:
    def __init__(self, network, folder, stack):
        self._network, self.folder, self._stack = network, folder, stack
        self._running = {}
        (folder / "site").mkdir()
        (folder / "site" / "sitecustomize.py").write_text(TOWARD_THE_HEAD.format(head=network.addresses["head"]))

    def start(self, service, host, command=None):
        words = [*SERVICES[service].get("entrypoint", []), *(command or SERVICES[service]["command"])]
        run = self._network.on(host, [str(word).replace("$$", "$") for word in words])
        options = self._options(service, host)
        self._running[host] = self._stack.enter_context(started(run, self.folder / f"{host}.log", **options))
        return self._running[host]

    def wait_until_healthy(self, service, host):
        check = self._network.on(host, SERVICES[service]["healthcheck"]["test"][1:])
        options = self._options(service, host)

        def is_healthy():
            assert self._running[host].poll() is None, (self.folder / f"{host}.log").read_text()
            return subprocess.run(check, capture_output=True, **options).returncode == 0 or time.sleep(0.5)

        wait_until(is_healthy, f"{host} to be healthy", 60)

    def _options(self, service, host):
        volumes = {"RAY_AUTH_TOKEN_PATH": str(self.folder / "token"), "HF_HOME": str(self.folder / "models")}
        own = {"HOME": str(quiet_home(self.folder / host)), "XDG_CACHE_HOME": str(self.folder / host / "cache")}
        tools = {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "PYTHONPATH": str(self.folder / "site"),
            "RAY_TMPDIR": str(self.folder),
        }
        return {
            "env": {**os.environ, **SERVICES[service].get("environment", {}), **volumes, **own, **tools},
            "cwd": self.folder,
        }


@pytest.fixture
def machines(tiny, tmp_path):
    if reason := namespaces.why_not():
        pytest.skip(reason)
    with short_folder() as folder, ExitStack() as stack:
        (folder / "runs").mkdir()
        hidden = {"head": [], "trainer": [], "board": []}
        hidden |= {host: [tiny, tmp_path, folder / "runs"] for host in ("one", "two", "late")}
        network = stack.enter_context(namespaces.Network(hidden, folder).up())
        compose = Compose(network, folder, stack)
        compose.start("head", "head")
        compose.wait_until_healthy("head", "head")
        yield network, compose
        for log in [*folder.glob("*.log"), *folder.glob("*-ray/session_2*/logs/raylet.err")]:
            print(f"--- {log}\n{log.read_text()[-3000:]}")


def test_a_node_joins_late_one_is_killed_one_is_cut_off_and_the_weights_are_the_same(
    machines, baseline, task, tmp_path
):
    network, compose = machines
    settings, expected = baseline(iterations=30, rollout={"shard_size": 2})
    (gate := compose.folder / "slowly").touch()
    (tmp_path / "reward.py").write_text(GATED_REWARD.format(gate=str(gate)))
    (tmp_path / "letters.py").write_text(Path(task["prompts"]).with_name("letters.py").read_text())
    changes = {"reward.function": f"{tmp_path}/reward.py:likes_a", "rollout": {"workers": "auto", "cpus": 1.5}}
    out, rollout = compose.folder / "runs" / "run", [*SERVICES["rollout"]["command"], "--num-cpus=2"]
    for host in ("one", "two"):
        compose.start("rollout", host, rollout)
    compose.wait_until_healthy("rollout", "one")
    trainer = compose.start(
        "trainer", "trainer", ["train", write_settings(tmp_path / "t.yaml", settings, changes), f"out={out}"]
    )

    def works_on(*hosts, iteration=0):
        def is_so():
            assert trainer.poll() is None, (compose.folder / "trainer.log").read_text()
            now = status(out) if (out / "summary.json").exists() else {"workers": []}
            return {worker["node"].split()[0] for worker in now["workers"]} == set(hosts) and now[
                "iteration"
            ] >= iteration

        wait_until(is_so, f"workers on {hosts}")

    works_on("one", "two", iteration=3)
    compose.start("rollout", "late", rollout)
    works_on("one", "two", "late")
    doomed = status(out)["learner"]["node"].split()[0]
    network.kill(doomed)
    [other] = {"one", "two"} - {doomed}
    works_on(other, "late", iteration=status(out)["iteration"] + 2)
    network.cut(other)
    gate.unlink()

    assert trainer.wait(400) == 0, (compose.folder / "trainer.log").read_text()
    assert weights_hash(out) == weights_hash(expected)
    assert_each_iteration_once(load_run(out), 30)
    assert len(list((compose.folder / "late" / "cache" / "kleash").glob("*/*.py"))) == 2
    assert list((compose.folder / "late" / "cache" / "kleash").glob("*/model.safetensors"))


def test_two_sharded_learners_on_two_nodes_reach_the_closed_form_optimum(machines, tmp_path):
    _, compose = machines
    for host in ("one", "two"):
        compose.start("rollout", host, [*SERVICES["rollout"]["command"], "--num-cpus=2"])
    compose.wait_until_healthy("rollout", "two")
    model, out = enumerable.save_model(tmp_path / "model"), compose.folder / "runs" / "run"
    changes = {"reward": enumerable.REWARD_FILE, "prompts": write_rows(tmp_path / "p.jsonl", [{"prompt": "a"}])}
    changes |= {"rollout.workers": 1, "learner": {"replicas": 2, "fsdp": True, "cpus": 1.5}}
    file = write_settings(tmp_path / "t.yaml", enumerable.settings(model, 0.2, "reward"), changes)
    trainer = compose.start("trainer", "trainer", ["train", file, f"out={out}"])
    reaches(trainer, out, 1, log=compose.folder / "trainer.log")
    assert {learner["node"].split()[0] for learner in status(out)["learners"]} == {"one", "two"}
    assert trainer.wait(400) == 0, (compose.folder / "trainer.log").read_text()
    share = enumerable.share_of_optimal_gain(model, out / "final", 0.2)
    print(f"share of the optimum's gain: {share:.4f}")
    assert share >= 0.95


def test_the_services_as_written_run_the_demo_and_serve_its_curves(machines):
    network, compose = machines
    compose.start("rollout", "one")
    compose.wait_until_healthy("rollout", "one")
    trainer = compose.start("trainer", "trainer", [*SERVICES["trainer"]["command"], "iterations=5"])
    assert trainer.wait(400) == 0, (compose.folder / "trainer.log").read_text()
    assert "Joined the Ray cluster at head:6379" in (compose.folder / "trainer.log").read_text()
    compose.start("tensorboard", "board")
    compose.wait_until_healthy("tensorboard", "board")
    ask = network.on(
        "board",
        [
            BIN / "python",
            "-c",
            "import urllib.request as r; print(r.urlopen('http://127.0.0.1:6006/data/runs').read())",
        ],
    )
    wait_until(lambda: b"demo/beta-0.5" in subprocess.check_output(ask), "TensorBoard to list the runs")
    assert (compose.folder / "token").stat().st_mode & 0o077 == 0


def test_published_ports_are_on_loopback_only():
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert ports == ["127.0.0.1:6006:6006"]
