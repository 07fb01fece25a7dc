"""Hosts for a test: network namespaces on one bridge, with no route to anywhere else."""

import os
import shutil
import signal
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress


def why_not():
    """Why this machine can't make such hosts, or None if it can."""
    if missing := [tool for tool in ("ip", "unshare") if not shutil.which(tool)]:
        return f"needs {missing[0]}"
    name = f"kleash-{uuid.uuid4().hex[:8]}"
    made = subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True)
    if made.returncode:
        return f"network namespaces are not allowed here: {made.stderr.strip()}"
    subprocess.run(["ip", "netns", "delete", name], check=True)
    return None


class Network:
    def __init__(self, names, folder):
        self.addresses = {name: f"10.213.0.{number + 1}" for number, name in enumerate(names)}
        self._prefix = f"kleash-{uuid.uuid4().hex[:8]}-"
        self._hosts = folder / "hosts"
        self._hosts.write_text(
            "127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in self.addresses.items())
        )

    def ip(self, host, arguments):
        subprocess.run(["ip", "-n", self._prefix + host, *arguments.split()], check=True)

    def cut(self, host):
        self.ip("switch", f"link set dev {host} down")

    def pids(self):
        """Every process inside these namespaces, all of which the test started."""
        listings = (subprocess.check_output(["ip", "netns", "pids", self._prefix + host]) for host in self.addresses)
        return [int(pid) for listing in listings for pid in listing.split()]

    def on(self, host, command, hide=()):
        """`command`, as run on `host`: with its own name and /dev/shm, and with the folders in `hide` empty."""
        prepare = [f"hostname {host}", f"mount --bind {self._hosts} /etc/hosts"]
        prepare += [f"mount -t tmpfs none {folder}" for folder in ("/dev/shm", *hide)]
        script = " && ".join([*prepare, 'exec "$@"'])
        return ["ip", "netns", "exec", self._prefix + host, "unshare", "-mu", "sh", "-c", script, "-", *command]

    @contextmanager
    def up(self):
        with ExitStack() as stack:
            for host in ("switch", *self.addresses):
                subprocess.run(["ip", "netns", "add", self._prefix + host], check=True)
                stack.callback(subprocess.run, ["ip", "netns", "delete", self._prefix + host], check=True)
            self.ip("switch", "link add name wire up type bridge")
            for host, address in self.addresses.items():
                self.ip("switch", f"link add name {host} type veth peer name eth0 netns {self._prefix}{host}")
                self.ip("switch", f"link set dev {host} master wire up")
                for arguments in ("link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up"):
                    self.ip(host, arguments)
            try:
                yield self
            finally:  # a daemon outlives the command that started it, as it would until its container stopped
                for pid in self.pids():
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
