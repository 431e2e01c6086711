"""Views that render as HTML in a notebook and as text elsewhere, and self-contained HTML reports.

The HTML has no scripts or network requests, and the templates escape every value. Only HTML needs the `notebook`
extra.
"""

import base64
import io
import os
from collections.abc import Mapping
from functools import cache
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from mlx_cot.batching.iterator import BatchIterator
from mlx_cot.datasets.dataset import Dataset
from mlx_cot.datasets.report import REASONS
from mlx_cot.display import terminal
from mlx_cot.display.evaluation import EvaluationDetails
from mlx_cot.display.row import RowDetails, find_constant_spans
from mlx_cot.display.runs import RunDetails
from mlx_cot.display.summaries import BatchDetails, IteratorDetails
from mlx_cot.errors import MissingExtraError, escape_control_characters, import_extra
from mlx_cot.layouts.base import Region
from mlx_cot.plan import DURATION_BINS, ENERGY_BINS, PITCH_BINS
from mlx_cot.runtime.files import write_atomic
from mlx_cot.training.checkpointing import METRICS_FILE

if TYPE_CHECKING:
    from jinja2 import Environment

    from mlx_cot.evaluation.results import Evaluation
    from mlx_cot.generation.speech import Speech

_TEXT_WIDTH = 110
_REPORT_PREFIX = "<!DOCTYPE html><!-- mlx_cot report -->"


class View:
    """HTML in a notebook, text anywhere else."""

    def __init__(self, kind: str, subject: Any, audio: bytes | None = None) -> None:
        self._kind, self._subject, self._wav = kind, subject, audio

    def html(self) -> str:
        """Return the view as an HTML fragment. Raises MissingExtraError without the `notebook` extra."""
        audio = base64.b64encode(self._wav).decode() if self._wav else None
        return _render_template(self._kind, subject=self._subject, audio=audio)

    def _repr_html_(self) -> str:
        try:
            return self.html()
        except MissingExtraError as error:
            return f"<pre>{escape(str(self))}\nFor plots, {escape(str(error))}</pre>"

    def print(self, console: Console | None = None) -> None:
        """Print at the terminal's width, in color where supported."""
        console = console or Console(force_jupyter=False)
        for renderable in getattr(terminal, f"render_{self._kind}")(self._subject, console.width):
            console.print(renderable)

    def __repr__(self) -> str:
        text = io.StringIO()
        self.print(Console(file=text, width=_TEXT_WIDTH, color_system=None, force_jupyter=False))
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).rstrip()


def show(batch: Mapping[str, Any], data: Dataset, *, row: int | None = None, audio: bool = False) -> View:
    """Return a view of a batch, or of one of its rows.

    The arrays are shown unmodified, so this also checks a batch that your own code has changed.

    Args:
        batch: A batch, shown as a map of regions, padding and filler; or one row without the batch axis.
        data: The dataset that `batch` came from.
        row: The index in the batch of a row to show in full.
        audio: Whether to add an audio player for that row.
    """
    if not isinstance(batch, Mapping) or not isinstance(data, Dataset):
        raise TypeError("show takes a batch and the dataset that it came from: show(batch, data)")
    if batch["attention_mask"].ndim == 1:
        return _create_row_view(batch, data, audio)
    if row is None:
        if audio:
            raise ValueError("audio=True plays one row: select it with row=")
        return View("batch", BatchDetails(batch, data))
    if not -len(batch["row_ids"]) <= row < len(batch["row_ids"]):
        raise IndexError(f"row={row} is out of range for a batch of {len(batch['row_ids'])} rows")
    return _create_row_view(
        {key: value[row] for key, value in batch.items() if value.shape[:1] == batch["row_ids"].shape}, data, audio
    )


def create_row_view(data: Dataset, index: int, audio: bool = False) -> View:
    """Return a view of `data[index]`, with an audio player if `audio` is true."""
    return _create_row_view(data[index], data, audio)


def _create_row_view(row: Mapping[str, Any], data: Dataset, audio: bool) -> View:
    index = int(row["row_ids"].item())
    title = f"Row {index}"
    word_starts: list[int] = []
    plan_error = None
    if 0 <= index < len(data):
        word_starts, plan_error = data.get_word_starts(index), data.find_plan_error(index)
        source = data.source_of(index)
        if source["id"]:
            title += f": {source['id']}"
        title += f" ({os.path.basename(source['file'])}, line {source['line']})"
    wav = None
    if audio:
        from mlx_cot.audio.listening import wav_bytes

        wav = wav_bytes(data.decode(row).codes, data.codec)
    return View("row", RowDetails(row, data.spec, title, word_starts, plan_error), wav)


def create_dataset_view(data: Dataset) -> View:
    """Return a view of the report and length distribution of `data`."""
    return View("dataset", data)


def create_iterator_view(batches: BatchIterator) -> View:
    """Return a view of the current epoch's batch shapes and padding."""
    return View("iterator", IteratorDetails(batches))


def show_run(run: str | os.PathLike[str]) -> View:
    """Return a view of the run directory `run` in its current state: loss curves, and samples with audio players."""
    directory = Path(run).expanduser()
    if not (directory / METRICS_FILE).is_file():
        raise FileNotFoundError(f"there is no run in {directory}: it has no {METRICS_FILE}")
    return View("run", RunDetails(directory))


def create_evaluation_view(evaluation: Evaluation) -> View:
    """Return a view of the metrics and example sentences of `evaluation`."""
    return View("evaluation", EvaluationDetails(evaluation))


def render_speech_html(speech: Speech) -> str:
    """Return HTML for generated speech: an audio player, its reasoning, and its plan word by word."""
    try:
        _create_environment()
    except MissingExtraError as error:
        return f"<pre>{escape(str(speech))}\nFor a player, {escape(str(error))}</pre>"
    try:
        audio, audio_error = base64.b64encode(speech.wav()).decode(), None
    except (ValueError, MissingExtraError) as error:
        audio, audio_error = None, str(error)
    bins = {"pitch": PITCH_BINS, "duration": DURATION_BINS, "energy": ENERGY_BINS}
    return _render_template("speech", subject=speech, audio=audio, audio_error=audio_error, bins=bins)


def write_report(path: Path, batches: BatchIterator, rows: int) -> None:
    """Write an HTML report of the dataset, the iterator, one batch and the first `rows` rows to `path`."""
    check_report_path(path)
    data = batches.data
    views = [create_dataset_view(data), create_iterator_view(batches)]
    if first_batch := next(BatchIterator(data, batches.options), None):
        views.append(show(first_batch, data))
    views += [create_row_view(data, index) for index in range(min(rows, len(data)))]
    _write_page(path, views)


def write_evaluation(path: Path, evaluation: Evaluation) -> None:
    """Write the HTML report of `evaluation` to `path`."""
    check_report_path(path)
    _write_page(path, [create_evaluation_view(evaluation)])


def check_report_path(path: Path) -> None:
    """Raise if the `notebook` extra is missing, or if `path` is a directory or a nonempty file that is no report."""
    _create_environment()  # raises MissingExtraError
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory: pass a file path for the report")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if file.read(len(_REPORT_PREFIX)) != _REPORT_PREFIX.encode():
                raise FileExistsError(f"{path} exists and is not an mlx_cot report: choose another path")


def _write_page(path: Path, views: list[View]) -> None:
    page = _REPORT_PREFIX + _render_template("report", views=[view.html() for view in views])
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, page.encode())


def _render_template(template: str, **values: Any) -> str:
    return _create_environment().get_template(f"{template}.html").render(values)


@cache
def _create_environment() -> Environment:
    """Import the `notebook` extra and configure Jinja. Text views never call this."""
    jinja2 = import_extra("jinja2", "notebook")
    plots = import_extra("mlx_cot.display.plots", "notebook")
    from mlx_cot.display.timeline import WIDTH, Timeline

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mlx_cot.display"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals.update(
        Region=Region,
        REASONS=REASONS,
        WIDTH=WIDTH,
        Timeline=Timeline,
        find_constant_spans=find_constant_spans,
        plot_length_histogram=plots.plot_length_histogram,
        plot_loss_curves=plots.plot_loss_curves,
    )
    environment.filters.update(
        thousands="{:,}".format, g="{:g}".format, percent="{:.1%}".format, printable=escape_control_characters
    )
    return environment
