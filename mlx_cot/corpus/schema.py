"""The `Schema` interface, input limits, and the field validation that all row formats share."""

import difflib
import json
import math
import re
import struct
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, Protocol

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from mlx_cot.errors import DataError, format_value
from mlx_cot.storage.columns import Chunk, Columns

# Input limits, far above real use. They bound the time and memory that one row can take.
MAX_LINE_BYTES = 16 << 20
MAX_CONTAINERS = 500_000  # lists and objects in a line; each takes 30 times more memory parsed than written
MAX_TEXT_CHARACTERS = 100_000
MAX_FRAMES = 100_000  # in a row, a turn or a plan's word; with MAX_WORDS it keeps the schedule exact in float64
MAX_WORDS = 30_000  # a word index fits 16 bits
MAX_LEVELS = 128
MAX_CODE = 65_535
MAX_SPEAKER = 2**31 - 1


NEAR_MISS = "near miss"

_MIN_FUZZY_KEY_LENGTH = 7  # shorter keys are one edit away from unrelated words: pace, place
_MIN_SIMILARITY = 0.86
UNREADABLE = "unreadable file"  # never skipped, because the number of lost rows is unknown
Code = Annotated[int, msgspec.Meta(ge=0, le=MAX_CODE)]
Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT_CHARACTERS)]
SpeakerId = Annotated[int, msgspec.Meta(ge=0, le=MAX_SPEAKER)]
CODE_DESCRIPTION = f"a code, an integer from 0 to {MAX_CODE}"
TEXT = f"text of at most {MAX_TEXT_CHARACTERS:,} characters"
_HASH_PAIR = struct.Struct("2Q")
_SURROGATE = re.compile("[\ud800-\udfff]")
_REQUIRED_KEY_SYNONYMS = {
    "prompt": ("text", "transcript", "sentence"),
    "speech_tokens": ("codes", "audio_codes", "tokens"),
    "conversations": ("messages", "turns"),
}


class SourceItem(NamedTuple):
    """One unparsed row. `content` is a JSON line (bytes), a mapping, or the `DataError` from reading it."""

    line: int  # 1-based; 0 for an error about the whole file
    content: Any


class SourceChunk(NamedTuple):
    """Consecutive items of a source, which can be pickled and parsed independently."""

    items: Iterable[SourceItem]
    bytes_read: int  # offset in the source at the end of this chunk


class Schema(Protocol):
    """A row format: validates rows and converts them to columns.

    A parsed row is a named tuple with at least `codes`, `texts`, `key`, `digest`, `id`, `codec` and `recordings`.
    """

    fingerprint: str
    fields: tuple[str, ...]  # the row keys that the schema reads
    optional_keys: Mapping[str, tuple[str, ...]]  # each optional key with its common synonyms

    def __eq__(self, other: object) -> bool:
        return self.fingerprint == getattr(other, "fingerprint", None)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def make_struct(self) -> type[msgspec.Struct]:
        """Return the msgspec type that the fast path decodes a JSON line into."""

    def parse_struct(self, fields: Any) -> Any:
        """Parse a decoded struct (the fast path). Return None if the row needs `parse_record`."""

    def parse_record(self, record: Mapping[str, Any]) -> Any:
        """Parse any mapping (the slow path). Raise `DataError` if it is invalid."""

    def make_columns(self, rows: Sequence[Any]) -> Chunk:
        """Convert parsed `rows` to the columns that are specific to this schema."""

    def find_rows_with(self, columns: Columns, key: str) -> np.ndarray:
        """Return the boolean mask of rows that have the optional `key`."""


class _InvalidUnicode:
    """Replaces a string with a lone surrogate, so that msgspec reports its field instead of failing to encode it."""

    def __repr__(self) -> str:
        return "text with half of a surrogate pair"


def find_near_misses(keys: Collection[str], optional_keys: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
    """Map each optional key that is absent from `keys` to a misspelling or synonym of it in `keys`.

    Ignoring such a near miss would silently drop its data. `optional_keys` maps each optional key to its synonyms.
    """
    near_misses = {}
    for key in keys:
        if key not in optional_keys:
            similarity, expected_key = max(
                (_compute_key_similarity(key[:100], name, synonyms), name) for name, synonyms in optional_keys.items()
            )
            if similarity >= _MIN_SIMILARITY and expected_key not in keys:
                near_misses[expected_key] = key
    return near_misses


def make_near_miss_error(expected_key: str, actual_key: str, field: str | None = None) -> DataError:
    """Return the error for a row that has `actual_key` instead of `expected_key`."""
    reason = (
        f"is not read, and {expected_key!r} is absent throughout: rename it to {expected_key!r}, "
        f'or if it means something else, write "{expected_key}": null beside it'
    )
    return DataError(reason, field=field or actual_key, value=actual_key, kind=NEAR_MISS)


def collect_keys(records: Iterable[object]) -> list[str]:
    """Return the distinct keys of the mappings in `records`, in order of appearance."""
    return list(dict.fromkeys(str(key) for record in records if isinstance(record, Mapping) for key in record))


@lru_cache(maxsize=4096)
def _compute_key_similarity(key: str, expected_key: str, synonyms: tuple[str, ...]) -> float:
    key, expected_key = _normalize_key(key), _normalize_key(expected_key)
    if key in (expected_key, expected_key + "s", *map(_normalize_key, synonyms)):
        return 1
    return difflib.SequenceMatcher(None, key, expected_key).ratio() if len(expected_key) >= _MIN_FUZZY_KEY_LENGTH else 0


def _normalize_key(key: str) -> str:
    return re.sub(r"[\W_]", "", key.lower())


def hash_recording(levels: np.ndarray) -> bytes:
    """Hash codes of shape (levels, frames) to two uint64: of level 0, and of levels 0 and 1 (0 without level 1)."""
    first_level_hash = xxh3_64_intdigest(levels[0].tobytes())
    two_level_hash = xxh3_64_intdigest(levels[1].tobytes(), first_level_hash) if len(levels) > 1 else 0
    return _HASH_PAIR.pack(first_level_hash, two_level_hash)


def hash_codec_weights(value: Any) -> int:
    """Return a 64-bit hash of a row's `codec_weights`, or 0 if it has none."""
    return xxh3_64_intdigest(value.encode(errors="replace")) if isinstance(value, str) and value else 0


def read_codec_name(value: Any) -> bytes:
    """Return a row's `codec` as lowercase UTF-8, or empty bytes if it is not a string."""
    return encode_utf8(value[:100].strip().lower(), "codec") if isinstance(value, str) else b""


def is_published_meta(meta: Any) -> bool:
    """Return whether `meta` is a JSON object string, where published Parquet files keep keys without a column."""
    return isinstance(meta, str) and meta.startswith("{")


def merge_published_meta(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `record` with the keys of its `meta` string merged in. Non-null top-level values take precedence."""
    if not is_published_meta(record.get("meta")):
        return record
    present = {key: value for key, value in record.items() if value is not None}
    return {**record, **parse_embedded_json(record["meta"], "meta"), **present}


def convert_value(value: Any, target_type: Any, descriptions: Mapping[str, str], path: str = "") -> Any:
    """Convert `value` to `target_type`, or raise a `DataError` that names the invalid field.

    Args:
        value: Builtin, NumPy or MLX data.
        target_type: A type that msgspec supports.
        descriptions: The expected value of each field, for messages. A "[]" suffix describes the items of a list.
        path: Field path of `value` in its row.
    """
    try:
        return msgspec.convert(value, target_type, strict=False)
    except msgspec.ValidationError, UnicodeEncodeError:
        value = to_json_value(value)
    try:
        return msgspec.convert(value, target_type, strict=False)
    except msgspec.ValidationError as error:
        raise _make_validation_error(str(error), value, descriptions, path) from None


def to_json_value(value: Any, depth: int = 6) -> Any:
    """Convert `value` to JSON types, down to `depth` levels of nesting. NaN becomes None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, str) and _SURROGATE.search(value):
        return _InvalidUnicode()
    if depth and isinstance(value, Mapping):
        return {_SURROGATE.sub("?", str(key)): to_json_value(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [item if type(item) is int else to_json_value(item, depth - 1) for item in value]
    return value


def _make_validation_error(message: str, value: Any, descriptions: Mapping[str, str], path: str) -> DataError:
    """Translate msgspec's error `message` to a `DataError` with the field path and the invalid value."""
    cause, _, location = message.partition(" - at `$")
    for key, index in re.findall(r"\.(\w+)|\[(\d+)\]", location):
        value = value[key or int(index)]
    field = (path + location.rstrip("`")).lstrip(".")
    if missing_match := re.fullmatch(r"Object missing required field `(\w+)`", cause):
        return make_missing_field_error(f"{field}.{missing_match[1]}".lstrip("."), value)
    name = re.sub(r"\d+\]", "]", field.rpartition(".")[2])
    actual = "null or NaN" if value is None else format_value(value)
    kind = "out of range" if re.search("[<>]", cause) else "wrong type"
    return DataError(
        f"must be {descriptions.get(name, 'an object')}, not {actual}", field=field, value=value, kind=kind
    )


def make_missing_field_error(field: str, record: Mapping[Any, Any]) -> DataError:
    """Return the error for a `record` without `field`, suggesting a similar key if it has one."""
    name = field.rpartition(".")[2]
    keys = [str(key)[:60] for key in record if key != name]
    similar = difflib.get_close_matches(name, [key.lower() for key in keys], n=1, cutoff=0.75)
    candidates = [key for key in keys if key.lower() in (*similar, *_REQUIRED_KEY_SYNONYMS.get(name, ()))]
    hint = (
        f"rename {candidates[0]!r} if it is this field"
        if candidates
        else f"add it (the other keys are {format_value(keys)})"
    )
    return DataError(f"is missing: {hint}", field=field, kind="missing field")


def validate_container_count(raw: bytes, field: str | None = None) -> None:
    """Reject JSON with more than `MAX_CONTAINERS` lists and objects, which could take gigabytes once parsed."""
    if len(raw) > MAX_CONTAINERS and raw.count(b"[") + raw.count(b"{") > MAX_CONTAINERS:
        reason = f"contains more lists and objects than the limit of {MAX_CONTAINERS:,}"
        raise DataError(reason, field=field, kind="limit")


def parse_embedded_json(text: str, field: str) -> Any:
    """Parse `text`, the value of a `field` that stores JSON as a string."""
    validate_container_count(text.encode(errors="replace"), field)
    try:
        return msgspec.json.decode(text)
    except ValueError, RecursionError:
        pass  # msgspec rejects NaN, which json accepts
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        raise DataError(
            f"is a string but not JSON: {format_value(text)}", field=field, value=text, kind="not JSON"
        ) from None


def encode_utf8(text: str, field: str) -> bytes:
    """Encode `text`, or raise a `DataError` for `field` if it contains a lone surrogate."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        reason = f"contains an unpaired surrogate at character {error.start + 1}: repair or remove it"
        raise DataError(reason, field=field, value=text, kind="encoding") from None


def to_code_array(value: Any, ndim: int) -> np.ndarray | None:
    """Return `value` as uint16 if it is an `ndim`-D array of valid codes or a list of equal-length rows, else None."""
    if ndim == 2 and isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        first = value[0]
        if all(type(item) is np.ndarray and item.shape == first.shape and item.dtype == first.dtype for item in value):
            value = np.array(value)
    if isinstance(value, np.ndarray) and value.ndim == ndim and value.size and value.dtype.kind in "iu":
        return value.astype(np.uint16) if value.min() >= 0 and value.max() <= MAX_CODE else None
    return None


def to_code_grid(lists: Sequence[Any]) -> np.ndarray:
    """Stack equal-length lists or uint16 arrays of valid codes into a 2-D uint16 array."""
    pack = struct.Struct(f"{len(lists[0])}H").pack  # three times as fast as np.array
    raw = b"".join([pack(*codes) if type(codes) is list else codes.tobytes() for codes in lists])
    return np.frombuffer(raw, np.uint16).reshape(len(lists), -1)
