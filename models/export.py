"""Save a model as a folder that plain `from_pretrained` loads."""

import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError
from transformers import PreTrainedModel

from ..config.errors import RunError
from ..data.files import Piece, read_pieces
from .lora import Adapters
from .source import ModelSource


def save_model(folder: Path, model: PreTrainedModel, source: ModelSource, adapters: Adapters | None) -> None:
    """With the tokenizer as `source` has it. Adapters are merged, and also kept in adapter/."""
    try:
        if adapters:
            adapters.save_and_merge(folder / "adapter", source)
        model.save_pretrained(folder)
    except SafetensorError as error:
        if os.strerror(errno.ENOSPC) not in str(error):
            raise
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
    source.tokenizer().save_pretrained(folder)


def export(model: PreTrainedModel, source: ModelSource, adapters: Adapters | None) -> Iterator[Piece]:
    """The files of `save_model`, for a driver that may be on another node."""
    with tempfile.TemporaryDirectory(prefix="kleash-export-") as scratch:
        folder = Path(scratch)
        try:
            save_model(folder, model, source, adapters)
        except OSError as error:
            raise RunError(
                f"The learner can't write the final model to {folder.parent}: {error.strerror}. The last checkpoint "
                "is whole: make room there, or point TMPDIR elsewhere, then `kleash resume`."
            ) from None
        names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        yield from read_pieces(folder, names)
