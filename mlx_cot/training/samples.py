"""Generating speech for dataset rows: the audio samples of a run, and the prompts that `evaluate` also uses."""

import importlib.util
import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mlx_cot.codecs import Codec, PretrainedCodec, sound_codec
from mlx_cot.datasets.dataset import Dataset
from mlx_cot.generation.generator import Generator
from mlx_cot.models.base import SpeechModel
from mlx_cot.plan import PlanWord
from mlx_cot.runtime.files import write_atomic

if TYPE_CHECKING:
    from mlx_cot.training.trainer import Trainer

SAMPLES_DIRECTORY = "samples"
DEFAULT_SAMPLE_COUNT = 3
_MAX_FRAMES = 500
_MAX_CODEC_BYTES = 1e9


class SampleWriter:
    """A `report` callback for `Trainer.run` that generates speech at each validation step.

    It writes samples/step-N.jsonl, and step-N-1.wav and so on. The texts are short validation rows, or training rows
    if there are none. A failure disables the samples with a warning, and training continues.

    Args:
        trainer: The run to sample from.
        count: Samples per validation; the codec is downloaded if needed. With None, there are 3 samples, or none
            without validation, and WAV files only if the codec is under 1 GB and already downloaded.
    """

    def __init__(self, trainer: Trainer, count: int | None = None) -> None:
        if count is not None and count < 0:
            raise ValueError(f"samples must be 0 or more, got {count}")
        self._trainer, self._is_count_explicit = trainer, bool(count)
        if count and not isinstance(trainer.model, SpeechModel):
            raise ValueError(f"samples={count} requires a built-in model, got {type(trainer.model).__name__}")
        if count is None:
            has_codec = isinstance(trainer.model, SpeechModel) and trainer.model.spec.codec is not None
            count = DEFAULT_SAMPLE_COUNT if has_codec and trainer.validation is not None else 0
        self._count = count

    def __call__(self, record: dict[str, Any]) -> list[Path]:
        """Write the samples if `record["step"]` is a validation step, and return the paths of the WAV files."""
        trainer, step = self._trainer, record["step"]
        if not self._count or (step != trainer.steps and step % (trainer.options.validate_every or 1)):
            return []
        try:
            return self._write_samples(trainer.model, trainer.out / SAMPLES_DIRECTORY / f"step-{step:06d}.jsonl")
        except Exception as error:  # no error in the samples may end the run
            self._count = 0
            warnings.warn(f"training continues without samples: {error}", stacklevel=2)
            return []

    def _write_samples(self, model: Any, path: Path) -> list[Path]:
        prompts = self._select_prompts(model)
        max_frames = min(_MAX_FRAMES, 2 * max(len(prompt.codes) for prompt in prompts if prompt.codes is not None))
        was_training = model.training
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # early in training, speech often reaches max_frames
                generator = Generator(model, compile=False)  # the weights change between calls
                speeches = generator([prompt.to_request() for prompt in prompts], max_frames=max_frames)
        finally:
            model.train(was_training)

        # Links are replaced, not followed, because a forked run may share them with its parent.
        path.parent.mkdir(exist_ok=True)
        lines = "".join(json.dumps(speech.row()) + "\n" for speech in speeches)
        write_atomic(path, lines.encode(), follow_symlinks=False)
        if not (self._is_count_explicit and model.spec.codec) and not _is_small_local_codec(model.spec.codec):
            return []
        audio_paths = [get_audio_path(path, number) for number in range(1, len(speeches) + 1)]
        for audio_path, speech in zip(audio_paths, speeches, strict=True):
            write_atomic(audio_path, speech.wav(), follow_symlinks=False)
        return audio_paths

    def _select_prompts(self, model: SpeechModel) -> list[RowPrompt]:
        """Take rows at the 25th percentile of length: complete sentences that are quick to generate."""
        data = self._trainer.data if self._trainer.validation is None else self._trainer.validation
        start = max(0, min(len(data) // 4, len(data) - self._count))
        indices = np.argsort(data.lengths, kind="stable")[start : start + self._count]
        return [make_row_prompt(model, data, index) for index in indices.tolist()]


class RowPrompt(NamedTuple):
    """The generation inputs of a dataset row, and its ground truth.

    Attributes:
        text: The text to synthesize.
        conditioning: `Generator` keywords for the row's voice. They omit its reasoning, which the model must generate.
        codes: The ground-truth codes, of shape (frames, levels).
        plan: The ground-truth prosody plan.
    """

    text: str
    conditioning: dict[str, Any]
    codes: np.ndarray | None = None
    plan: tuple[PlanWord, ...] = ()

    def to_request(self) -> dict[str, Any]:
        return {"text": self.text, **self.conditioning}


def make_row_prompt(model: SpeechModel, data: Dataset, index: int) -> RowPrompt:
    """Return the prompt of row `index`; for a dialogue, that of its last assistant turn.

    A speaker that `model` does not know is omitted, so generation uses the default speaker.
    """
    row = data.disable_augmentation()[index]
    decoded = data.decode(row)
    if model.capabilities.dialogue:
        turn_index = max(index for index, turn in enumerate(decoded.turns) if turn.role == "assistant")
        *earlier_turns, turn = decoded.turns[: turn_index + 1]
        history = [{"role": role, "text": text, "audio_codes": codes} for role, text, codes in earlier_turns]
        return RowPrompt(turn.text, {"voice": decoded.voice, "history": history}, turn.codes)
    conditioning: dict[str, Any] = {}
    if "speaker_ids" in row and row["speaker_ids"].item() in model.spec.speakers:
        conditioning["speaker"] = row["speaker_ids"].item()
    if model.capabilities.prosody_vector and "prosody_vecs" in row:
        conditioning["prosody"] = row["prosody_vecs"].tolist()
    return RowPrompt(decoded.prompt, conditioning, decoded.codes, tuple(data.get_plan(index)))


def list_sample_files(run_directory: Path) -> dict[int, Path]:
    """Return the samples' JSONL files by step, in ascending order."""
    paths = (run_directory / SAMPLES_DIRECTORY).glob("step-*.jsonl")
    paths_by_step = {path.stem.removeprefix("step-"): path for path in paths}
    return dict(sorted((int(step), path) for step, path in paths_by_step.items() if step.isdecimal()))


def get_audio_path(rows_file: Path, number: int) -> Path:
    """Return the WAV path for line `number`, counted from 1, of the JSONL file `rows_file`."""
    return rows_file.with_name(f"{rows_file.stem}-{number}.wav")


def _is_small_local_codec(codec: Codec | None) -> bool:
    """Return whether `codec` can decode without a download, and without much memory beyond the training budget."""
    try:
        decoder = sound_codec(codec)
        if not isinstance(decoder, PretrainedCodec):
            return True
        if importlib.util.find_spec("mlx_audio") is None:
            return False
        return sum(path.stat().st_size for path in decoder.get_local_files()) < _MAX_CODEC_BYTES
    except ValueError, OSError:
        return False
