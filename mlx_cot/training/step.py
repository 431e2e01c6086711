"""The training step and the validation pass.

Losses are normalized by counts summed over all micro-batches and ranks, so a step equals one step on a single batch
of all their rows.
"""

import inspect
from annotationlib import Format
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import numpy as np
from mlx.utils import tree_flatten, tree_map

from mlx_cot.batching.iterator import iterate_batches
from mlx_cot.datasets.batch import Batch
from mlx_cot.datasets.dataset import Dataset
from mlx_cot.models.base import SpeechModel
from mlx_cot.nn.cross_entropy import Loss
from mlx_cot.runtime.memory import bounded_cache
from mlx_cot.training.distributed import all_reduce_sum

type LossTerms = dict[str, mx.array]

DEFAULT_MAX_GRAPHS = 64


class TrainStep:
    """One optimizer step, with gradient accumulation and data-parallel reduction.

    Args:
        model: A module whose `losses(batch)` returns `{name: Loss}`.
        optimizer: An initialized optimizer.
        clip: The maximum gradient norm; 0 disables clipping.
        compile: Whether to use `mx.compile`. MLX keeps one traced graph per input signature in host memory, so only
            the first `max_graphs` signatures are compiled, and any others run uncompiled.
    """

    def __init__(
        self, model: nn.Module, optimizer: optimizers.Optimizer, *, clip: float = 1, compile: bool = True
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.max_graphs = DEFAULT_MAX_GRAPHS if compile else 0
        self.compiled_signatures: set[Hashable] = set()
        self._clip = clip
        self._takes_key = "key" in inspect.signature(model.losses, annotation_format=Format.FORWARDREF).parameters
        # Built-in models sample only from `key`. Custom models may use MLX's global random state, as nn.Dropout does.
        self._uses_global_state = not isinstance(model, SpeechModel)

        def compile_with_state(function: Callable[..., Any], *state: Any) -> Any:
            return mx.compile(function, inputs=list(state), outputs=list(state)) if compile else function

        state = [model.state, mx.random.state] if self._uses_global_state else [model.state]
        self._compiled_counts = compile_with_state(self._compute_batch_counts, *state)
        self._compiled_gradient = compile_with_state(self._compute_batch_gradient, *state)
        self._compiled_update = compile_with_state(self._apply_gradients, model.state, optimizer.state)

    def __call__(self, batches: Sequence[Batch], key: mx.array, is_placeholder: bool = False) -> dict[str, float]:
        """Update the model, and return `loss`, its terms and `gradient_norm`, all from before the update.

        Args:
            batches: This rank's micro-batches.
            key: The step's MLX random key.
            is_placeholder: Contribute zeros. A rank with no batch passes any batch with this flag, to join the
                all-reduce.
        """
        mean_losses, gradients = self.compute_gradients(batches, key, is_placeholder)
        norm = self._compiled_update(gradients)
        del gradients  # lets the update reuse their buffers
        mx.eval(norm, mean_losses, self.model.state, self.optimizer.state)
        return _make_loss_record(mean_losses) | {"gradient_norm": float(norm)}

    def compute_gradients(
        self, batches: Sequence[Batch], key: mx.array, is_placeholder: bool = False
    ) -> tuple[LossTerms, Any]:
        """Return the mean loss terms and the gradients over all ranks. For one batch on one rank, both stay lazy."""
        self.model.train()
        batches = [prepare_batch(self.model, batch, key) for batch in batches]
        if len(batches) == mx.distributed.init().size() == 1:
            return next(self._map_batches(self._dispatch_gradient, batches, key, None))

        def sum_over_step(function: Callable[..., Any], *arguments: Any) -> Any:
            local_sum = _accumulate_trees(self._map_batches(function, batches, key, *arguments))
            return all_reduce_sum(tree_map(mx.zeros_like, local_sum) if is_placeholder else local_sum)

        return sum_over_step(self._dispatch_gradient, sum_over_step(self._dispatch_counts))

    def run_dry_step(self, batch: Batch) -> None:
        """Compute and discard the gradients of `batch` on this rank, to measure the peak memory."""
        self.model.train()
        key = mx.zeros(2, mx.uint32)
        mx.eval(self._dispatch_gradient(prepare_batch(self.model, batch, key), key, None))

    def _map_batches(
        self, function: Callable[..., Any], batches: Sequence[Batch], key: mx.array, *arguments: Any
    ) -> Iterator[Any]:
        for index, batch in enumerate(batches):
            if self._uses_global_state:
                mx.random.seed(hash((*np.asarray(key).tolist(), mx.distributed.init().rank(), index)) % 2**64)
            yield function(batch, key, *arguments)

    def _dispatch_counts(self, batch: Batch, key: mx.array) -> LossTerms:
        is_compiled = self._reserve_graph(batch, has_counts=True)
        return (self._compiled_counts if is_compiled else self._compute_batch_counts)(batch, key)

    def _dispatch_gradient(self, batch: Batch, key: mx.array, step_counts: LossTerms | None) -> tuple[LossTerms, Any]:
        is_compiled = self._reserve_graph(batch, has_counts=step_counts is not None)
        return (self._compiled_gradient if is_compiled else self._compute_batch_gradient)(batch, key, step_counts)

    def _reserve_graph(self, batch: Batch, has_counts: bool) -> bool:
        """Return whether this input signature is compiled, admitting it if `max_graphs` allows."""
        signature = has_counts, *((name, np.shape(value)) for name, value in dict(tree_flatten(batch)).items())
        if len(self.compiled_signatures) < self.max_graphs:
            self.compiled_signatures.add(signature)
        return signature in self.compiled_signatures

    def _compute_losses(self, batch: Batch, key: mx.array) -> Mapping[str, Loss]:
        return _validate_losses(self.model.losses(batch, key=key) if self._takes_key else self.model.losses(batch))

    def _compute_batch_counts(self, batch: Batch, key: mx.array) -> LossTerms:
        # The counts depend only on the batch and MLX is lazy, so the forward pass is never evaluated.
        return {name: loss.counts for name, loss in self._compute_losses(batch, key).items()}

    def _compute_batch_gradient(
        self, batch: Batch, key: mx.array, step_counts: LossTerms | None
    ) -> tuple[LossTerms, Any]:
        """Return the loss terms and gradients of `batch`, normalized by `step_counts`, or by its counts if None."""

        def compute_total_loss() -> tuple[mx.array, LossTerms]:
            mean_losses = {
                name: Loss(sums, step_counts[name] if step_counts else counts).mean()
                for name, (sums, counts) in self._compute_losses(batch, key).items()
            }
            return mx.stack(list(mean_losses.values())).sum(), mean_losses

        (_, mean_losses), gradients = nn.value_and_grad(self.model, compute_total_loss)()
        return mean_losses, gradients

    def _apply_gradients(self, gradients: Any) -> mx.array:
        clipped, norm = optimizers.clip_grad_norm(gradients, self._clip)
        self.optimizer.update(self.model, clipped if self._clip else gradients)
        return norm


@bounded_cache()
def validate(model: nn.Module, data: Dataset, max_tokens: int = 2048) -> dict[str, float]:
    """Return the mean `loss` and its terms (`NAME_loss`) over each row once, without dropout or augmentation.

    Under `mlx.launch`, every rank must call it and evaluates one shard of the rows.

    Args:
        model: A module whose `losses(batch)` returns `{name: Loss}`.
        data: The rows to evaluate.
        max_tokens: Padded positions per batch, raised to the longest row's length if that is greater.
    """
    data = data.disable_augmentation()
    if isinstance(model, SpeechModel):
        model.extend_config(data.spec, [])  # raises if the rows are incompatible with the model
        data = data.with_speakers(model.spec.speakers)
    max_tokens = max(max_tokens, int(data.lengths.max()))
    # The mean is independent of the order, and the default seeded shuffle buckets by length, which minimizes padding.
    batches = iterate_batches(data, max_tokens=max_tokens)
    return compute_mean_losses(model, (add_row_inputs(model, batch, data) for batch in batches))


def compute_mean_losses(model: nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
    """Return `loss` and its terms in eval mode, over the `batches` of all ranks. Each rank needs at least one."""
    was_training = model.training
    model.eval()
    try:
        losses = _accumulate_trees(
            dict(_validate_losses(model.losses(prepare_batch(model, batch)))) for batch in batches
        )
    finally:
        model.train(was_training)
    return _make_loss_record({name: loss.mean() for name, loss in all_reduce_sum(losses).items()})


def add_row_inputs(model: nn.Module, batch: Batch, data: Dataset) -> Batch:
    """Apply `SpeechModel.add_row_inputs`. A custom module gets `batch` as is."""
    return model.add_row_inputs(batch, data) if isinstance(model, SpeechModel) else batch


def prepare_batch(model: nn.Module, batch: Batch, key: mx.array | None = None) -> Batch:
    """Apply `SpeechModel.prepare_batch`, which cannot run inside `mx.compile`. A custom module gets `batch` as is."""
    return model.prepare_batch(batch, key) if isinstance(model, SpeechModel) else batch


def _validate_losses(losses: Any) -> Mapping[str, Loss]:
    if not isinstance(losses, Mapping) or not losses or not all(isinstance(loss, Loss) for loss in losses.values()):
        raise TypeError(
            "losses(batch) must return a non-empty {name: Loss(sums, counts)}: use the losses of mlx_cot.training"
        )
    return losses


def _accumulate_trees(trees: Iterable[Any]) -> Any:
    """Sum `trees`, evaluating after each so that only one batch's activations are alive at a time."""
    total = None
    for tree in trees:
        total = tree if total is None else tree_map(mx.add, total, tree)
        del tree
        mx.eval(total)
    return total


def _make_loss_record(mean_losses: LossTerms) -> dict[str, float]:
    terms = {f"{name}_loss": float(mean) for name, mean in mean_losses.items()}
    return {"loss": sum(terms.values()), **terms}
