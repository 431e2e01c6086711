"""The training loop."""

import dataclasses
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import numpy as np

from mlx_cot.batching.iterator import iterate_batches
from mlx_cot.batching.options import BatchOptions
from mlx_cot.datasets.batch import Batch
from mlx_cot.datasets.dataset import Dataset
from mlx_cot.models.base import SpeechModel
from mlx_cot.models.base_weights import verify_frozen_weights
from mlx_cot.models.checkpoints import OPTIMIZER, format_checkpoint_name, list_checkpoints, needs_base
from mlx_cot.models.loading import resolve_model_name
from mlx_cot.models.metadata import TrainingRecord
from mlx_cot.models.weights import BaseWeights
from mlx_cot.options import document_options
from mlx_cot.runtime import memory
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.runtime.views import get_display_module
from mlx_cot.training import checkpointing, distributed, model_setup, option_resolution, resuming
from mlx_cot.training.data import (
    build_metadata,
    count_frames,
    describe_held_out_rows,
    get_initial_record,
    partition_rows,
    resolve_validation_fraction,
    skip_mismatched_plans,
)
from mlx_cot.training.memory_planner import MicroBatchPlan, plan_micro_batches
from mlx_cot.training.optimizer import AdamW, compute_learning_rate, initialize_optimizer, make_default_optimizer
from mlx_cot.training.options import TrainOptions
from mlx_cot.training.step import TrainStep, add_row_inputs, compute_mean_losses, validate

type MetricsRecord = dict[str, Any]


class Trainer:
    """Trains a model on a dataset, with validation, checkpoints and exact resuming.

    Under `mlx.launch`, every rank must create the same Trainer and call `run`. Only rank 0 writes files.

    Args:
        data: The training rows.
        out: The run directory.
        model: A name as for `train --model`, a model from `load_model`, or any `nn.Module` whose `losses(batch)`
            returns `{name: Loss}`. A module is trained in place.
        optimizer: Replaces the default AdamW, and keeps its own learning rate or schedule.
        validation: The validation rows. By default, `validation_fraction` of `data` is held out.
        batches: Keywords for `iterate_batches`. Its `seed` also seeds weight initialization and dropout.
        resume: Continue from the latest checkpoint in `out`. Omitted options, `batches` keywords and `notes` keep the
            run's values.
        allow_changes: Permit resuming with other optimizer settings or with added rows.
        notes: Any JSON value to store in the checkpoints.

    Attributes:
        step: The number of completed optimizer steps.
        steps: The total number of steps in the run.
    """

    @document_options(TrainOptions)
    def __init__(
        self,
        data: Dataset,
        out: str | os.PathLike[str],
        *,
        model: nn.Module | str | os.PathLike[str] | None = None,
        optimizer: optimizers.Optimizer | None = None,
        validation: Dataset | None = None,
        batches: Mapping[str, Any] | None = None,
        resume: bool = False,
        allow_changes: bool = False,
        notes: Any = None,
        **options: Any,
    ) -> None:
        self.out = Path(out).expanduser()
        self.group = mx.distributed.init()
        self._resume = resume
        self._notes = notes
        self._is_caller_owned_model = isinstance(model, SpeechModel)
        self._uses_default_optimizer = optimizer is None
        self._optimizer_name = type(optimizer or AdamW()).__name__

        # The options and the initial weights, from the arguments or from the checkpoint.
        if not (model is None or isinstance(model, nn.Module)):
            model = resolve_model_name(model, is_resumed=resume)
        batch_options = dict(batches or {})
        self.options = option_resolution.parse_options(options, batch_options, model, optimizer)
        checkpoint = checkpointing.find_resume_checkpoint(self.out, resume)
        if checkpoint:
            model = resuming.load_resumed_model(checkpoint, model)
            self.options = resuming.inherit_options(self.options, options, checkpoint, validation is not None)
            batch_options = resuming.inherit_batch_options(batch_options, checkpoint)
            self._notes = checkpoint.state["notes"] if notes is None else notes
        else:
            model, self.options = model_setup.load_initial_model(model, self.options, self.out)
        self._defaulted_options = resuming.list_defaulted_options(self.options)
        self._cooldown_offset = resuming.get_cooldown_offset(checkpoint) if checkpoint else 0

        # The training and validation rows. Format 1 stored no speaker names, so its ids cannot identify new speakers.
        if isinstance(model, SpeechModel) and not (checkpoint and checkpoint.written_format == 1):
            data = data.with_speakers(model.spec.speakers)
        training_record = get_initial_record(model, checkpoint)
        self.data, self.validation = skip_mismatched_plans(*self._split_data(data, validation, training_record))
        self._metadata = build_metadata(training_record, self.data)
        self._held_out_rows = describe_held_out_rows(self.validation)
        self._validation_fingerprint = None if self.validation is None else compute_digest(self.validation.describe())

        # The batch iterator and the position in the run.
        batch_options = option_resolution.resolve_batch_options(self.data, batch_options, self.options.epochs)
        self._batches = iterate_batches(self.data, **batch_options)
        self._batches_per_step = self.options.accumulate * self.group.size()
        self.seed: int = self._batches.options.seed
        self.step = 0
        self._trained_frames: int | None = checkpoint.state.get("trained_frames") if checkpoint else 0
        self._best = checkpointing.BestCheckpoint()
        if checkpoint:
            self.step = resuming.restore_position(
                checkpoint,
                self._batches,
                self.options,
                optimizer_name=self._optimizer_name,
                batches_per_step=self._batches_per_step,
                allow_changes=allow_changes,
            )
            self._best = checkpointing.BestCheckpoint.from_checkpoint(checkpoint, self._validation_fingerprint)
        self.options = model_setup.resolve_corpus_options(model, self.options, self._batches)
        self.steps = option_resolution.count_total_steps(self.options, self._batches, self.step, self._batches_per_step)

        # The model and the optimizer.
        mx.random.seed(self.seed % 2**64)
        self.model, self.options = model_setup.prepare_model(
            model, self.data, self.validation, self.options, total_steps=self.steps, is_resumed=checkpoint is not None
        )
        if options.get("backbone_learning_rate") and (allow_changes or not checkpoint):
            option_resolution.validate_backbone_learning_rate(self.model, options["backbone_learning_rate"])
        self.optimizer = optimizer or make_default_optimizer(self.options)
        optimizer_state = checkpoint.read_arrays(OPTIMIZER) if checkpoint else {}
        initialize_optimizer(self.optimizer, self.model.trainable_parameters(), optimizer_state)

    @property
    def batch_options(self) -> BatchOptions:
        """The resolved options of the run's iterator."""
        return self._batches.options

    @property
    def best(self) -> dict[str, Any] | None:
        """The `step` and `loss` of the lowest validation loss, or None before the first validation."""
        return self._best.record

    def run(
        self,
        report: Callable[[MetricsRecord], object] = lambda record: None,
        log: Callable[[str], object] = lambda message: None,
    ) -> Any:
        """Train until step `steps`, and return the model in eval mode.

        Args:
            report: Called on rank 0 with each step's metrics, as written to metrics.jsonl.
            log: Called with the memory planner's messages, before the first step.

        Raises:
            KeyboardInterrupt: On SIGINT, SIGTERM or SIGHUP, after saving a checkpoint.
        """
        with memory.bounded_cache(), distributed.wrap_rank_errors(), closing(self._batches), ExitStack() as stack:
            if not distributed.is_equal_on_all_ranks(self._compute_run_fingerprint()):
                raise ValueError("the ranks differ in data, options or checkpoint: use the same files on every machine")
            if self.step < self.steps:
                plan, train_step = plan_micro_batches(self.model, self.optimizer, self._batches, self.options, log)
                if self._is_caller_owned_model and needs_base(self.model):
                    verify_frozen_weights(cast(SpeechModel, self.model))
                metrics = None
                if self.group.rank() == 0:
                    metrics = checkpointing.open_run_directory(self.out, self.model, self.step, self._resume)
                    stack.callback(metrics.close)
                self.model.training_metadata = self._metadata
                with distributed.defer_interrupts() as stop_requested:
                    self._run_loop(train_step, plan, metrics, report, stop_requested)
        self._update_base_weights()
        return self.model.eval()

    def _run_loop(
        self,
        train_step: TrainStep,
        plan: MicroBatchPlan,
        metrics: checkpointing.MetricsFile | None,
        report: Callable[[MetricsRecord], object],
        stop_requested: threading.Event,
    ) -> None:
        """Train, validate, report and save. `metrics` is None except on rank 0."""
        if (validation := self.validation) is not None:
            self._best.refresh_loss(
                self.out, self.model, lambda: validate(self.model, validation, plan.max_tokens)["loss"]
            )
        report_error: OSError | None = None
        while self.step < self.steps:
            record, micro_batch = self._run_step(train_step, plan)
            should_stop = distributed.all_reduce_any(stop_requested.is_set()) and self.step < self.steps

            if validation is not None and self._is_due(self.options.validate_every):
                record |= self._run_validation(validation, plan.max_tokens)

            if metrics:
                metrics.write(record)
                try:
                    report(record)
                except OSError as error:  # a closed terminal or pipe: save first, as on the SIGHUP that may follow
                    report_error = error
                    stop_requested.set()

            is_best = self.best is not None and self.best["step"] == self.step
            # The checkpoint of step 1 records the settings, and detects an unwritable directory early.
            if should_stop or is_best or self.step == 1 or self._is_due(self.options.save_every):
                # The step's loss was computed before the update, so it does not show that the new weights are finite.
                self._check_finite(compute_mean_losses(self.model, [micro_batch]))
                self._save_checkpoint(metrics)

            if should_stop:
                raise report_error or KeyboardInterrupt
        if report_error:
            raise report_error

    def _run_step(self, train_step: TrainStep, plan: MicroBatchPlan) -> tuple[MetricsRecord, Batch]:
        """Take one optimizer step. Return its metrics and its first micro-batch."""
        start_time, epoch = time.perf_counter(), self._batches.epoch
        # Every rank collates the whole stream, which is cheap, so steps stay full across an epoch boundary.
        batches = list(islice(iter(lambda: next(self._batches, None), None), self._batches_per_step))
        token_count = sum(int(np.count_nonzero(batch["attention_mask"])) for batch in batches)
        if self._trained_frames is not None:  # release 0.2 did not count them
            self._trained_frames += sum(count_frames(batch, self.data) for batch in batches)
        local_batches = batches[self.group.rank() :: self.group.size()]
        step_batches = [add_row_inputs(self.model, batch, self.data) for batch in local_batches or batches[:1]]
        micro_batches = [split for batch in step_batches for split in plan.split_batch(batch)]

        self.step += 1
        if self._uses_default_optimizer:
            self.optimizer.learning_rate = compute_learning_rate(
                self.step, self.steps, self.options, self._cooldown_offset
            )
        key = mx.array(np.random.SeedSequence([self.seed, self.step]).generate_state(2))
        losses = train_step(micro_batches, key, is_placeholder=not local_batches)
        self._check_finite(losses)
        record = {
            "step": self.step,
            **losses,
            "learning_rate": float(self.optimizer.learning_rate),
            "epoch": epoch,
            "tokens": token_count,
            "tokens_per_second": token_count / (time.perf_counter() - start_time),
            "peak_memory_bytes": memory.get_peak_bytes(),
        }
        return record, micro_batches[0]

    def _run_validation(self, data: Dataset, max_tokens: int) -> MetricsRecord:
        losses = validate(self.model, data, max_tokens)
        record = {f"validation_{name}": value for name, value in losses.items()}
        self._check_finite(record)
        self._best.record_loss(self.step, losses["loss"])
        return record

    def _save_checkpoint(self, metrics: checkpointing.MetricsFile | None) -> None:
        if metrics:
            metrics.sync()
            checkpointing.save_checkpoint(self.out, self.model, self.optimizer.state, self._build_state())
            checkpointing.delete_old_checkpoints(self.out, self.options.keep, self._best.protected_steps)
        distributed.wait_for_all_ranks()  # mlx.launch terminates every rank once one exits, even during a save
        self._update_base_weights()

    def _build_state(self) -> dict[str, Any]:
        """Return the trainer's fields of state.json."""
        return {
            "step": self.step,
            "trained_frames": self._trained_frames,
            "best": self.best,
            "previous_best_steps": self._best.previous_steps,
            "options": dataclasses.asdict(self.options),
            "defaulted_options": self._defaulted_options,
            "cooldown_offset": self._cooldown_offset,
            "prefetch": self._batches.options.prefetch,
            "optimizer": self._optimizer_name,
            "batches_per_step": self._batches_per_step,
            "seed": self.seed,
            "iterator": self._batches.state_dict(),
            "validation": self._validation_fingerprint,
            "held_out": self._held_out_rows,
            "notes": self._notes,
        }

    def _split_data(
        self, data: Dataset, validation: Dataset | None, record: TrainingRecord
    ) -> tuple[Dataset, Dataset | None]:
        fraction = self.options.validation_fraction
        if validation is not None and fraction:
            raise ValueError(f"pass validation or validation_fraction={fraction}, not both")
        if validation is None and fraction is None:
            fraction = resolve_validation_fraction(data, record)
            self.options = dataclasses.replace(self.options, validation_fraction=fraction)
        return partition_rows(data, validation, fraction or 0.0, record)

    def _is_due(self, interval: int | None) -> bool:
        return self.step == self.steps or self.step % (interval or 1) == 0

    def _check_finite(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            if not math.isfinite(value):
                saved = list_checkpoints(self.out)
                hint = f"{saved[max(saved)]} is intact. Try --resume --allow-changes and" if saved else "Try"
                raise ValueError(f"{name} is {value} at step {self.step}. {hint} a lower --learning-rate")

    def _update_base_weights(self) -> None:
        """A model with no frozen weights now equals its latest checkpoint, which a later Trainer can start from."""
        if isinstance(self.model, SpeechModel) and not needs_base(self.model):
            latest = self.out / format_checkpoint_name(self.step)
            self.model.base, self.model.tuning = BaseWeights.from_directory(str(latest), latest), None

    def _compute_run_fingerprint(self) -> str:
        """Hash what all ranks must agree on, which excludes machine-specific paths and memory settings."""
        options = dataclasses.replace(self.options, model=None, memory=None, gradient_checkpointing=None)
        base = self.model.base.fingerprint if needs_base(self.model) else None
        return compute_digest(repr((self.step, options, base, self._batches.state_dict())))

    def _repr_html_(self) -> str | None:
        return get_display_module().show_run(self.out)._repr_html_() if self.step else None
