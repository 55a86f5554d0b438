"""Which source each training row comes from."""

import bisect
from collections.abc import Sequence
from fractions import Fraction


class Mixture:
    """Interleaves sources evenly, by weights that may change. Each source goes on where it left off."""

    def __init__(self, phases: Sequence[tuple[int, Sequence[float]]]) -> None:
        """`phases` holds each stretch's first row and its weights."""
        self._starts = [start for start, _ in phases]
        self._shares = [_shares_of_the_rest(weights) for _, weights in phases]
        self._taken = [[0] * len(self._shares[0])]
        for shares, start, stop in zip(self._shares, self._starts, self._starts[1:], strict=False):
            counts = _counts(shares, stop - start)
            self._taken.append(
                [before + count for before, count in zip(self._taken[-1], counts, strict=True)]
            )

    def __getitem__(self, index: int) -> tuple[int, int]:
        """The source of a row, and how many rows that source has given before."""
        before, after = self.taken(index), self.taken(index + 1)
        return next((source, count) for source, count in enumerate(before) if after[source] > count)

    def taken(self, rows: int) -> list[int]:
        """Of the first so many, how many each source has given."""
        phase = bisect.bisect_right(self._starts, rows) - 1
        counts = _counts(self._shares[phase], rows - self._starts[phase])
        return [before + count for before, count in zip(self._taken[phase], counts, strict=True)]


def _shares_of_the_rest(weights: Sequence[float]) -> list[Fraction]:
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight and weight / sum(exact[i:]) for i, weight in enumerate(exact)]


def _counts(shares: Sequence[Fraction], rows: int) -> list[int]:
    """Each source takes its share of what those before it left, so one more row changes exactly one count."""
    counts = []
    for share in shares:
        counts.append(-(-rows * share.numerator // share.denominator))
        rows -= counts[-1]
    return counts
