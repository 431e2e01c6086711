"""A model under evaluation, with its generated speech cached on disk."""

import dataclasses
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mlx_cot.generation.generator import Generator
from mlx_cot.generation.options import SamplingOptions
from mlx_cot.generation.speech import Speech
from mlx_cot.models.base import SpeechModel
from mlx_cot.models.checkpoints import Checkpoint, has_checkpoint
from mlx_cot.models.fingerprint import compute_model_fingerprint
from mlx_cot.models.loading import Name, expand_model_name, load_model
from mlx_cot.models.weights import list_weight_files
from mlx_cot.plan import PlanWord
from mlx_cot.storage.cache import CacheDirectory
from mlx_cot.storage.results import ModelResultCache
from mlx_cot.tokenization.front_end import UnreadableTextError


class _SpeechRecord(msgspec.Struct):
    """The model-dependent fields of a `Speech`, as stored in the result cache."""

    prompt: str
    codes: list[list[int]]
    reasoning: str
    tags: dict[str, str]
    plan: list[PlanWord]
    durations: list[int]
    speaker: int | None
    speaker_name: str | None
    splits_compounds: bool
    stopped: bool
    problem: str | None

    @staticmethod
    def from_speech(speech: Speech) -> _SpeechRecord:
        fields = {name: getattr(speech, name) for name in _SpeechRecord.__struct_fields__}
        return msgspec.json.decode(_encode_json(fields), type=_SpeechRecord)

    def to_speech(self, model: SpeechModel) -> Speech:
        fields = msgspec.structs.asdict(self)
        fields["codes"] = np.array(self.codes, np.int32).reshape(-1, len(model.code_counts))
        return Speech(codec=model.spec.codec, **fields)


class Candidate:
    """A model under evaluation. One passed by name loads its weights lazily, at the first generation."""

    def __init__(self, model: SpeechModel | Name, name: str, checkpoint: str | int | None, base: Name | None) -> None:
        self.name = name
        self.checkpoint: Checkpoint | None = None
        if isinstance(model, SpeechModel):
            self.model = model
            return
        if has_checkpoint(path := Path(expand_model_name(model)).expanduser()):
            self.checkpoint = Checkpoint(path, checkpoint)
            # Load this exact checkpoint: a run that is still training may save a newer one.
            self.model = load_model(self.checkpoint.directory, base=base, lazy=True)
        else:
            self.model = load_model(model, checkpoint=checkpoint, base=base, lazy=True)

    def generate_speech(
        self, requests: Sequence[Mapping[str, Any]], options: SamplingOptions, cache_dir: CacheDirectory
    ) -> list[Speech]:
        """Return one `Speech` for each request, generating only those that are not in the cache."""
        sampling = dataclasses.asdict(options)

        def generate_batch(batch: list[Mapping[str, Any]]) -> list[_SpeechRecord]:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # truncation warnings; the EOS rate reports these
                return [_SpeechRecord.from_speech(speech) for speech in self._generate_batch(batch, sampling)]

        records = ModelResultCache(self._weights_file, self._fingerprint, cache_dir).get_or_compute(
            requests,
            key=lambda request: _encode_json([request, sampling]),
            compute=generate_batch,
            result_type=_SpeechRecord,
            batch_size=options.batch_size,
            label="generating",
        )
        return [record.to_speech(self.model) for record in records]

    def _generate_batch(self, batch: list[Mapping[str, Any]], sampling: dict[str, Any]) -> list[Speech]:
        """A text that the model cannot read gives speech without frames, so all its words count as errors."""
        try:
            return list(self._generator.each(batch, **sampling))
        except UnreadableTextError as error:
            if len(batch) > 1:
                return [speech for request in batch for speech in self._generate_batch([request], sampling)]
            codes = np.zeros((0, len(self.model.code_counts)), np.int32)
            return [Speech(prompt=batch[0]["text"], codes=codes, stopped=False, problem=str(error))]

    @cached_property
    def _generator(self) -> Generator:
        return Generator(self.model)

    @property
    def _weights_file(self) -> Path:
        """The file that owns the cache entries. `os.devnull` for an unsaved model, whose entries are then pruned."""
        directory = self.checkpoint.directory if self.checkpoint else self.model.base and self.model.base.directory
        is_saved = directory and os.path.isdir(directory)
        return list_weight_files(directory)[0] if directory and is_saved else Path(os.devnull)

    @cached_property
    def _fingerprint(self) -> str:
        return compute_model_fingerprint(self.model)


def _encode_json(value: Any) -> str:
    return json.dumps(value, default=lambda array: array.tolist())
