"""Files of token ids, read where they lie."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ...common.errors import InputError
from ...common.paths import as_path
from ..files import File
from ..formats.content import opened
from ..formats.token_files import TokenFile, document_ends, token_file
from ..readers import FILES_OF
from ..tokens import Ids, digest_of
from .extents import Extents, Run
from .hashing import Hashed
from .store import Store

_CHECKED_WHOLE = 1 << 24
_SAMPLES, _SAMPLE_TOKENS = 256, 4096
_DOCUMENTS_SAMPLED = 64


class TokensInPlace(Extents):
    """Of more than 16 million ids, only a sample is checked at the start, and goes into the digest."""

    def __init__(self, files: Sequence[File], vocab_size: int) -> None:
        with ThreadPoolExecutor(16) as pool:
            self._files = list(pool.map(_describe, files))
        super().__init__(each.length for each in self._files)
        stores = {folder: Store(folder) for folder in {as_path(file.path).parent for file in files}}
        self._places = [(stores[(path := as_path(file.path)).parent], path.name) for file in files]
        self.counts.update(FILES_OF + file.format for file in files)
        self._vocab_size = vocab_size

        if whole := len(self) <= _CHECKED_WHOLE:
            ids = super().request(0, len(self))()
        else:
            starts = np.linspace(0, len(self) - _SAMPLE_TOKENS, _SAMPLES, dtype=np.int64).tolist()
            ids = np.concatenate(
                [wait() for wait in [Extents.request(self, at, at + _SAMPLE_TOKENS) for at in starts]]
            )
        self.digest = Hashed.of(ids).digest if whole else digest_of(len(self), Hashed.of(ids))
        self.largest = int(ids.view(np.uint32).max(initial=0))
        first = ids[:_SAMPLE_TOKENS]
        if (
            files[0].format == "uint16"
            and len(first) > 64
            and (first[1::2] <= 3).all()
            and (first[::2] > 3).any()
        ):
            raise InputError(
                f"{files[0].path}: every second id is near 0. Set the source's `format` to uint32."
            )

    def request(self, start: int, stop: int) -> Callable[[], Ids]:
        wait = super().request(start, stop)

        def checked() -> Ids:
            if (largest := (ids := wait()).view(np.uint32).max(initial=0)) >= self._vocab_size:
                raise InputError(
                    f"{self._files[self._extent_at(start)].file.path} holds the id {largest}, but the model has "
                    f"{self._vocab_size} tokens. Check the file and the tokenizer."
                )
            return ids

        return checked

    def lacks_end_tokens(self, eos_id: int) -> bool:
        """Megatron marks the ends of documents in its index, and adds a token there only if it is asked to."""
        for start, each in zip(self._starts, self._files, strict=False):
            if each.file.format == "megatron":
                ends = (start + document_ends(each.file, _DOCUMENTS_SAMPLED)).tolist()
                if any(wait()[0] != eos_id for wait in [Extents.request(self, end - 1, end) for end in ends]):
                    return True
        return False

    def _locate(self, extent: int, offset: int) -> Run:
        _, dtype, first_byte, length = self._files[extent]
        return Run(*self._places[extent], first_byte + offset * dtype.itemsize, dtype, length - offset)


def _describe(file: File) -> TokenFile:
    with opened(file) as content:
        return token_file(content)
