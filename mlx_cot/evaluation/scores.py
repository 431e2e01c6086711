"""Metrics as functions of sums over sentences, so that one bootstrap serves all of them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_BOOTSTRAP_RESAMPLES = 2000
MIN_SENTENCES = 10  # with fewer, a bootstrap interval is far too narrow


class Score(NamedTuple):
    """A metric, stored as per-sentence terms so that it can be resampled."""

    terms: np.ndarray  # sentences x terms
    formula: Callable[..., np.ndarray]  # maps the column sums of `terms` to the metric

    @property
    def value(self) -> float | None:
        value = self._apply_formula(self.terms.sum(axis=0))
        return float(value) if np.isfinite(value) else None

    @property
    def sentence_count(self) -> int:
        """The number of sentences with a nonzero term."""
        return int(self.terms.any(axis=1).sum())

    def compute_bootstrap_values(self) -> np.ndarray:
        """Return the metric for each bootstrap resample. Resamples depend only on the sentence count, so are paired."""
        rng, count = np.random.default_rng(0), len(self.terms)
        return self._apply_formula(
            np.array([self.terms[rng.integers(count, size=count)].sum(axis=0) for _ in range(_BOOTSTRAP_RESAMPLES)])
        )

    def _apply_formula(self, sums: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.formula(*sums.T)


def make_ratio_score(pairs: ArrayLike) -> Score:
    """Return the ratio of sums, from one (numerator, denominator) pair per sentence."""
    return Score(np.array(pairs, float), np.divide)


def make_correlation_score(sums: ArrayLike) -> Score:
    """Return the pooled correlation, from one (xy, xx, yy) triple of sums per sentence."""
    return Score(np.array(sums, float), lambda xy, xx, yy: xy / np.sqrt(xx * yy))


def compute_confidence_interval(score: Score) -> list[float] | None:
    """Return the 95% percentile bootstrap interval of `score`."""
    return (
        compute_percentile_interval(score.compute_bootstrap_values()) if score.sentence_count >= MIN_SENTENCES else None
    )


def compute_percentile_interval(resampled_values: np.ndarray) -> list[float] | None:
    values = resampled_values[np.isfinite(resampled_values)]
    if len(values) < 0.95 * len(resampled_values):
        return None  # the metric depends on one or two sentences
    return np.quantile(values, [0.025, 0.975]).tolist()
