import errno

import pytest

from kleash.storage.background import BackgroundWriter
from kleash.storage.files import FileChunk
from kleash.storage.run_folder import RunFolder
from support.runs import names_in, wait_until


@pytest.mark.parametrize(("buffer", "most"), [(35, 3), (5, 1)])
def test_the_maker_of_the_chunks_gets_ahead_of_the_disk_by_the_buffer_and_no_more(buffer, most):
    writer, made, ahead = BackgroundWriter(), [], []

    def make():
        for number in range(8):
            made.append(number)
            yield FileChunk(str(number), bytes(10))

    def write(chunks):
        for written, _ in enumerate(chunks):
            wait_until(lambda: len(made) >= min(written + most + 1, 8), "the buffer to fill", 10)  # noqa: B023
            ahead.append(len(made) - written)

    writer.start(write, make(), buffer)
    writer.wait()
    assert (len(ahead), max(ahead)) == (8, most + 1)  # one more is made before its size is known


def test_a_chunk_that_is_lent_is_copied():
    writer, lent, written = BackgroundWriter(), bytearray(b"old"), []
    writer.start(written.extend, [FileChunk("state", memoryview(lent))], buffer=100)
    lent[:] = b"new"
    writer.wait()
    assert written == [("state", b"old")]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_checkpoint_whose_source_fails_leaves_nothing_and_the_one_before_stays(tmp_path, error):
    def chunks():
        yield FileChunk("first", b"1")
        raise error

    (folder := RunFolder(tmp_path)).save_checkpoint(1, [FileChunk("first", b"0")], keep=1, buffer=100)
    with pytest.raises(error):
        folder.save_checkpoint(2, chunks(), keep=1, buffer=100)
    folder.saving.wait()
    assert names_in(folder.checkpoints.folder) == ["000001"]


def test_a_failed_write_frees_a_maker_that_waits_for_room_and_is_raised_once():
    def write(chunks):
        next(chunks)
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        (writer := BackgroundWriter()).start(write, [FileChunk("part", bytes(10))] * 5, buffer=10)
    writer.wait()
