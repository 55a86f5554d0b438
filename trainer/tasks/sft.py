"""Supervised fine-tuning: next-token prediction of what the assistant says."""

import numpy as np

from ...corpus.examples.conversations import FIRST, KINDS, PADDING, TRAINED
from ...corpus.tokens import Ids
from .pretrain import Pretrain
from .task import Draw, Rows


class SFT(Pretrain):
    reads = "sft"

    def example(self, row: Ids, draw: Draw) -> Rows:
        return unpack(row)


def unpack(cells: Ids) -> Rows:
    tokens, kinds = np.divmod(cells, KINDS)
    index, first = np.arange(cells.shape[-1], dtype=np.int32), kinds == FIRST
    return {
        "tokens": tokens,
        "targets": np.roll(tokens, -1, -1),
        "weights": (np.roll(kinds, -1, -1) == TRAINED).astype(np.float32),
        "positions": index - np.maximum.accumulate(first * index, axis=-1),
        "segments": first.cumsum(-1, dtype=np.int32) * (kinds != PADDING),
    }
