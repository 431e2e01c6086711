"""The view model of a training run."""

import base64
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlx_cot.audio.listening import wav_bytes
from mlx_cot.errors import MissingExtraError
from mlx_cot.training.checkpointing import read_metrics

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MAX_EXAMPLES = 4  # steps with samples


class LossCurve(NamedTuple):
    name: str
    color: str
    records: list[dict[str, Any]]


class AudioSample(NamedTuple):
    text: str
    audio: str | None  # a WAV file in base64
    audio_error: str | None


class RunDetails:
    """The loss curve and generated samples in a run directory."""

    def __init__(self, run: Path) -> None:
        self._run_directory = run
        self.records = read_metrics(run)
        self.title = f"Run {run.absolute().name}"
        self.curves = [LossCurve(run.absolute().name, COLORS[0], self.records)] if self.records else []

    @property
    def summary_items(self) -> list[str]:
        if not self.records:
            return ["no step yet"]
        last = self.records[-1]
        summary_items = [f"step {last['step']:,}", f"loss {last['loss']:.3f}"]
        if validated := [record for record in self.records if "validation_loss" in record]:
            best = min(validated, key=lambda record: record["validation_loss"])
            summary_items.append(f"best validation loss {best['validation_loss']:.3f}, at step {best['step']:,}")
        return summary_items

    @property
    def samples(self) -> dict[int, list[AudioSample]]:
        """The samples of a few evenly spaced steps, latest first."""
        from mlx_cot.training.samples import get_audio_path, list_sample_files

        files = list_sample_files(self._run_directory)
        steps = list(files)
        indices = np.linspace(len(steps) - 1, 0, min(_MAX_EXAMPLES, len(steps))).round().astype(int)
        return {
            step: [
                _load_sample(json.loads(line), get_audio_path(files[step], number))
                for number, line in enumerate(files[step].read_bytes().split(b"\n")[:-1], 1)
            ]
            for step in (steps[index] for index in indices)
        }


def _load_sample(row: dict[str, Any], file: Path) -> AudioSample:
    if "conversations" in row:
        text, codes = row["conversations"][-1]["text"], np.array(row["conversations"][-1]["audio_codes"])
    else:
        text, codes = row["prompt"], np.array([row["speech_tokens"], *row.get("residual_codes", [])]).T
    try:
        audio = file.read_bytes() if file.exists() else wav_bytes(codes, row.get("codec"))
    except (ValueError, OSError, MissingExtraError) as error:
        return AudioSample(text, None, str(error))
    return AudioSample(text, base64.b64encode(audio).decode(), None)
