"""`--audio-directory`: the evaluated audio as WAV files, for outside scorers."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_cot.audio.listening import encode_wav
from mlx_cot.evaluation.asr import AudioCache
from mlx_cot.generation.speech import Speech

if TYPE_CHECKING:
    from mlx_cot.evaluation.results import ModelResult

_BATCH_SIZE = 8


def validate_audio_directory(directory: Path) -> None:
    if directory.exists() and not (directory.is_dir() and not any(directory.iterdir())):
        raise FileExistsError(f"audio directory {directory} is not empty: choose a new one")
    if not directory.parent.is_dir():
        raise FileNotFoundError(f"cannot create {directory}: {directory.parent} is not a directory")


def write_model_audio(directory: Path, number: int, model: ModelResult, audio_cache: AudioCache) -> None:
    """Write the speech of the `number`th model, from 1, and with the first the references. Append to manifest.jsonl."""
    name = f"{number}-{re.sub(r'[^\w.]+', '-', model.name).strip('-.')[-60:]}"
    files = _write_wav_files(directory, name, [sentence.said.speech for sentence in model.sentences], audio_cache)
    references = [sentence.reference.speech for sentence in model.sentences if sentence.reference]
    reference_files = _write_wav_files(directory, "reference", references * (number == 1), audio_cache)
    with (directory / "manifest.jsonl").open("a") as manifest:
        for model_name, paths in ((None, reference_files), (model.name, files)):
            for path, sentence in zip(paths, model.sentences, strict=False):
                print(json.dumps({"audio": path, "model": model_name, "text": sentence.text}), file=manifest)


def _write_wav_files(directory: Path, name: str, speeches: Sequence[Speech], audio_cache: AudioCache) -> list[str]:
    paths: list[str] = []
    for start in range(0, len(speeches), _BATCH_SIZE):
        (directory / name).mkdir(exist_ok=True)
        for waveform in audio_cache.decode_batch(speeches[start : start + _BATCH_SIZE]):
            paths.append(f"{name}/{len(paths) + 1:04d}.wav")
            (directory / paths[-1]).write_bytes(encode_wav(*waveform))
    return paths
