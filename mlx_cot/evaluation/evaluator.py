"""The `evaluate` entry point: generation, ASR, WER, speaker similarity and plan adherence for each model."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from mlx_cot.audio.listening import load_decoder
from mlx_cot.audio.speaker_model import SpeakerModel, load_speaker_model
from mlx_cot.errors import import_extra, warn_at_caller
from mlx_cot.evaluation.adherence import (
    FEATURES,
    ROW_PROSODY,
    MeasuredPlan,
    WordMeasurer,
    compute_covariance_sums,
    compute_permutation,
)
from mlx_cot.evaluation.asr import AudioCache, CachedASR
from mlx_cot.evaluation.audio_directory import validate_audio_directory, write_model_audio
from mlx_cot.evaluation.candidates import Candidate
from mlx_cot.evaluation.options import EvaluateOptions
from mlx_cot.evaluation.results import Evaluation, ModelResult, ScoredUtterance, SentenceResult
from mlx_cot.evaluation.runs import describe_run
from mlx_cot.evaluation.scores import make_correlation_score
from mlx_cot.evaluation.sentences import EvaluationSet, select_sentences
from mlx_cot.evaluation.similarity import SimilarityScorer
from mlx_cot.evaluation.wer import count_character_errors, count_errors
from mlx_cot.generation.generator import resolve_generation_config
from mlx_cot.generation.options import SamplingOptions
from mlx_cot.generation.speech import Speech
from mlx_cot.models.base import SpeechModel
from mlx_cot.models.loading import Name
from mlx_cot.options import document_options
from mlx_cot.plan import PlanWord
from mlx_cot.runtime.files import create_directory_atomic
from mlx_cot.runtime.memory import bounded_cache
from mlx_cot.training.samples import RowPrompt
from mlx_cot.training.step import validate

type Model = SpeechModel | Name
type Plans = Sequence[Sequence[PlanWord]]
type MeasuredPlans = Sequence[MeasuredPlan]

_LOSS_MAX_TOKENS = 1024  # positions in a batch; a depth module runs on up to 16 times as many


@document_options(EvaluateOptions)
def evaluate(
    models: Model | Sequence[Model] | Mapping[str, Model],
    data: Any = None,
    *,
    texts: Sequence[str] | None = None,
    checkpoint: str | int | None = None,
    base: Name | None = None,
    sampling: Mapping[str, Any] | None = None,
    **options: Any,
) -> Evaluation:
    """Generate the same sentences with each model, transcribe them with an ASR model, and compute the metrics.

    Generated speech and transcripts are cached, so a repeated call computes only what is new.

    Args:
        models: A loaded model or a name that `load_model` accepts; a list of those; or a dict of them by label.
        data: A source of rows, a dataset or a text file. Without it or `texts`, the runs' held-out rows.
        texts: Sentences to generate, instead of `data`.
        checkpoint: For runs: "latest", "best" or a step.
        base: The location of a fine-tuned model's base weights, if they have moved.
        sampling: Sampling keywords for the `Generator`.
    """
    evaluate_options = EvaluateOptions.from_keywords(options)
    sampling_options = SamplingOptions.from_keywords(sampling or {})
    import_extra("jiwer", "audio")
    audio_directory = None
    if evaluate_options.audio_directory:
        audio_directory = Path(evaluate_options.audio_directory).expanduser().resolve()
        validate_audio_directory(audio_directory)
    candidates = [Candidate(model, name, checkpoint, base) for name, model in _label_models(models).items()]
    for candidate in candidates:
        load_decoder(candidate.model.spec.codec)
    selection = select_sentences(candidates, data, texts, evaluate_options)
    if wordless := selection.wordless:
        warn_at_caller(f"{len(wordless):,} texts have no word, and are not scored: {'; '.join(wordless[:3])}")
    has_references = selection.sets[0].rows is not None
    speaker_model = load_speaker_model(evaluate_options.speaker_model) if has_references else None
    results = []
    with bounded_cache(), create_directory_atomic(audio_directory) if audio_directory else nullcontext() as directory:
        evaluator = Evaluator(evaluate_options, sampling_options, selection.texts, speaker_model)
        while candidates:  # free each model's weights before loading the next
            results.append(evaluator.score_model(candidates.pop(0), selection.sets.pop(0)))
            if directory:
                write_model_audio(directory, len(results), results[-1], evaluator.audio_cache)
    speaker_model_name = speaker_model.name if speaker_model else None
    return Evaluation(results, evaluate_options.asr, speaker_model_name, *selection[2:])


def _label_models(models: Any) -> dict[str, Model]:
    if isinstance(models, SpeechModel | str | os.PathLike):  # a module is a dict too
        models = [models]
    if not models:
        raise ValueError("models is empty: pass at least one model")
    if isinstance(models, Mapping):
        return dict(models)
    models_by_label: dict[str, Model] = {}
    for number, model in enumerate(models, 1):
        name = f"model {number}" if isinstance(model, SpeechModel) else os.fspath(model)
        models_by_label[f"{name} ({number})" if name in models_by_label else name] = model
    return models_by_label


class Evaluator:
    """Scores models in turn. The ASR model, the aligner and the detected languages are shared by all of them."""

    def __init__(
        self, options: EvaluateOptions, sampling: SamplingOptions, texts: list[str], speaker_model: SpeakerModel | None
    ) -> None:
        self._options, self._sampling, self._texts = options, sampling, texts
        self.audio_cache = AudioCache()
        self._asr = CachedASR(options, self.audio_cache)
        self._similarity = speaker_model and SimilarityScorer(speaker_model, self.audio_cache, options.cache_dir)
        self._languages: list[str] = []

    def score_model(self, candidate: Candidate, sentences: EvaluationSet) -> ModelResult:
        """Free the model before ASR, unless adherence needs it again. The caller must not retain `candidate`."""
        name, checkpoint, prompts = candidate.name, candidate.checkpoint, sentences.prompts
        training_record = candidate.model.training_metadata.training_record.coverage
        run, sampling = describe_run(candidate.model, checkpoint), _describe_sampling(candidate.model, self._sampling)
        scores_adherence = self._options.adherence and candidate.model.capabilities.plan
        self.audio_cache.clear()
        self._asr.unload_model()
        speeches = self._generate_speech(candidate, [prompt.to_request() for prompt in prompts])
        losses = {}
        if sentences.rows is not None and type(candidate.model).losses is not SpeechModel.losses:
            losses = validate(candidate.model, sentences.rows, _LOSS_MAX_TOKENS)
        if not scores_adherence:
            del candidate
        references = [
            _make_reference_speech(*pair) for pair in zip(prompts, speeches, strict=True) if pair[0].codes is not None
        ]
        self._languages = self._languages or self._asr.detect_languages(references or speeches)
        if unread := [speech.problem for speech in speeches if speech.problem and not len(speech.codes)]:
            warn_at_caller(f"{name} cannot read {len(unread):,} texts, whose words count as errors. First: {unread[0]}")
        scored_references = self._score_utterances(references, references, sentences) if references else repeat(None)
        scored_speeches = self._score_utterances(speeches, references, sentences)

        plan_pairs: dict[str, tuple[Plans, MeasuredPlans]] = {}
        if scores_adherence:
            plan_pairs = self._measure_adherence(candidate, prompts, speeches, references)
        if self._options.adherence and any(row_plans := [speech.plan for speech in references]):
            plan_pairs[ROW_PROSODY] = row_plans, self._measurer.measure_plans(speeches, self._languages)
        sums = {
            kind: np.array(list(map(compute_covariance_sums, *plans, strict=False)))
            for kind, plans in plan_pairs.items()
        }
        return ModelResult(
            name=name,
            checkpoint=checkpoint.directory.absolute() if checkpoint else None,
            step=checkpoint.state.get("step") if checkpoint else None,
            run=run,
            sampling=sampling,
            sentences=list(
                map(SentenceResult, self._texts, scored_speeches, scored_references, self._languages, strict=False)
            ),
            losses=losses,
            trained_row_count=sentences.trained_row_count,
            training_record=training_record,
            adherence={
                kind: [make_correlation_score(kind_sums[:, i]) for i in range(len(FEATURES))]
                for kind, kind_sums in sums.items()
            },
            measured={
                kind: sum(len(plan) == len(words) > 0 for plan, words in zip(*plans, strict=True))
                for kind, plans in plan_pairs.items()
            },
        )

    def _generate_speech(self, candidate: Candidate, requests: Sequence[Mapping[str, Any]]) -> list[Speech]:
        return candidate.generate_speech(requests, self._sampling, self._options.cache_dir)

    def _score_utterances(
        self, speeches: Sequence[Speech], references: Sequence[Speech], sentences: EvaluationSet
    ) -> list[ScoredUtterance]:
        hypotheses = self._asr.transcribe_speech(speeches, self._languages)
        similarities: list[float | None] = [None] * len(speeches)
        if self._similarity:
            codec = speeches[0].codec
            enrollment = [(key, Speech(prompt="", codes=codes, codec=codec)) for key, codes in sentences.enrollment]
            similarities = self._similarity.score_speech(speeches, references, sentences.speakers, enrollment)
        utterances = []
        for speech, text, hypothesis, language, similarity in zip(
            speeches, self._texts, hypotheses, self._languages, similarities, strict=True
        ):
            arguments = text, hypothesis, language, self._options.asr
            errors = count_errors(*arguments), count_character_errors(*arguments)
            utterances.append(ScoredUtterance(speech, hypothesis, *errors, similarity))
        return utterances

    def _measure_adherence(
        self, candidate: Candidate, prompts: Sequence[RowPrompt], speeches: list[Speech], references: list[Speech]
    ) -> dict[str, tuple[Plans, MeasuredPlans]]:
        """Return (planned, measured) plans for each adherence condition.

        A model's own plan may merely predict its prosody; adherence to a shuffled plan shows that the plan causes
        it.
        """
        measured = self._measurer.measure_plans(speeches, self._languages)
        if not any(measured):
            cause = "its WER is too high, or the language needs another --aligner"
            warn_at_caller(f"forced alignment failed for every sentence of {candidate.name}: {cause}", UserWarning)
        shuffled = [_shuffle_plan(speech, self._sampling.seed) for speech in speeches]
        # Regenerate only the sentences that were aligned, so that the control covers the same sentences.
        aligned_indices = [index for index, plan in enumerate(measured) if plan]
        provided_plans = [{"plan": speech.plan, "durations": speech.durations} for speech in shuffled]
        requests = [prompts[index].to_request() | provided_plans[index] for index in aligned_indices]
        steered = self._measurer.measure_plans(
            self._generate_speech(candidate, requests), [self._languages[index] for index in aligned_indices]
        )
        steered_by_index = dict(zip(aligned_indices, steered, strict=True))

        shuffled_plans = [speech.plan for speech in shuffled]
        plan_pairs: dict[str, tuple[Plans, MeasuredPlans]] = {
            "own": ([speech.plan for speech in speeches], measured),
            "steered": (shuffled_plans, [steered_by_index.get(index, []) for index in range(len(speeches))]),
            "control": (shuffled_plans, measured),
        }
        if any(speech.plan for speech in references):
            plans = [speech.plan for speech in references]
            plan_pairs["reference"] = plans, self._measurer.measure_plans(references, self._languages)
        return plan_pairs

    @cached_property
    def _measurer(self) -> WordMeasurer:
        return WordMeasurer(self._options, self.audio_cache)


def _describe_sampling(model: SpeechModel, options: SamplingOptions) -> dict[str, Any]:
    config = resolve_generation_config(model, options)
    names = ("temperature", "top_k", "top_p", "repetition_penalty", "guidance")
    values = {name: getattr(config, name) for name in names} | {"seed": options.seed, "attempts": options.attempts}
    return {name: value[0] if isinstance(value, tuple) and len(value) == 1 else value for name, value in values.items()}


def _make_reference_speech(prompt: RowPrompt, generated: Speech) -> Speech:
    """Return the row's ground-truth codes as a `Speech`, with the codec and speaker of `generated`."""
    assert prompt.codes is not None
    return Speech(
        prompt=prompt.text,
        codes=prompt.codes,
        plan=list(prompt.plan),
        codec=generated.codec,
        speaker=generated.speaker,
        splits_compounds=generated.splits_compounds,
    )


def _shuffle_plan(speech: Speech, seed: int) -> Speech:
    order = compute_permutation(len(speech.plan), seed, speech.prompt)
    return dataclasses.replace(
        speech, plan=[speech.plan[index] for index in order], durations=[speech.durations[index] for index in order]
    )
