"""Numerical agreement of a device with the CPU. Each case trains a tiny model, then runs its checkpoint on both."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlx_cot.benchmark.synthetic import CorpusShape, SyntheticRowGenerator
from mlx_cot.datasets.batch import to_numpy
from mlx_cot.datasets.dataset import Dataset
from mlx_cot.generation.generator import Generator
from mlx_cot.layouts.dialogue import DialogueDataset
from mlx_cot.layouts.flat import FlatDataset
from mlx_cot.layouts.frames import FrameDataset
from mlx_cot.models.loading import load_model
from mlx_cot.training.optimizer import AdamW
from mlx_cot.training.step import TrainStep
from mlx_cot.training.trainer import Trainer

_SHAPE = CorpusShape(
    median_words=3, spread=0.2, frames_per_word=4, codebook_sizes=(32,) * 3, reasoning_words=2, speakers=2
)
# The model overfits a few rows, so that logit margins are too wide for rounding to change a greedy choice.
_TRAINING_ROW_COUNT, _TEST_ROW_COUNT, _STEPS = 3, 4, 80
_MIN_NORM_FRACTION = 0.01  # of the total gradient norm: the minimum denominator of a weight's relative error


class AgreementCase(NamedTuple):
    open_dataset: Callable[..., Dataset]
    backbone: str
    tuning: dict[str, Any] | None = None
    # Relative error. The newest chips multiply float32 with a 10-bit mantissa; a faulty kernel's error is about 1.
    tolerance: float = 0.02


_DIALOGUE = partial(DialogueDataset, channels=3, tts_system_prompt="", delay_tokens_len=32)
CASES = {
    "transformer, frames": AgreementCase(FrameDataset, "transformer"),
    "Mamba-2, frames": AgreementCase(FrameDataset, "mamba2"),
    "Mamba-2, delay": AgreementCase(partial(FrameDataset, aligned=False), "mamba2"),
    "transformer, flat": AgreementCase(FlatDataset, "transformer"),
    "transformer, dialogue": AgreementCase(_DIALOGUE, "transformer"),
    "Mamba-2, LoRA, bfloat16": AgreementCase(FrameDataset, "mamba2", {"lora_rank": 4}, tolerance=0.2),
    "dialogue, LoRA, 4 bits": AgreementCase(_DIALOGUE, "transformer", {"lora_rank": 4, "quantize": 4}, tolerance=0.2),
}


class DeviceOutputs(NamedTuple):
    loss: float
    gradients: dict[str, np.ndarray]
    frames: list[np.ndarray]


class TrainedCase:
    """A tiny model trained for `case` in `directory`."""

    def __init__(self, case: AgreementCase, directory: Path) -> None:
        row_generator = SyntheticRowGenerator(_SHAPE)
        is_dialogue = case.open_dataset is _DIALOGUE
        rows = [
            row_generator.make_dialogue_row() if is_dialogue else row_generator.make_speech_row()
            for _ in range(_TRAINING_ROW_COUNT + _TEST_ROW_COUNT)
        ]
        if is_dialogue:
            rows = [{"conversations": row["conversations"][-1:]} for row in rows]
        self._data = case.open_dataset(rows, tokenizer="bytes")
        self._requests = [_make_request(row) for row in rows[:_TRAINING_ROW_COUNT]]

        training_data = self._data.select(range(_TRAINING_ROW_COUNT))
        batches = {"batch_size": _TRAINING_ROW_COUNT, "max_shapes": None}
        train = partial(Trainer, training_data, batches=batches, compile=False, save_every=_STEPS)
        self._run_directory = directory / "run"
        train(self._run_directory, model="tiny", backbone=case.backbone, steps=_STEPS).run()
        if case.tuning:
            base, self._run_directory = self._run_directory, directory / "tuned"
            train(self._run_directory, model=base, steps=_STEPS // 4, **case.tuning).run()

    def compute_outputs(self, device: mx.DeviceType) -> DeviceOutputs:
        """Return loss, gradients and greedy frames on `device`. The CPU runs uncompiled, to need no C++ compiler."""
        compile = device != mx.cpu
        with _use_device(device, compile):
            model = load_model(self._run_directory)
            batch = self._data.collate(range(_TRAINING_ROW_COUNT, len(self._data)))
            losses, gradients = TrainStep(model, AdamW(), compile=compile).compute_gradients([batch], mx.random.key(0))
            loss, flat_gradients = sum(map(float, losses.values())), to_numpy(dict(tree_flatten(gradients)))
            speeches = Generator(model, compile)(self._requests, temperature=0, repetition_penalty=1)
        return DeviceOutputs(loss, flat_gradients, [speech.codes for speech in speeches])


def _make_request(row: dict[str, Any]) -> dict[str, Any]:
    if "conversations" in row:
        return {"text": row["conversations"][0]["text"]}
    return {"text": row["prompt"], "speaker": row["speaker_id"]}


@contextmanager
def _use_device(device: mx.DeviceType, compile: bool) -> Iterator[None]:
    previous_device = mx.default_device()
    mx.set_default_device(device)
    if not compile:
        mx.disable_compile()
    try:
        yield
    finally:
        mx.enable_compile()
        mx.set_default_device(previous_device)


def compare_outputs(actual: DeviceOutputs, expected: DeviceOutputs, tolerance: float) -> dict[str, Any]:
    """Return the relative loss error, the largest relative gradient error and the number of equal frames.

    `agrees` is true if both errors are within `tolerance` and all frames are equal. NaN never agrees.
    """
    norms = {name: float(np.linalg.norm(gradient)) for name, gradient in expected.gradients.items()}
    floor = _MIN_NORM_FRACTION * float(np.linalg.norm(list(norms.values())))
    errors = {
        name: float(np.linalg.norm(actual.gradients[name] - gradient)) / max(norms[name], floor)
        for name, gradient in expected.gradients.items()
    }
    worst = list(errors)[np.argmax(list(errors.values()))]  # argmax treats NaN as the maximum
    loss_error = abs(actual.loss - expected.loss) / expected.loss

    pairs = list(zip(actual.frames, expected.frames, strict=True))
    frame_count = sum(max(len(actual_codes), len(expected_codes)) for actual_codes, expected_codes in pairs)
    equal_frame_count = sum(np.array_equal(one, other) for pair in pairs for one, other in zip(*pair, strict=False))
    return {
        "agrees": loss_error <= tolerance and errors[worst] <= tolerance and equal_frame_count == frame_count,
        "loss_error": loss_error,
        "gradient_error": errors[worst],
        "worst_weight": worst,
        "equal_frames": equal_frame_count,
        "frames": frame_count,
    }


def check_case(name: str, directory: Path) -> dict[str, Any]:
    """Train `CASES[name]` in `directory`, and compare the default device with the CPU."""
    trained = TrainedCase(CASES[name], directory)
    return compare_outputs(
        trained.compute_outputs(mx.default_device().type), trained.compute_outputs(mx.cpu), CASES[name].tolerance
    )
