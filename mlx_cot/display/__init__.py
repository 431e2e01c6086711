"""Notebook and terminal views of rows, batches, datasets, iterators, runs and evaluations."""

from mlx_cot.display.views import (
    View,
    check_report_path,
    create_dataset_view,
    create_evaluation_view,
    create_iterator_view,
    create_row_view,
    render_speech_html,
    show,
    show_run,
    write_evaluation,
    write_report,
)

__all__ = [
    "View",
    "check_report_path",
    "create_dataset_view",
    "create_evaluation_view",
    "create_iterator_view",
    "create_row_view",
    "render_speech_html",
    "show",
    "show_run",
    "write_evaluation",
    "write_report",
]
