"""Validation that needs the whole corpus and the dataset options: key names, codec, levels, code ranges, plans."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from itertools import islice

import numpy as np

from mlx_cot.codecs import MAX_CODEBOOK_SIZE, Codec, find_codec, resolve_codec
from mlx_cot.corpus.extra_columns import DTYPES, SCALAR, ExtraColumn, load_extra_column
from mlx_cot.corpus.plan_schema import PlanStatus
from mlx_cot.corpus.schema import UNREADABLE, Schema, make_near_miss_error
from mlx_cot.corpus.store import Corpus
from mlx_cot.errors import DataError

TRANSPOSED = "transposed levels"
_MODEL_LEVELS, _CODEC_LEVELS = 16, 32
_MIN_LEVELS = 4  # fewer inner lists are treated as a very short clip


class CorpusValidator:
    """Collects at most one error per row. `valid` is the boolean mask of rows without an error."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus
        self.valid = np.ones(len(corpus), bool)
        self.problems: list[DataError] = []  # of the skipped rows; set by raise_errors()
        self._error_iterators: list[Iterator[DataError]] = [corpus.iter_parse_errors()]

    def flag_rows(self, is_invalid: np.ndarray, make_error: Callable[[int], DataError]) -> None:
        """Invalidate the rows in the mask `is_invalid`. `make_error(row)` is called lazily to build their errors."""
        rows = np.flatnonzero(is_invalid & self.valid)
        self.valid[rows] = False
        self._error_iterators.append(map(make_error, map(int, rows)))

    def raise_errors(self, strict: bool) -> None:
        """Raise the first error if `strict`, if no row is valid or if a file is unreadable; else set `problems`."""
        file_order = {file: index for index, file in enumerate(self.corpus.files)}
        problems = [problem for errors in self._error_iterators for problem in islice(errors, 1 if strict else None)]
        problems.sort(key=lambda problem: (file_order[str(problem.file)], problem.line or 0))
        fatal = problems if strict or not self.valid.any() else [p for p in problems if p.kind == UNREADABLE]
        if fatal:
            fatal[0].others = [problem for problem in problems if problem is not fatal[0]]
            raise fatal[0]
        if not len(self.valid):
            raise DataError("is empty: it has no rows", file=self.corpus.name, kind="empty corpus")
        self.problems = problems

    def make_fatal_error(self, error: DataError) -> DataError:
        """Attach the skipped rows' errors to the unskippable `error`, so that `check` lists them too."""
        error.others = list(self.problems)
        return error


def validate_key_names(validator: CorpusValidator, schema: Schema, unused: Collection[str] = ()) -> None:
    """Raise if a file has a near miss of an optional key and never the key itself. Keys in `unused` are ignored."""
    corpus = validator.corpus
    near_misses = corpus.rows.get_ragged("near_misses")
    if not len(near_misses.values):
        return
    find_rows_with = cache(partial(schema.find_rows_with, corpus.rows))
    checked_keys = set()  # every chunk records a key again, but only the file's first row with it counts
    for row in np.flatnonzero(near_misses.sizes).tolist():
        file_rows = corpus.get_file_rows(row)
        for expected_key, actual_key, has_both in json.loads(near_misses.text(row)):
            if (file_rows.start, actual_key) in checked_keys:
                continue
            checked_keys.add((file_rows.start, actual_key))
            if not has_both and expected_key not in unused and not find_rows_with(expected_key)[file_rows].any():
                error = make_near_miss_error(expected_key, actual_key)
                error.file, error.line = corpus.get_location(row)
                raise validator.make_fatal_error(error)


def resolve_corpus_codec(validator: CorpusValidator, codec: Codec | str | None) -> tuple[Codec | None, str | None]:
    """Return `codec`, else the rows' most common codec, with its name. Flag rows that name another codec.

    For an unregistered name, the returned codec is None.
    """
    codec = None if codec is None else resolve_codec(codec)
    corpus = validator.corpus
    names, keys = corpus.rows.get_ragged("codec"), corpus.rows["codec_key"]
    if not len(names.values):
        return codec, codec.name.lower() if codec else None
    has_name = names.sizes > 0
    distinct, first = np.unique(keys, return_index=True)
    key_by_name = {names.text(int(row)): key for key, row in zip(distinct, first, strict=True)}
    most_common_key = _find_mode(keys[has_name])
    expected = (
        codec.name.lower() if codec else next(name for name, key in key_by_name.items() if key == most_common_key)
    )

    def make_error(row: int) -> DataError:
        reason = f"is {names.text(row)!r}, but the dataset's codec is {expected!r}: codes of two codecs cannot be mixed"
        return corpus.make_error(row, reason, field="codec", value=names.text(row), kind="other codec")

    validator.flag_rows(has_name & (keys != key_by_name[expected]) if expected in key_by_name else has_name, make_error)
    return codec or find_codec(expected), expected


def resolve_levels(
    validator: CorpusValidator, requested_levels: int | None, codec: Codec | None, residuals_optional: bool
) -> int:
    """Return `requested_levels`, else the rows' most common RVQ level count. Flag incompatible rows.

    With `residuals_optional`, rows with one level may be mixed with rows that have more.
    """
    corpus = validator.corpus
    counts = corpus.rows.get_ragged("peaks").sizes
    is_exempt = (counts == 1) & (residuals_optional and bool((counts > 1).any()))
    if requested_levels and codec and requested_levels > codec.levels:
        raise ValueError(f"levels={requested_levels}, but the codec {codec.name!r} has only {codec.levels}")

    def flag_rows(is_invalid: np.ndarray, cause: str) -> None:
        def make_error(row: int) -> DataError:
            count = int(counts[row])
            unit = "level" if count == 1 else "levels"
            reason = f"results in {count} {unit}, but {cause}"
            return corpus.make_error(row, reason, field="residual_codes", value=count, kind="level count")

        validator.flag_rows(is_invalid & ~is_exempt, make_error)

    if requested_levels:
        flag_rows(counts < requested_levels, f"levels={requested_levels} asks for more: lower it")
        return requested_levels
    if codec:
        flag_rows(
            counts > codec.levels,
            f"the codec {codec.name!r} has {codec.levels}: set codec to the one that encoded them",
        )
    levels = _find_mode(counts[validator.valid & ~is_exempt])
    flag_rows(counts != levels, f"most rows have {levels}: encode all rows alike, or set levels to the smallest count")
    return levels


def check_codes(
    validator: CorpusValidator, levels: int, codec: Codec | None, speech_tokens: int | None
) -> tuple[int, ...]:
    """Flag rows with a code outside its codebook or, at level 0, not below `speech_tokens`.

    Returns:
        The codebook size of each of the first `levels` levels: from `codec`, else the highest code plus 1.
    """
    corpus = validator.corpus
    peaks, codes = corpus.rows.get_ragged("peaks"), corpus.rows.get_ragged("codes")
    counts = peaks.sizes
    limits = list(codec.codebook_sizes[:levels]) if codec else [MAX_CODEBOOK_SIZE] * levels
    codec_name = codec.name if codec else None
    causes = [f"level {level} of the codec {codec_name!r}" for level in range(levels)]
    if speech_tokens and speech_tokens < limits[0]:
        limits[0], causes[0] = speech_tokens, "the speech vocabulary"

    def get_level_peaks(level: int) -> np.ndarray:
        return np.where(counts > level, peaks.values.take(peaks.starts[:-1] + level, mode="clip"), 0)

    def make_error(row: int) -> DataError:
        grid = codes.item(row).reshape(-1, counts[row])[:, :levels]
        level, frame = np.argwhere((grid >= limits[: grid.shape[1]]).T)[0].tolist()
        field = f"residual_codes[{level - 1}][{frame}]" if level else f"speech_tokens[{frame}]"
        code = int(grid[frame, level])
        reason = (
            f"is {code}, but {causes[level]} has codes 0 to {limits[level] - 1}: set codec to the one that encoded them"
        )
        return corpus.make_error(row, reason, field=field, value=code, kind="out of range")

    for level in range(levels):
        if limits[level] < MAX_CODEBOOK_SIZE:
            validator.flag_rows(get_level_peaks(level) >= limits[level], make_error)
    if codec:
        return codec.codebook_sizes[:levels]
    return tuple(int(get_level_peaks(level).max(initial=0, where=validator.valid)) + 1 for level in range(levels))


def check_plans(validator: CorpusValidator) -> None:
    """Flag rows whose plan failed validation."""
    is_invalid = validator.corpus.rows["plan_status"] == PlanStatus.FAULTY
    validator.flag_rows(is_invalid, partial(get_plan_error, validator.corpus))


def validate_pitch_key(validator: CorpusValidator) -> None:
    """Raise if a file has a near miss of `pitch_bin` and never the key itself: every word would be unvoiced."""
    corpus = validator.corpus
    plan_errors = corpus.rows.get_ragged("plan_faults")
    if not len(plan_errors.values):
        return
    has_near_miss = (plan_errors.sizes > 0) & (corpus.rows["plan_status"] == PlanStatus.USABLE)
    checked_up_to = 0
    for row in np.flatnonzero(has_near_miss).tolist():
        if row >= checked_up_to:
            file_rows = corpus.get_file_rows(row)
            if not corpus.rows["has_pitch_bin"][file_rows].any():
                raise validator.make_fatal_error(get_plan_error(corpus, row))
            checked_up_to = file_rows.stop


def get_plan_error(corpus: Corpus, row: int, column: str = "plan_faults") -> DataError:
    """Return the plan error that `column` stores for `row`."""
    return corpus.make_error(row, **json.loads(corpus.rows.get_ragged(column).text(row)))


def resolve_extra_column(validator: CorpusValidator, name: str) -> ExtraColumn:
    """Load the extra column `name` with its most common size, and flag rows with another size."""
    values, dtype_indices, sizes = load_extra_column(validator.corpus.rows, name)
    size = _find_mode(sizes[validator.valid])

    def format_size(size: int) -> str:
        return "a single number" if size == SCALAR else f"a list of {size}"

    def make_error(row: int) -> DataError:
        reason = f"is {format_size(sizes[row])}, but in most rows it is {format_size(size)}: use one size in all rows"
        return validator.corpus.make_error(row, reason, field=name, value=int(sizes[row]), kind="wrong size")

    validator.flag_rows(sizes != size, make_error)
    dtype = DTYPES[dtype_indices.max(initial=0, where=validator.valid)]
    return ExtraColumn(values, dtype, () if size == SCALAR else (size,))


def _find_mode(values: np.ndarray) -> int:
    """Return the most common of `values` (the earliest on a tie), or 1 if there are none."""
    if not len(values):
        return 1
    if values.min() == values.max():
        return int(values[0])
    distinct, first, counts = np.unique(values, return_index=True, return_counts=True)
    return int(distinct[np.lexsort((first, -counts))[0]])


def check_orientation(validator: CorpusValidator, channels: int) -> None:
    """Flag dialogue rows whose codes have shape (codebooks, frames), which would yield scrambled frames.

    The heuristic relies on the codebook count being constant in a corpus, while frame counts vary. `channels` is the
    number of codebooks that the model reads.
    """
    corpus = validator.corpus
    lengths, widths = corpus.rows.get_ragged("block_lengths"), corpus.rows["block_widths"]
    level_counts = [channels, _MODEL_LEVELS, _CODEC_LEVELS]
    is_level_width = np.isin(widths, level_counts)
    if is_level_width.all():
        return
    is_level_length = np.isin(lengths.values, level_counts) & (lengths.values >= _MIN_LEVELS)
    most_common_width = Counter(widths.tolist()).most_common(1)[0][0]
    is_constant_width = (widths == most_common_width) & (
        len(np.unique(lengths.values[widths == most_common_width])) > 1
    )
    transposed = ~is_level_width & ~is_constant_width & (is_level_length | (widths > _CODEC_LEVELS))
    # A shape such as 16 x 32 is ambiguous, so it follows the majority.
    is_ambiguous = is_level_width & is_level_length
    if np.count_nonzero(transposed) > np.count_nonzero(~transposed & ~is_ambiguous):
        transposed |= is_ambiguous
    by_row = lengths._replace(values=transposed)

    def make_error(row: int) -> DataError:
        block = int(by_row.item(row).argmax())
        index = lengths.starts[row] + block
        turn = block - 1 if corpus.rows["voice_frames"][row] else block
        field = "ref_audio_codes" if turn < 0 else f"conversations[{turn}].audio_codes"
        reason = (
            f"is {lengths.values[index]} x {widths[index]}, which looks transposed, with codebooks first: "
            f"write one list of {channels} codes for each frame"
        )
        return corpus.make_error(row, reason, field=field, kind=TRANSPOSED)

    validator.flag_rows(by_row.compute_sums() > 0, make_error)
