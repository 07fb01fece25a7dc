"""Save a model as a folder that plain `from_pretrained` loads."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError
from transformers import PreTrainedModel

from ..data.files import Piece, read_pieces
from .lora import Adapters
from .source import ModelSource


def export(model: PreTrainedModel, source: ModelSource, adapters: Adapters | None) -> Iterator[Piece]:
    """The folder's files, with the tokenizer as `source` has it. Adapters are merged, and also kept in adapter/."""
    with tempfile.TemporaryDirectory(prefix="kleash-export-") as scratch:
        folder = Path(scratch)
        try:
            if adapters:
                adapters.save_and_merge(folder / "adapter", source)
            model.save_pretrained(folder)
        except SafetensorError as error:
            raise OSError(f"Can't write the model to the scratch folder {folder}: {error}") from None
        source.tokenizer().save_pretrained(folder)
        names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        yield from read_pieces(folder, names)
