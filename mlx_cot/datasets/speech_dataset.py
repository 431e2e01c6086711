"""The base of the flat, frame and custom layouts' datasets: vocabulary, speakers and codes of speech rows."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mlx_cot.corpus.plan_schema import PlanStatus
from mlx_cot.corpus.sources import Source
from mlx_cot.corpus.speakers import resolve_speakers
from mlx_cot.corpus.speech_schema import NO_SPEAKER, PROMPT_TEXT, TAGS_TEXT, TEXTS_PER_ROW, SpeechSchema
from mlx_cot.corpus.validation import check_codes, get_plan_error, resolve_levels, validate_key_names
from mlx_cot.datasets.corpus_dataset import CorpusDataset, OpenedCorpus, Transcript
from mlx_cot.datasets.spec import Spec
from mlx_cot.errors import DataError
from mlx_cot.layouts.base import Layout
from mlx_cot.layouts.options import RowOptions
from mlx_cot.plan import PlanWord
from mlx_cot.tokenization.vocab import DEFAULT_SPEECH_TOKENS, DEFAULT_TOKENIZER, Vocab


class TextSizes(NamedTuple):
    """The token count of each text, by stored row."""

    prompt: np.ndarray
    prose: np.ndarray
    tags: np.ndarray
    spaced_tags: np.ndarray


class SpeechCorpus(OpenedCorpus):
    """A corpus of speech rows during dataset construction.

    Args:
        source: The rows.
        options: The dataset's options.
        plan_field: The field that holds a row's prosody plan.
        codes_are_tokens: Level 0 is written as speech tokens, so it must fit the vocabulary.
        residuals_optional: Rows may have level 0 only.
        unused_keys: Optional fields that the layout ignores, whose misspellings are no error.
    """

    def __init__(
        self,
        source: Source,
        options: RowOptions,
        *,
        plan_field: str = "plan",
        codes_are_tokens: bool = False,
        residuals_optional: bool = False,
        unused_keys: Iterable[str] = (),
    ) -> None:
        vocab = options.tokenizer
        if not isinstance(vocab, Vocab):
            vocab = Vocab(DEFAULT_TOKENIZER if vocab is None else vocab, cache_dir=options.cache_dir)
        super().__init__(source, SpeechSchema(plan_field, options.text_language), vocab.encoder, options)
        validate_key_names(self.validator, self.schema, unused={*unused_keys, *options.get_unused_keys(plan_field)})

        min_speech_tokens = self.codec.codebook_sizes[0] if codes_are_tokens and self.codec else 0
        self.vocab = _resize_speech_vocab(vocab, min_speech_tokens, is_user_vocab=vocab is options.tokenizer)
        self.levels = resolve_levels(self.validator, options.levels, self.codec, residuals_optional)
        speech_tokens = self.vocab.num_speech_tokens if codes_are_tokens else None
        self.codebook_sizes = check_codes(self.validator, self.levels, self.codec, speech_tokens)
        self.speakers = resolve_speakers(self.corpus, options.default_speaker_id)
        self.frames = self.corpus.rows["frames"]

    def find_rows_with(self, *keys: str) -> np.ndarray:
        """Return a mask of the stored rows that have any of the optional fields `keys`."""
        return np.logical_or.reduce([self.schema.find_rows_with(self.corpus.rows, key) for key in keys])

    def get_text_sizes(self) -> TextSizes:
        starts = self.corpus.tokens.starts
        sizes = (starts[text + 1 :: TEXTS_PER_ROW] - starts[text:-1:TEXTS_PER_ROW] for text in range(TEXTS_PER_ROW))
        return TextSizes(*(size.astype(np.int32) for size in sizes))


class SpeechDataset(CorpusDataset):
    """A dataset of speech rows. Rows above `max_seq_len` or without frames are dropped.

    `metadata` has at least `length` and `frames`. `optional_keys` names the layout's optional batch keys that the
    corpus has data for.
    """

    def __init__(
        self,
        opened: SpeechCorpus,
        layout: Layout,
        options: RowOptions,
        *,
        metadata: Mapping[str, Any],
        drop_masks: Mapping[str, np.ndarray],
        optional_keys: Iterable[str] = (),
    ) -> None:
        columns, speakers = opened.corpus.rows, opened.speakers
        self._schema = opened.schema
        self._codes, self._level_starts = columns.get_ragged("codes"), columns.get_ragged("peaks").starts

        if (speakers.ids != NO_SPEAKER).any(where=opened.validator.valid):
            optional_keys = [*optional_keys, "speaker_ids"]
        options = dataclasses.replace(options, tokenizer=opened.vocab, codec=opened.codec, levels=opened.levels)
        spec = Spec.of(
            layout,
            opened.vocab,
            codec=opened.codec,
            codebook_sizes=opened.codebook_sizes,
            speakers={},
            options=options.to_json(),
            extra_keys=optional_keys,
        )
        stable_speakers = speakers.ids
        if speakers.names:
            stable_speakers = np.where(speakers.ids == speakers.written, speakers.ids, NO_SPEAKER)
        metadata = {
            **metadata,
            "speaker": speakers.ids,
            "raw_speaker": speakers.written,
            "stable_speaker": stable_speakers,
            "speaker_name_key": columns["speaker_name_key"],
            "plan_status": columns["plan_status"],
        }
        overlong = (metadata["length"] > options.max_seq_len) | (metadata["frames"] < 1)
        drop_masks = {**drop_masks, "overlong": overlong}
        super().__init__(opened, spec, options, metadata=metadata, drop_masks=drop_masks, names=speakers.names)

    def get_stored_levels(self) -> np.ndarray:
        return self._locate_codes(self.stored_rows)[1]

    def iterate_transcripts(self) -> Iterator[Transcript]:
        texts, frames = self.corpus.rows.get_ragged("texts"), self.corpus.rows["frames"]
        for row in self.stored_rows.tolist():
            yield Transcript(row, "prompt", texts.text(row * TEXTS_PER_ROW + PROMPT_TEXT), int(frames[row]))

    def get_stored_texts(self, rows: np.ndarray) -> list[str]:
        return self.corpus.rows.get_ragged("texts").get_texts(rows * TEXTS_PER_ROW + PROMPT_TEXT)

    def get_written_texts(self, rows: np.ndarray) -> list[str]:
        pairs = zip(
            self.corpus.rows.get_ragged("written_prompt").get_texts(rows), self.get_stored_texts(rows), strict=True
        )
        return [written or stored for written, stored in pairs]

    def count_stored_frames(self, rows: np.ndarray) -> np.ndarray:
        return self.corpus.rows["frames"][rows]

    def count_stored_plan_words(self, rows: np.ndarray) -> np.ndarray:
        starts = self.corpus.rows.get_ragged("plan_frames").starts
        return starts[rows + 1] - starts[rows]

    def get_stored_written_prompt(self, row: int) -> str | None:
        return self.corpus.rows.get_ragged("written_prompt").text(row) or None

    def get_stored_plan(self, row: int) -> list[PlanWord]:
        columns = self.corpus.rows
        if len(columns.get_ragged("plan_mismatches").item(row)):
            return []
        start, stop = columns.get_ragged("plan_frames").starts[row : row + 2]
        bins = columns["plan_bins"].reshape(-1, 3)[start:stop].tolist()
        return [PlanWord(None if pitch < 0 else pitch, duration, energy) for pitch, duration, energy in bins]

    def count_tag_strings(self, rows: np.ndarray) -> Counter[str]:
        columns = self.corpus.rows
        tag_masks = [self._schema.find_rows_with(columns, key)[rows] for key in ("emotion_label", "pace", "pitch")]
        texts = columns.get_ragged("texts")
        return Counter(texts.text(row * TEXTS_PER_ROW + TAGS_TEXT) for row in rows[np.any(tag_masks, axis=0)].tolist())

    def find_warnings(self) -> Iterator[DataError]:
        for row in self.stored_rows[self.get_metadata("plan_status") == PlanStatus.REJECTED].tolist():
            problem = get_plan_error(self.corpus, row)
            if id := self.corpus.rows.get_ragged("id").text(row):
                problem.reason, problem.value = f"{problem.reason} (id {id!r})", id
            yield problem

    def _locate_codes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the offset of each stored row's codes, and its number of stored levels."""
        return self._codes.starts[rows], self._level_starts[rows + 1] - self._level_starts[rows]


def get_code_dtype(spec: Spec) -> type:
    """Return the NumPy dtype for building codes. int16 halves the bytes to copy; `to_mlx` widens it."""
    return np.int16 if max(spec.codebook_sizes) <= 2**15 else np.int32


def _resize_speech_vocab(vocab: Vocab, min_speech_tokens: int, is_user_vocab: bool) -> Vocab:
    if is_user_vocab:
        if vocab.num_speech_tokens < min_speech_tokens:
            raise ValueError(
                f"this codec requires Vocab(num_speech_tokens={min_speech_tokens}), not {vocab.num_speech_tokens}"
            )
        return vocab
    size = max(min_speech_tokens, vocab.existing_speech_token_count) or DEFAULT_SPEECH_TOKENS
    return vocab if size == vocab.num_speech_tokens else Vocab(vocab, size)
