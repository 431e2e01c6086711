"""A digest of everything in a model that its speech depends on, for the keys of cached results."""

import dataclasses

import mlx.core as mx
import numpy as np

from mlx_cot.models.base import SpeechModel
from mlx_cot.nn.ops import list_arrays
from mlx_cot.nn.precision import evaluate_weights
from mlx_cot.runtime.hashing import compute_digest


def compute_model_fingerprint(model: SpeechModel) -> str:
    """Return a digest of the in-memory weights and configuration, which may differ from the model's files."""
    evaluate_weights(model)
    weights = [compute_digest(np.asarray(array.flatten().view(mx.uint8))) for array in list_arrays(model.parameters())]
    metadata = [model.spec.to_json(), model.spec.vocab.fingerprint, dataclasses.asdict(model.statistics)]
    return compute_digest(weights, metadata, model.training_metadata.default_reference, vars(model.config))
