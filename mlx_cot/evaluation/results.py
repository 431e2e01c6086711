"""Evaluation results per sentence and per model, and the differences between groups of models."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mlx_cot.evaluation.adherence import FEATURES, ROW_PROSODY
from mlx_cot.evaluation.groups import RunGroup, compare_groups, group_models
from mlx_cot.evaluation.runs import RunDescription
from mlx_cot.evaluation.scores import Score, compute_confidence_interval, make_ratio_score
from mlx_cot.evaluation.wer import Errors
from mlx_cot.generation.speech import Speech
from mlx_cot.models.metadata import Coverage
from mlx_cot.runtime.version import __version__
from mlx_cot.runtime.views import get_display_module

_UTTERANCE_METRICS = ("wer", "cer", "speaker_similarity")
_METRICS = (*(prefix + name for name in _UTTERANCE_METRICS for prefix in ("", "reference_")), "ended", "length_ratio")


class ScoredUtterance(NamedTuple):
    """An utterance, its ASR transcript, its word and character errors, and its speaker similarity."""

    speech: Speech
    text: str
    errors: Errors
    character_errors: Errors
    speaker_similarity: float | None

    @property
    def wer(self) -> float:
        return self.errors.wrong / max(1, self.errors.words)


class SentenceResult(NamedTuple):
    """The generated utterance (`said`) and the codec resynthesis (`reference`) of one sentence."""

    text: str  # as written, which is the reference of WER
    said: ScoredUtterance
    reference: ScoredUtterance | None  # codec resynthesis of the row's ground-truth codes
    language: str

    def to_json(self) -> dict[str, Any]:
        speech, reference = self.said.speech, self.reference
        return {
            "text": self.text,
            "spoken": speech.prompt,
            "language": self.language,
            "heard": self.said.text,
            **self.said.errors._asdict(),
            "wrong_characters": self.said.character_errors.wrong,
            "characters": self.said.character_errors.words,
            "speaker_similarity": self.said.speaker_similarity,
            "ended": speech.stopped,
            "frames": len(speech.codes),
            "reference_heard": reference.text if reference else None,
            "reference_wrong": reference.errors.wrong if reference else None,
            "reference_frames": len(reference.speech.codes) if reference else None,
        }


@dataclass(frozen=True, eq=False)
class ModelResult:
    """One model's sentences, losses and adherence."""

    name: str
    checkpoint: Path | None
    step: int | None
    run: RunDescription
    sampling: dict[str, Any]  # the resolved values
    sentences: list[SentenceResult] = field(repr=False)
    losses: dict[str, float]  # empty for plain texts
    trained_row_count: int | None  # scored rows in the model's training record; None for plain texts or no record
    training_record: Coverage
    adherence: dict[str, list[Score]] = field(repr=False)  # by kind, one for each feature
    measured: dict[str, int]  # by kind, the number of sentences with an accepted alignment

    @cached_property
    def scores(self) -> dict[str, Score]:
        generated = [sentence.said for sentence in self.sentences]
        scores = _make_utterance_scores(generated, "")
        scores["ended"] = make_ratio_score([(utterance.speech.stopped, 1) for utterance in generated])
        if references := [sentence.reference for sentence in self.sentences if sentence.reference]:
            scores |= _make_utterance_scores(references, "reference_")
            frames = [
                [len(utterance.speech.codes) for utterance in pair] for pair in zip(generated, references, strict=True)
            ]
            scores["length_ratio"] = make_ratio_score(frames)
        for kind, feature_scores in self.adherence.items():
            scores |= {f"{kind}_{feature}": score for feature, score in zip(FEATURES, feature_scores, strict=True)}
        return scores

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The metrics by JSON key. One that does not apply is None."""
        values = {name: score.value for name, score in self.scores.items()}
        adherence = {
            kind: {"sentences": self.measured[kind]} | {feature: values[f"{kind}_{feature}"] for feature in FEATURES}
            for kind in self.adherence
        }
        prosody_correlation = adherence.pop(ROW_PROSODY, None)
        return {
            "model": self.name,
            "step": self.step,
            "seed": self.run.seed,
            "audio_hours": self.run.audio_hours,
            "sampling": self.sampling,
            **{name: values.get(name) for name in _METRICS},
            "loss": self.losses.get("loss"),
            "losses": self.losses,
            "trained_rows": self.trained_row_count,
            "training_record": self.training_record,
            "words": sum(sentence.said.errors.words for sentence in self.sentences),
            "adherence": adherence or None,
            "prosody_correlation": prosody_correlation,
            "intervals": {name: compute_confidence_interval(score) for name, score in self.scores.items()},
        }


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The result of `evaluate`. Print it, display it in a notebook, or call `to_json()`."""

    models: list[ModelResult]
    asr: str
    speaker_model: str | None
    sources: list[str]  # the files of the sentences
    available: int  # the number of sentences from which the scored ones were sampled
    wordless: list[str]  # the sampled texts that have no word to speak, with their locations

    @property
    def languages(self) -> dict[str, int]:
        return dict(Counter(sentence.language for sentence in self.models[0].sentences).most_common())

    @cached_property
    def groups(self) -> list[RunGroup]:
        return group_models(self.models)

    @cached_property
    def differences(self) -> list[dict[str, Any]]:
        """Each later group minus the first, with a 95% interval."""
        first, *others = self.groups
        return [
            compare_groups(other, first, name)
            for other in others
            for name in other.scores
            if name in first.scores and not name.startswith(("reference", "control"))
        ]

    def to_json(self) -> dict[str, Any]:
        """Return all results as JSON values. With one model, its metrics are repeated at the top level."""
        models = [
            model.summary | {"rows": [sentence.to_json() for sentence in model.sentences]} for model in self.models
        ]
        return {
            **(self.models[0].summary if len(self.models) == 1 else {}),
            "version": __version__,
            "asr": self.asr,
            "speaker_model": self.speaker_model,
            "sources": self.sources,
            "sentences": len(self.models[0].sentences),
            "available": self.available,
            "wordless": self.wordless,
            "languages": self.languages,
            "groups": [group.summary for group in self.groups],
            "differences": self.differences,
            "models": models,
        }

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML report to `path`. It overwrites an earlier report, but no other file."""
        get_display_module().write_evaluation(Path(path).expanduser(), self)

    def __repr__(self) -> str:
        return repr(get_display_module().create_evaluation_view(self))

    def _repr_html_(self) -> str:
        return get_display_module().create_evaluation_view(self)._repr_html_()


def _make_utterance_scores(utterances: Iterable[ScoredUtterance], prefix: str) -> dict[str, Score]:
    terms = [
        (errors, character_errors, (similarity or 0, similarity is not None))
        for _, _, errors, character_errors, similarity in utterances
    ]
    columns = zip(_UTTERANCE_METRICS, zip(*terms, strict=True), strict=True)
    return {prefix + name: make_ratio_score(pairs) for name, pairs in columns}
