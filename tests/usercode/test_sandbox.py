"""What a program in the box can't reach or use up. Each file and listener is the test's own, and each bomb is small."""

import os
import shutil
import socket
import uuid
from pathlib import Path

import psutil
import pytest

from kleash.api import InputError, run_code
from kleash.usercode.interpreter import python
from kleash.usercode.sandbox import VARIABLE, checked_box
from support.boxes import needs_box
from support.runs import wait_until
from support.scoring import score

FORKS = """
import os, time
for made in range(60):
    try:
        if not os.fork():
            time.sleep(20)
            os._exit(0)
    except OSError:
        break
print(made)
"""


@pytest.fixture(params=[pytest.param("bubblewrap", marks=needs_box), "none"])
def either(request, monkeypatch):
    monkeypatch.setenv(VARIABLE, request.param)


@pytest.fixture
def no_bwrap(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    checked_box.cache_clear()


def test_a_program_reads_stdin_and_gives_its_output_and_status(either):
    result = run_code("import sys\nprint(open('/dev/stdin').read() * 2)\nprint('no', file=sys.stderr)\nexit(3)", "é")
    assert (result.stdout, result.stderr, result.exit_code, result.timed_out) == ("éé\n", "no\n", 3, False)


def test_the_environment_holds_no_secret(either, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "made-up")
    shown = run_code("import os; print(os.environ)").stdout
    assert "HOME" in shown and "made-up" not in shown


def test_a_loop_is_stopped_with_what_it_has_printed(either):
    result = run_code("print('so far', flush=True)\nwhile True: pass", timeout=1)
    assert result.timed_out and result.exit_code and result.stdout == "so far\n"


def test_a_flood_is_stopped_at_a_megabyte(either):
    result = run_code("for _ in range(5000): print('x' * 999)")
    assert len(result.stdout) == 1_000_000 and result.exit_code and not result.timed_out
    assert result.stderr == "Stopped at the limit on output.\n"


def test_what_a_program_starts_ends_with_it(either):
    mark = uuid.uuid4().hex
    command = f"[sys.executable, '-c', 'import time; time.sleep(20)', '{mark}']"
    result = run_code(f"import subprocess, sys\nsubprocess.Popen({command})")
    assert (result.exit_code, result.timed_out) == (0, False)
    wait_until(lambda: not any(mark in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])), "its end")


@needs_box
def test_files_outside_can_be_neither_read_nor_written_and_those_inside_do_not_last(tmp_path):
    (secret := tmp_path / "secret").write_text("made-up")
    assert "FileNotFoundError" in run_code(f"open('{secret}').read()").stderr
    writes = f"import os; os.makedirs('{tmp_path}', exist_ok=True); open('{secret}', 'w').write('x')"
    run_code(writes)
    assert secret.read_text() == "made-up"
    assert "Read-only" in run_code("open('/new', 'w')").stderr
    assert run_code("open('note', 'w').write('x')").exit_code == 0
    assert run_code("import os; print(os.listdir().count('note'))").stdout == "0\n"


@needs_box
def test_a_listener_on_loopback_is_out_of_reach():
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = run_code(f"import socket; socket.create_connection({server.getsockname()}, 2)")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "ConnectionRefusedError" in result.stderr


@needs_box
def test_only_numpy_and_sympy_are_there_since_other_packages_may_hold_solutions():
    program = f"import numpy, os; print(numpy.ones(2).sum(), os.path.exists('{pytest.__file__}')); import pytest"
    result = run_code(program)
    assert result.stdout == "2.0 False\n" and "ModuleNotFoundError" in result.stderr
    assert run_code(f"import os; print(os.path.exists('{Path(__file__)}'))").stdout == "False\n"


@needs_box
def test_memory_processes_and_the_folder_are_limited():
    assert "MemoryError" in run_code("bytearray(2**30)").stderr
    forks = run_code(FORKS)
    assert "limit on processes" in forks.stderr or int(forks.stdout) < 32
    assert "No space" in run_code("for n in range(80): f = open(str(n), 'wb'); f.write(bytes(2**20))").stderr


@needs_box
def test_the_memory_of_its_processes_counts_together(monkeypatch):
    monkeypatch.setattr("kleash.usercode.sandbox.MEMORY_BYTES", 100 * 2**20)
    result = run_code("import os, time\nos.fork(); os.fork()\nheld = b'x' * 30 * 2**20\ntime.sleep(20)")
    assert result.stderr == "Stopped at the limit on memory.\n"


@needs_box
def test_the_interpreter_shows_output_and_errors_and_repeats_itself():
    assert python("print(6 * 7)\n1 / 0").startswith('42\nTraceback (most recent call last):\n  File "main.py", line 2')
    assert python("6 * 7") == "It printed nothing. Use print()."
    assert python(drawn := "import random; print(random.random(), set('abcdef'))") == python(drawn)


def test_without_bubblewrap_code_is_refused_with_the_way_to_get_it(no_bwrap):
    with pytest.raises(InputError, match=r"apt install bubblewrap.*sandbox=none"):
        run_code("print(1)")
    with pytest.raises(InputError, match="apt install bubblewrap"):
        score(["?"], ["pass"], [{"test_list": ["assert f()"]}], builtin="code")


def test_a_box_that_does_not_start_is_an_error_and_never_a_failed_program(no_bwrap, tmp_path):
    (fake := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: setting up uid map: denied' >&2\nexit 1\n")
    fake.chmod(0o755)
    with pytest.raises(InputError, match=r"uid map: denied.*Ubuntu 24\.04.*Docker"):
        run_code("print(1)")


@pytest.mark.parametrize("timeout", [None, 60])
def test_the_runs_setting_reaches_a_reward_function_and_does_not_outlast_it(no_bwrap, timeout):
    def printed(completions):
        from kleash.usercode.sandbox import run_code

        return [float(run_code(code).stdout) for code in completions]

    assert not shutil.which("bwrap")
    assert score(["?"], ["print(3)"], sandbox="none", function=printed, timeout=timeout).values == [3]
    assert VARIABLE not in os.environ
