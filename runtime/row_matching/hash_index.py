"""An index from the hash of some of a row's columns to the training table's rows."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.row_matching.index_keys import IndexKey

NO_ROW = -1
_HASH_COUNT = 2**64


@dataclass(frozen=True)
class IndexMatch:
    """The result of looking up every row of a table."""

    row_indices: Array  # In the training table, or NO_ROW.
    # Whether the row's bucket has as many rows in both tables, so that they correspond in order.
    is_paired: Array
    paired_fraction: float  # Of the training table's buckets.
    is_subset: bool  # Whether nearly every row was found, which chance does not explain.


@dataclass(frozen=True)
class HashIndex:
    """The training table's rows, sorted by hash and then by target.

    A bucket is a range of `bucket_width` hashes, and only bucket numbers are stored. A table that
    has all of a bucket's rows can sort them in the same way, so wide buckets still identify each of
    its rows, although they do not tell whether a single guessed row was in the training table.
    """

    key: IndexKey
    buckets: Array  # Ascending.
    row_indices: Array
    bucket_width: int = 1

    @classmethod
    def build(cls, key: IndexKey, hashes: Array, target_hashes: Array) -> Self:
        order = np.lexsort((target_hashes, hashes))
        return cls(key, hashes[order], order.astype(np.int32))

    def count_buckets(self) -> int:
        """Count those that hold a row."""
        return 1 + int(np.count_nonzero(np.diff(self.buckets)))

    def widen_buckets(self, bucket_count: int) -> Self:
        """Divide all hashes among `bucket_count` buckets. The current width must be 1."""
        width = _HASH_COUNT // bucket_count
        return replace(self, buckets=self.buckets // np.uint64(width), bucket_width=width)

    def match_rows(self, hashes: Array, target_hashes: Array, splits: Array) -> IndexMatch:
        """A row that is not paired gets the row of its bucket with the lowest of `splits`."""
        order = np.lexsort((target_hashes, hashes))
        buckets = hashes[order] // np.uint64(self.bucket_width)
        starts, counts = _find_ranges(self.buckets, buckets)
        own_starts, own_counts = _find_ranges(buckets, buckets)
        is_paired, is_found = counts == own_counts, counts > 0
        offsets = np.arange(len(buckets)) - own_starts
        lowest_split_first = np.lexsort((splits[self.row_indices], self.buckets))
        row_indices = np.full(len(buckets), NO_ROW, np.int64)
        row_indices[is_found] = self.row_indices[lowest_split_first[starts[is_found]]]
        row_indices[is_paired] = self.row_indices[(starts + offsets)[is_paired]]
        inverse = np.argsort(order)
        return IndexMatch(
            row_indices[inverse],
            is_paired[inverse],
            int((is_paired & (offsets == 0)).sum()) / self.count_buckets(),
            self._is_subset(is_found),
        )

    def is_subset(self, hashes: Array) -> bool:
        return self._is_subset(self.contains(hashes))

    def count_repeats(self, hashes: Array) -> int:
        """Count the `hashes` that are in the index. With wide buckets, this is an estimate."""
        false_positive_rate = self.count_buckets() * self.bucket_width / _HASH_COUNT
        false_positive_count = false_positive_rate * len(hashes)
        excess = int(self.contains(hashes).sum()) - false_positive_count
        if excess <= 3 * math.sqrt(false_positive_count):  # Within three standard deviations.
            return 0
        return round(excess / (1 - false_positive_rate))

    def contains(self, hashes: Array) -> Array:
        return np.isin(hashes // np.uint64(self.bucket_width), self.buckets)

    def is_bucket_filled(self, hashes: Array, known_hashes: Array) -> Array:
        """For each of `hashes`, whether `known_hashes` account for all the rows of its bucket."""
        width = np.uint64(self.bucket_width)
        _, known_counts = _find_ranges(np.sort(known_hashes // width), hashes // width)
        _, counts = _find_ranges(self.buckets, hashes // width)
        is_filled: Array = (known_counts >= counts) & (counts > 0)
        return is_filled

    def _is_subset(self, is_found: Array) -> bool:
        if not len(is_found) or is_found.mean() < 0.95:
            return False
        # The Good-Turing estimate of the probability that an independent row is found.
        counts = np.unique(self.buckets, return_counts=True)[1]
        chance = 1 - int((counts == 1).sum()) / len(self.buckets)
        return bool(chance <= 0.5 and chance ** len(is_found) < 1e-3)


def _find_ranges(sorted_values: Array, values: Array) -> tuple[Array, Array]:
    """The first index of each of `values` in `sorted_values`, and its number of occurrences."""
    starts = np.searchsorted(sorted_values, values)
    return starts, np.searchsorted(sorted_values, values, side="right") - starts
