"""Progress bars that appear only after a delay, so that short operations show none."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_DELAY_SECONDS = 0.5
_LOG_INTERVAL_SECONDS = 10


@contextmanager
def track_progress(label: str, total: int | None, unit: str, logs: bool = False) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances a bar by a count of `unit`.

    The bar is shown only if stderr is a terminal. Otherwise, with `logs`, a line is printed at intervals.
    """
    if not (sys.stderr and sys.stderr.isatty()):
        yield _create_progress_logger(label, total, unit) if logs and total and sys.stderr else lambda amount: None
        return
    from tqdm import tqdm  # slow to import, and a warm start never gets here

    with tqdm(desc=label, total=total, unit=unit, unit_scale=unit == "B", delay=_DELAY_SECONDS, leave=False) as bar:
        yield bar.update


def _create_progress_logger(label: str, total: int, unit: str) -> Callable[[int], None]:
    count, logged_time = 0, time.monotonic()

    def log_progress(amount: int) -> None:
        nonlocal count, logged_time
        count += amount
        if count == total or time.monotonic() - logged_time >= _LOG_INTERVAL_SECONDS:
            print(f"{label}: {count:,} of {total:,}{unit}", file=sys.stderr, flush=True)
            logged_time = time.monotonic()

    return log_progress


def create_download_bar_class() -> Any:
    """Return a delayed `tqdm_class` for the hub client, so that cached files show no progress bar."""
    from huggingface_hub.utils import tqdm

    class DelayedProgressBar(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords | {"delay": _DELAY_SECONDS})

    return DelayedProgressBar
