"""`kleash train --plan`'s estimate, beside the peak memory of all processes in two iterations of two examples."""

import subprocess
import sys
import tempfile
import time

from measuring import ROOT, family_memory

for example in ("sums", "password"):
    with tempfile.TemporaryDirectory() as out:
        settings = [ROOT / "examples" / f"{example}.yaml", "iterations=2", "eval.size=8", "cluster.address=local"]
        command = [sys.executable, "-m", "kleash.cli", "train", *settings, f"out={out}"]
        subprocess.run([*command, "--plan"], check=True)
        process, peak = subprocess.Popen(command, stdout=subprocess.DEVNULL), 0
        while process.poll() is None:
            peak = max(peak, family_memory(process.pid))
            time.sleep(1)
        print(f"{example}: exit status {process.returncode}, measured peak {peak / 2**30:.1f} GiB\n", flush=True)
