"""Training goes on while a checkpoint is written. test_faults.py kills such runs, and takes their learner away."""

import errno
import logging
import os
import signal

import pytest

from kleash.api import RunError, resume, train
from kleash.storage import checkpoints
from kleash.storage.background import BackgroundWriter
from kleash.storage.run_folder import RunFolder
from kleash.trainer import trainer
from support.runs import changed, lag_the_disk, names_in, weights_hash


@pytest.fixture(scope="module")
def straight(task, tmp_path_factory):
    """With no memory to spare, so that nothing is written in the background."""
    settings = changed(task, {"iterations": 6, "eval.size": 0, "checkpoint.keep": 3})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "free_memory", lambda: 0)
        patch.delattr(BackgroundWriter, "start")
        return settings, train(settings, out=tmp_path_factory.mktemp("straight"))


def test_a_checkpoint_that_is_written_two_iterations_later_holds_its_own_iteration(straight, tmp_path, monkeypatch):
    (settings, expected), saved, seen = straight, RunFolder(tmp_path).checkpoints, []
    lag_the_disk(monkeypatch)
    run = train(settings, out=tmp_path, callbacks=[lambda _: seen.append(saved.iterations())])
    assert seen == [[], [], [], [2], [2], [2, 4, 6]]  # the last is not held in memory, since nothing is left to do
    for iteration in (2, 4, 6):
        ours, theirs = (RunFolder(each.path).checkpoints.whole(iteration) for each in (run, expected))
        assert list(ours.chunks("")) == list(theirs.chunks(""))


@pytest.mark.parametrize(("presses", "kept"), [(1, [2, 3]), (2, [2])])
def test_ctrl_c_waits_for_the_checkpoint_that_is_being_written(straight, tmp_path, monkeypatch, presses, kept):
    def press(metrics):
        if metrics["iteration"] == 3:
            os.kill(os.getpid(), signal.SIGINT)

    lag_the_disk(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        train(straight[0], out=tmp_path, callbacks=[press] * presses)
    assert list(map(int, names_in(tmp_path / "checkpoints"))) == kept


def test_a_full_disk_stops_the_run_which_names_only_a_whole_checkpoint(straight, tmp_path, monkeypatch, caplog):
    (settings, expected), write = straight, checkpoints.write_chunks

    def with_room_for_one(folder, chunks):
        if (tmp_path / "checkpoints" / "000002").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        write(folder, chunks)

    caplog.set_level(logging.INFO, "kleash")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_chunks", with_room_for_one)
        lag_the_disk(patch)
        with pytest.raises(RunError, match=r"The disk is full.* iteration 2 is whole"):
            train(settings, out=tmp_path, checkpoint={"keep": 1})
    assert (names_in(tmp_path / "checkpoints"), "Iteration 2 is saved" in caplog.text) == (["000002"], True)
    assert weights_hash(resume(tmp_path)) == weights_hash(expected)
