"""Exposes shards of token ids as one sequence. Files are read, not memory-mapped, so memory use stays constant."""

import copy
import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

_CHUNK_TOKEN_COUNT = 1 << 22


class TokenFiles:
    """A lazy view of the concatenated `files`. Slicing returns another view, and `np.asarray` reads the ids.

    `text_bytes` is the UTF-8 size of the text that the ids encode, or `None` if it is unknown, as for a slice.
    """

    def __init__(self, files: Sequence[Path], dtype: np.dtype, text_bytes: int | None = None) -> None:
        self.text_bytes = text_bytes
        self.files = files
        self.dtype = dtype
        self.file_offsets = np.cumsum([0, *(file.stat().st_size // dtype.itemsize for file in files)])
        self.token_range = range(self.file_offsets[-1])

    def __len__(self) -> int:
        return len(self.token_range)

    def __getitem__(self, key: slice) -> "TokenFiles":
        view = copy.copy(self)
        view.token_range = self.token_range[key]
        view.text_bytes = None
        return view

    def compute_checksum(self) -> str:
        hasher = hashlib.sha256()
        for start in range(0, len(self), _CHUNK_TOKEN_COUNT):
            hasher.update(np.asarray(self[start : start + _CHUNK_TOKEN_COUNT]).data)
        return hasher.hexdigest()[:32]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        ids = np.empty(len(self), self.dtype)
        filled_count = 0
        while filled_count < len(ids):
            offset = self.token_range.start + filled_count
            file_index = int(np.searchsorted(self.file_offsets, offset, side="right")) - 1
            with self.files[file_index].open("rb", buffering=0) as file:
                file.seek((offset - self.file_offsets[file_index]) * self.dtype.itemsize)
                read_count = file.readinto(ids[filled_count:].data) // self.dtype.itemsize
            if read_count == 0:
                raise OSError(f"{self.files[file_index]} was truncated while it was in use.")
            filled_count += read_count
        return ids.astype(dtype or self.dtype, copy=False)
