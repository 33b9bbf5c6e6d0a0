"""Writing a file so that its path is whole at any time."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(filepath: str | os.PathLike[str]) -> Iterator[Path]:
    """A path to write to, with the same suffixes. If the block ends well, it becomes `filepath`."""
    path = Path(filepath).resolve()
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}-{Path(filepath).name}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
