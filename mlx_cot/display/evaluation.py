"""The view model of an evaluation: its conclusions, tables, loss curves and example sentences."""

import base64
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mlx_cot.audio.listening import wav_bytes
from mlx_cot.display.runs import COLORS, LossCurve
from mlx_cot.evaluation.runs import list_differing_settings
from mlx_cot.evaluation.wer import uses_character_units
from mlx_cot.training.checkpointing import read_metrics

if TYPE_CHECKING:
    from mlx_cot.evaluation.groups import RunGroup
    from mlx_cot.evaluation.results import Evaluation, ModelResult, ScoredUtterance

_MAX_EXAMPLES = 4  # sentences per category
_MAX_HOURS_RATIO = 1.05  # of two groups that count as equally trained
_FEATURES = ("pitch", "duration", "energy")
_METRIC_TITLES = {
    "wer": "WER",
    "reference_wer": "codec resynthesis WER",
    "cer": "CER",
    "speaker_similarity": "speaker similarity",
    "reference_speaker_similarity": "codec resynthesis similarity",
    **{f"prosody_{feature}": f"{feature} correlation with the rows" for feature in _FEATURES},
    "ended": "EOS rate",
    "length_ratio": "duration ratio",
}
_PERCENT_METRICS = ("wer", "reference_wer", "cer", "ended")
_ADHERENCE_TITLES = {
    "own": "generated",
    "steered": "shuffled, provided",
    "control": "shuffled, control",
    "reference": "codec resynthesis",
}
_MAIN_SETTINGS = ("model", "backbone", "lora_rank", "cot_mode", "rows", "epochs", "batch_size", "max_tokens")


class MetricTable(NamedTuple):
    """A table of strings. The first `label_column_count` columns are row labels, and the rest are values."""

    title: str
    headers: list[str]
    rows: list[list[str]]
    label_column_count: int = 1


class Example(NamedTuple):
    """A sentence, and each group's utterance of it by name."""

    text: str
    utterances: list[tuple[str, ScoredUtterance]]


class EvaluationDetails:
    """A column is a group of seeds. Its players and loss curves are those of its models."""

    title = "Evaluation"

    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation = evaluation
        self._models, self._groups = evaluation.models, evaluation.groups

    @property
    def conclusions(self) -> list[str]:
        """The answers first: each group's intelligibility and similarity, or how it differs from the first."""
        first, *others = self._groups
        lines = [] if others else [_describe_group(first)]
        for group in others:
            differences = [
                _describe_difference(difference)
                for difference in self._evaluation.differences
                if difference["model"] == group.name and difference["score"] in ("wer", "speaker_similarity")
            ]
            lines.append(f"{group.name} against {first.name}: {'; '.join(differences)}.")
            hours = [side.summary["audio_hours"] for side in (group, first)]
            if all(hours) and max(hours) > _MAX_HOURS_RATIO * min(hours):
                lines.append(f"They trained on unequal audio, {hours[0]:.3g} and {hours[1]:.3g} hours.")
        if not all(difference["covers_seeds"] for difference in self._evaluation.differences):
            lines.append("Training again with another seed may change this: a side with one run has no known spread.")
        return lines

    @property
    def summary_items(self) -> list[str]:
        evaluation, sentences = self._evaluation, self._models[0].sentences
        total_suffix = f" of {evaluation.available:,}" if evaluation.available > len(sentences) else ""
        source_suffix = f" from {', '.join(evaluation.sources[:3])}" if evaluation.sources else ""
        items = [f"{len(sentences):,}{total_suffix} sentences{source_suffix}"]
        items.append(f"ASR model {evaluation.asr} ({', '.join(evaluation.languages)})")
        if evaluation.speaker_model:
            items.append(f"speaker model {evaluation.speaker_model}")
        if evaluation.wordless:
            items.append(f"{len(evaluation.wordless):,} more without a word: {'; '.join(evaluation.wordless[:3])}")
        if any(uses_character_units(sentence.text) for sentence in sentences):
            items.append("in scripts without spaces each character is a word")
        return items

    @property
    def tables(self) -> list[MetricTable]:
        tables = [
            self._build_metric_table(),
            self._build_difference_table(),
            *map(_build_adherence_table, self._groups),
            self._build_seed_table(),
            self._build_configuration_table(),
        ]
        return [table for table in tables if table.rows]

    @cached_property
    def curves(self) -> list[LossCurve]:
        """Training losses compare only between runs with the same loss and the same rows."""
        if len({(model.run.loss_key, model.run.settings.get("contents")) for model in self._models}) > 1:
            return []
        return [
            LossCurve(group.name, COLORS[index % len(COLORS)], records)
            for index, group in enumerate(self._groups)
            for model in group.models
            if model.checkpoint and (records := read_metrics(model.checkpoint.parent))
        ]

    @property
    def examples(self) -> dict[str, list[Example]]:
        """The sentences around the median WER, and those with the highest, as each group's first model says them."""
        models = [group.models[0] for group in self._groups]
        wers = np.mean([[sentence.said.wer for sentence in model.sentences] for model in models], axis=0)
        ranked = np.argsort(-wers, kind="stable").tolist()
        worst = [index for index in ranked[: min(_MAX_EXAMPLES, (len(ranked) + 1) // 2)] if wers[index]]
        first = max(len(worst), (len(ranked) - _MAX_EXAMPLES) // 2)

        def build_example(index: int) -> Example:
            sentence = models[0].sentences[index]
            utterances = [(model.name, model.sentences[index].said) for model in models]
            references = [("codec resynthesis", sentence.reference)] if sentence.reference else []
            return Example(sentence.text, utterances + references)

        categories = {"Typical sentences": ranked[first : first + _MAX_EXAMPLES], "Worst sentences": worst}
        return {title: list(map(build_example, indices)) for title, indices in categories.items() if indices}

    def encode_audio(self, utterance: ScoredUtterance) -> str:
        return base64.b64encode(wav_bytes(utterance.speech.codes, utterance.speech.codec)).decode()

    def _build_metric_table(self) -> MetricTable:
        groups = self._groups
        rows = [
            [title, *(_format_group_metric(group, name) for group in groups)] for name, title in _METRIC_TITLES.items()
        ]
        if len({model.run.loss_key for model in self._models}) == 1:
            rows.append(["loss", *(_format_mean([m.losses.get("loss") for m in g.models], ".3f") for g in groups)])
        rows.append(["hours of audio trained on", *(_format_mean([g.summary["audio_hours"]], ".3g") for g in groups)])
        rows.append(["rows seen in training", *(_format_trained_rows(group.models[0]) for group in groups)])
        legends = ["95% CI in parentheses"] if any(len(group.models) == 1 for group in groups) else []
        legends += ["mean ± standard deviation over seeds"] if len(groups) < len(self._models) else []
        headers = ["", *(group.name for group in groups)]
        return MetricTable(f"Metrics: {'; '.join(legends)}", headers, _drop_empty_rows(rows))

    def _build_difference_table(self) -> MetricTable:
        rows, differences = [], self._evaluation.differences
        for difference in differences:
            name, bounds = difference["score"], difference["interval"]
            excludes_zero = "too few sentences" if bounds is None else "no" if bounds[0] <= 0 <= bounds[1] else "yes"
            title = _METRIC_TITLES.get(name) or "{1} adherence ({0})".format(*name.split("_"))
            value = _format_metric(name, difference["difference"], bounds, sign="+")
            rows.append([difference["model"], title, value, excludes_zero])
        scope = "sentences and seeds" if all(difference["covers_seeds"] for difference in differences) else "sentences"
        title = f"Differences from {self._groups[0].name}, with a 95% CI over {scope}"
        return MetricTable(title, ["model", "metric", "difference", "CI excludes 0"], rows, label_column_count=2)

    def _build_seed_table(self) -> MetricTable:
        names = [name for name in ("wer", "cer", "speaker_similarity") if name in self._groups[0].scores]
        rows = [
            [model.name, str(model.run.seed), *(_format_metric(name, model.summary[name], None) for name in names)]
            for group in self._groups
            for model in (group.models if len(group.models) > 1 else ())
        ]
        return MetricTable("Each seed", ["run", "seed", *map(_METRIC_TITLES.__getitem__, names)], rows)

    def _build_configuration_table(self) -> MetricTable:
        models = [group.models[0] for group in self._groups]
        names = dict.fromkeys([*_MAIN_SETTINGS, *list_differing_settings([model.run for model in models]), "step"])
        settings = [model.run.settings | {"step": model.step} for model in models]
        rows = [[name, *(_format_setting(values.get(name)) for values in settings)] for name in names]
        for name in models[0].sampling:
            rows.append([f"sampling {name}", *(_format_setting(model.sampling[name]) for model in models)])
        return MetricTable("Configuration", ["", *(group.name for group in self._groups)], _drop_empty_rows(rows))


def _describe_group(group: RunGroup) -> str:
    def describe_metrics() -> Iterator[str]:
        means = group.summary["mean"]
        for name in ("wer", "speaker_similarity"):
            if name in means:
                reference = _format_metric(name, means.get(f"reference_{name}"), None)
                suffix = "" if reference == "-" else f", where the recordings themselves score {reference}"
                yield f"{_METRIC_TITLES[name]} {_format_metric(name, means[name], None)}{suffix}"

    return f"{group.name}: {'; '.join(describe_metrics())}."


def _describe_difference(difference: dict[str, Any]) -> str:
    name, value, bounds = difference["score"], difference["difference"], difference["interval"]
    if bounds is None:
        verdict = "has too few sentences to compare"
    else:
        verdict = (
            "shows no clear difference" if bounds[0] <= 0 <= bounds[1] else "is higher" if value > 0 else "is lower"
        )
    return f"{_METRIC_TITLES[name]} {verdict}, {_format_metric(name, value, bounds, sign='+')}"


def _build_adherence_table(group: RunGroup) -> MetricTable:
    rows = []
    for kind in group.models[0].summary["adherence"] or ():
        sentence_count = _format_mean([np.mean([model.measured[kind] for model in group.models])], ",.0f")
        cells = [_format_group_metric(group, f"{kind}_{feature}") for feature in _FEATURES]
        rows.append([_ADHERENCE_TITLES[kind], sentence_count, *cells])
    title = f"Plan adherence of {group.name}: correlation of planned and measured bins"
    return MetricTable(title, ["plan", "sentences", *_FEATURES], rows)


def _drop_empty_rows(rows: list[list[str]]) -> list[list[str]]:
    return [row for row in rows if set(row[1:]) != {"-"}]


def _format_trained_rows(model: ModelResult) -> str:
    if not model.losses:  # plain texts
        return "-"
    if model.trained_row_count is None:
        return "unknown"
    return f"{model.trained_row_count:,}{'' if model.training_record == 'complete' else ' (partial record)'}"


def _format_setting(value: Any) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _format_mean(values: Sequence[Any], format_spec: str) -> str:
    if None in values:
        return "-"
    spread = f" ± {np.std(values, ddof=1):{format_spec}}" if len(values) > 1 else ""
    return f"{np.mean(values):{format_spec}}{spread}"


def _format_group_metric(group: RunGroup, name: str) -> str:
    mean, deviation = group.summary["mean"].get(name), group.summary["std"].get(name)
    if deviation is None:
        return _format_metric(name, mean, group.models[0].summary["intervals"].get(name))
    spread = "" if name.startswith("reference") else f" ± {_format_metric(name, deviation, None)}"
    return _format_metric(name, mean, None) + spread


def _format_metric(name: str, value: float | None, bounds: list[float] | None, sign: str = "") -> str:
    if value is None:
        return "-"
    format_spec = sign + (".1%" if name in _PERCENT_METRICS else ".3f" if "similarity" in name else ".2f")
    if not bounds or bounds[0] == bounds[1]:  # identical sentences give a zero-width bootstrap interval
        return f"{value:{format_spec}}"
    return f"{value:{format_spec}} ({bounds[0]:{format_spec}} to {bounds[1]:{format_spec}})"
