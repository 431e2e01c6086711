"""Code embeddings and output heads that are tied to a codec's RVQ codebook vectors.

Codes with similar vectors share what is learned, which makes a few hours of speech enough to train on. Codebook 0 is
called semantic and the others acoustic. Axes: b rows, n frames, k codebooks, r rank, d width.
"""

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_cot.nn.cross_entropy import Loss, linear_cross_entropy, mask_label_weights
from mlx_cot.nn.embeddings import ResizableEmbedding

_BIAS_SCALE = 8.0  # raises the biases' effective learning rate, since they must reach log frequencies
_REGRESSION_WEIGHT = 6.0  # of the mean squared error, relative to a cross-entropy in nats


class Codebooks(nn.Module):
    """One embedding table (size, rank) for each codebook. The tables are trainable unless `is_tied`.

    Attributes:
        metric: The factor of each component (r) that restores the codec's distances between acoustic vectors.
    """

    def __init__(self, sizes: Sequence[int], rank: int, is_tied: bool) -> None:
        super().__init__()
        self.levels = [ResizableEmbedding(size, rank, scale=1.0) for size in sizes]
        if is_tied:
            self.metric = mx.ones(rank)
            self.freeze()

    def load_codec_vectors(self, codebooks: Sequence[np.ndarray]) -> None:
        """Store the leading principal components of `codebooks`, each (size, codec width).

        The last semantic component is the squared norm, which lets a dot product express a distance. The acoustic
        codebooks share one basis, so that their vectors still add up to the dequantized latent.
        """
        rank = len(self.metric)
        centered = [vectors - vectors.mean(axis=0) for vectors in codebooks]
        (semantic,), _ = _project_codebooks(centered[:1], rank - 1)
        norms = np.square(centered[0]).sum(axis=1, keepdims=True)
        tables = [np.hstack([semantic, 2 * (norms - norms.mean()) / max(norms.std(), 1e-3 * norms.mean())])]
        if len(codebooks) > 1:
            acoustic, whitening = _project_codebooks(centered[1:], rank)
            tables += acoustic
            self.metric = mx.array(whitening.min() / whitening, mx.float32)
        for level, table in zip(self.levels, tables, strict=True):
            level.weight = mx.array(table, mx.float32)

    def embed_level(self, level: int, codes: mx.array) -> mx.array:
        """Return the vectors (... r) of `codes` (...) of one codebook, and zeros where a code is negative."""
        return self.levels[level](mx.maximum(codes, 0)) * (codes >= 0)[..., None].astype(mx.float32)

    def get_vectors(self, level: int) -> mx.array:
        return self.levels[level].weight.astype(mx.float32)


class CodebookClassifier(nn.Module):
    """Predicts one codebook: its logits are a projected state times the codebook's vectors, plus a bias."""

    def __init__(self, width: int, size: int, rank: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, rank, bias=False)
        self.bias = mx.zeros(size)

    def compute_logits(self, states: mx.array, vectors: mx.array) -> mx.array:
        return mx.addmm(self.bias, self._compute_query(states), vectors.T, beta=_BIAS_SCALE)

    def compute_loss(
        self, states: mx.array, vectors: mx.array, codes: mx.array, row_weights: mx.array | None = None
    ) -> Loss:
        """Return the cross-entropy of `codes` (...), which are -1 on padding, given `states` (... d)."""
        queries = mx.concatenate([self._compute_query(states), mx.full((*codes.shape, 1), _BIAS_SCALE)], axis=-1)
        matrix = mx.concatenate([vectors, self.bias[:, None]], axis=1)
        weights = mask_label_weights(codes, row_weights=row_weights)
        return linear_cross_entropy(queries, matrix, codes, weights, training=self.training)

    def _compute_query(self, states: mx.array) -> mx.array:
        query = self.query(states).astype(mx.float32)
        return query * (2 * query.shape[-1] ** -0.5)


class AcousticRegressor(nn.Module):
    """Predicts the sum of a frame's acoustic vectors, and quantizes it as the codec would.

    The mean is more intelligible than the most probable or a sampled code of each codebook, and needs no softmax.
    """

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.output = nn.Linear(width, rank)

    def compute_loss(
        self, codebooks: Codebooks, states: mx.array, codes: mx.array, row_weights: mx.array | None = None
    ) -> Loss:
        """Return the weighted squared error for `states` (b n d) and `codes` (b n k) that are -1 on padding."""
        target = sum(codebooks.embed_level(level, codes[..., level]) for level in range(1, codes.shape[-1]))
        weights = mask_label_weights(codes[..., 1], row_weights=row_weights)
        errors = mx.square(self.output(states) - target).mean(axis=-1)
        return Loss(_REGRESSION_WEIGHT * (errors * weights).sum(), weights.sum())

    def predict_codes(self, codebooks: Codebooks, states: mx.array) -> list[mx.array]:
        """Return the codes (b n) of each acoustic codebook."""
        residual, codes = self.output(states) * codebooks.metric, []
        for level in range(1, len(codebooks.levels)):
            vectors = codebooks.get_vectors(level) * codebooks.metric
            scores = mx.addmm((vectors[:, None] @ vectors[..., None]).squeeze(), residual, vectors.T, beta=-0.5)
            codes.append(scores.argmax(axis=-1).astype(mx.int32))
            residual = residual - vectors[codes[-1]]
        return codes


class AcousticClassifiers(nn.Module):
    """Predicts each acoustic codebook given the lower ones, where the codec's vectors are unknown."""

    def __init__(self, width: int, sizes: Sequence[int], rank: int) -> None:
        super().__init__()
        self.levels = [CodebookClassifier(width, size, rank) for size in sizes[1:]]
        self.lower = [nn.Linear(rank, width, bias=False) for _ in sizes[2:]]

    def compute_loss(
        self, codebooks: Codebooks, states: mx.array, codes: mx.array, row_weights: mx.array | None = None
    ) -> Loss:
        """Return the cross-entropy of each codebook. Higher codebooks matter less, and get less weight."""
        losses = []
        for level, classifier in enumerate(self.levels, 1):
            states = self._add_lower_level(codebooks, level, states, codes[..., level - 1])
            loss = classifier.compute_loss(states, codebooks.get_vectors(level), codes[..., level], row_weights)
            losses.append(level**-0.6 * loss)
        return sum(losses[1:], losses[0])

    def predict_codes(self, codebooks: Codebooks, states: mx.array) -> list[mx.array]:
        """Return the most probable codes (b n) of each acoustic codebook."""
        codes = [mx.array(-1)]
        for level, classifier in enumerate(self.levels, 1):
            states = self._add_lower_level(codebooks, level, states, codes[-1])
            codes.append(classifier.compute_logits(states, codebooks.get_vectors(level)).argmax(-1).astype(mx.int32))
        return codes[1:]

    def _add_lower_level(self, codebooks: Codebooks, level: int, states: mx.array, lower_codes: mx.array) -> mx.array:
        """`states` already reflect codebook 0."""
        return states + self.lower[level - 2](codebooks.embed_level(level - 1, lower_codes)) if level > 1 else states


def _project_codebooks(codebooks: Sequence[np.ndarray], rank: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the centered `codebooks` in their `rank` leading components, and the factor that whitened each component.

    The whitening is partial, since small components are noisy. The sum of the codebooks has unit variance.
    """
    pooled = np.concatenate([vectors / vectors.std() for vectors in codebooks])
    basis = np.linalg.eigh(pooled.T @ pooled).eigenvectors[:, ::-1][:, :rank]
    reduced = [vectors @ np.pad(basis, [(0, 0), (0, rank - basis.shape[1])]) for vectors in codebooks]
    variances = np.sum([vectors.var(axis=0) for vectors in reduced], axis=0)
    whitening = np.maximum(variances, 1e-6 * variances.max()) ** -0.25
    whitening /= np.sqrt((variances * whitening**2).mean())
    return [vectors * whitening for vectors in reduced], whitening
