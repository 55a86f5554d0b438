"""The hash of a stream: the sum of `id * BASE ** (position + 1)`, modulo `2 ** 64`.

Unlike SHA-256 it can be put together from its parts' hashes, and so doesn't depend on where the stream was divided.
"""

from typing import NamedTuple, Self

import numpy as np

from ..tokens import digest_of

_BASE, _MODULUS = 0xD1342543DE82EF95, 1 << 64
_POWERS = np.cumprod(np.full(1 << 16, _BASE, np.uint64))


class Hashed(NamedTuple):
    length: int = 0
    hash: int = 0

    @classmethod
    def of(cls, ids: np.ndarray) -> Self:
        whole = cls()
        for start in range(0, len(ids), len(_POWERS)):
            chunk = ids[start : start + len(_POWERS)].astype(np.uint64)
            whole = whole.then(cls(len(chunk), int(_POWERS[: len(chunk)] @ chunk)))
        return whole

    def then(self, following: "Hashed") -> Self:
        total = self.hash + pow(_BASE, self.length, _MODULUS) * following.hash
        return type(self)(self.length + following.length, total % _MODULUS)

    @property
    def digest(self) -> str:
        return digest_of(self.length, self.hash)
