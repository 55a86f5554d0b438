"""Masked language modelling, as BERT was trained."""

import numpy as np

from ...corpus.tokens import Ids
from .pretrain import Pretrain
from .task import Draw, Rows

_MASKED, _RANDOM = 0.8, 0.1  # Of the tokens to predict. The rest stay as they are.


class MLM(Pretrain):
    def example(self, row: Ids, draw: Draw) -> Rows:
        packed, tokenizer = super().example(row, draw), draw.tokenizer
        tokens = packed["tokens"]
        chance, fate = draw.rng.random((2, len(tokens)))
        ordinary = (packed["segments"] > 0) & ~np.isin(tokens, [*tokenizer.special_ids])
        chosen = ordinary & (chance < self.config.task.mask_rate)
        others = draw.rng.integers(tokenizer.vocab_size, size=len(tokens), dtype=np.int32)
        masks = np.full_like(tokens, tokenizer.id_of("mask_token"))
        disguised = np.select([fate < _MASKED, fate < _MASKED + _RANDOM], [masks, others], tokens)
        shown = np.where(chosen, disguised, tokens).astype(np.int32)
        return packed | {"tokens": shown, "targets": tokens, "weights": chosen.astype(np.float32)}
