"""The format of a saved iterator state, and its compatibility check against the current run."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mlx_cot.batching.sampler import PLANNER_VERSION, SUPPORTED_PLANNER_VERSIONS
from mlx_cot.datasets.dataset import SPARSE_KEYS, Dataset
from mlx_cot.errors import format_value
from mlx_cot.migrations.iterator_state import migrate_state

STATE_FORMAT = 2
SPLIT_VERSION = 2  # a state without the key `split` has version 1, whose splits ignored reference voices
PLAN_FILTER_VERSION = 1  # a state without the key `plan_filter` predates `exclude_mismatched_plans`

_ROW_KEYS = ("rows", "contents", "speakers", "speaker_offsets", "sampling_weights", "row_weights")
_HASH_MESSAGES = {
    "contents": "the data's rows differ in content, order or length",
    "speakers": "the rows' speakers differ",
    "vocabulary": "the vocabulary differs",
    "sampling_weights": "the sampling weights differ",
    "row_weights": "the row weights differ",
}


class IteratorPosition(NamedTuple):
    """The position of the next batch."""

    epoch: int
    batch: int  # how many of the epoch's batches all ranks together have received


class StateDifference(NamedTuple):
    """A key whose saved and current values differ, with a message."""

    name: str
    text: str


class StateCompatibility(NamedTuple):
    """The result of `check_state`."""

    position: IteratorPosition
    rejection_reasons: list[str]  # why the state cannot be loaded
    restart_reasons: list[str]  # why the saved epoch must restart from its first batch


def save_state(
    position: IteratorPosition, data: Dataset, options: Mapping[str, Any], planner_version: int
) -> dict[str, Any]:
    """Return the JSON state for `position`, with the descriptions of `data` and `options` that loading checks."""
    versions = {"format": STATE_FORMAT, "planner": planner_version, "split": SPLIT_VERSION}
    versions["plan_filter"] = PLAN_FILTER_VERSION
    return {**versions, **position._asdict(), "data": data.describe(), "options": dict(options)}


def check_state(state: Any, data: Dataset, options: Mapping[str, Any], allow_new_rows: bool) -> StateCompatibility:
    """Compare `state` with the current `data` and `options`. Raises ValueError only for a malformed state."""
    _validate_structure(state)
    restart_reasons = []
    if state["planner"] not in SUPPORTED_PLANNER_VERSIONS:
        restart_reasons.append(
            f"the state is from planner {state['planner']}, and this release has planner {PLANNER_VERSION}"
        )
    migrated = migrate_state(state, data, allow_new_rows)
    restart_reasons += migrated.restart_reasons
    may_differ = {*migrated.changed_keys, *(_ROW_KEYS if allow_new_rows or migrated.rows_changed else ())}
    differences = [*find_differences(migrated.saved, migrated.current), *find_differences(state["options"], options)]
    rejection_reasons = [difference.text for difference in differences if difference.name not in may_differ]
    restart_reasons += [difference.text for difference in differences if difference.name in may_differ]
    return StateCompatibility(IteratorPosition(state["epoch"], state["batch"]), rejection_reasons, restart_reasons)


def _validate_structure(state: Any) -> None:
    if not isinstance(state, Mapping) or "format" not in state:
        raise ValueError(f"state must be an iterator's state_dict, got {format_value(state)}")
    if state["format"] not in range(1, STATE_FORMAT + 1):
        supported = f"this release supports formats up to {STATE_FORMAT}"
        raise ValueError(f"state['format'] is {format_value(state['format'])}, but {supported}: upgrade mlx-cot")
    for name, expected_type in {"planner": int, "epoch": int, "batch": int, "data": dict, "options": dict}.items():
        if type(state.get(name)) is not expected_type or (expected_type is int and state[name] < 0):
            raise ValueError(f"state is corrupt: state[{name!r}] is {format_value(state.get(name))}")
    sources = state["data"].get("sources", [])
    if not isinstance(sources, list) or not all(isinstance(source, dict) for source in sources):
        raise ValueError(f"state is corrupt: state['data']['sources'] is {format_value(sources)}")


def find_differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[StateDifference]:
    """Yield the differences in the keys of `saved`, so that a state stays valid when an option is added."""
    if _get_layout_name(saved) != _get_layout_name(current):
        yield StateDifference(
            "layout",
            f"layout was {format_value(_get_layout_name(saved))} and is {format_value(_get_layout_name(current))}",
        )
        return
    for name, saved_value in {**dict.fromkeys(SPARSE_KEYS), **saved}.items():
        current_value = current.get(name)
        if saved_value == current_value:
            continue
        if name == "sources" and len(saved_value) == len(current[name]):
            for index, pair in enumerate(zip(saved_value, current[name], strict=True)):
                for inner in find_differences(*pair):
                    yield StateDifference(inner.name, f"in source {index}, {inner.text}")
        else:
            yield StateDifference(
                name,
                _HASH_MESSAGES.get(name)
                or f"{name} was {format_value(saved_value)} and is {format_value(current_value)}",
            )


def _get_layout_name(description: Mapping[str, Any]) -> Any:
    layout = description.get("layout")
    return f"mixed {layout}" if "sources" in description else layout
