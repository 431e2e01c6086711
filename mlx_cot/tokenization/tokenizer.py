"""Immutable copies of text tokenizers. They are cached, so that a warm start does not import `transformers`."""

import importlib.util
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from mlx_cot.errors import DataError
from mlx_cot.runtime.files import read_json, write_files_atomic
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.runtime.hub import download_files, split_hub_name
from mlx_cot.storage.cache import TOKENIZER_PREFIX, CacheDirectory, DiskCacheEntries, fingerprint_file, get_cache_root
from mlx_cot.storage.columns import ColumnWriter
from mlx_cot.storage.ragged import Ragged
from mlx_cot.tokenization.word_cache import WordEncoder, encode_texts, has_word_boundaries

# Matches every token that a layout may reserve. Their IDs are recorded when a tokenizer is copied.
_MARKUP_PATTERN = re.compile(r"<[^<>\s]+>|\[[A-Z_]+[:_]?\w*\]")
_BYTES = "bytes"
_TOKENIZER_FILES = (
    *("config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.model"),
)


class Tokenizer:
    """A serialized tokenizer.

    Args:
        name: Hub name, directory or "bytes".
        definition: The JSON of a `tokenizers.Tokenizer`, as uint8.
        metadata: Metadata that is available without parsing `definition`: `size`, `pad_id`, `markup_ids`, and hashes of
            the definition (`exact`) and of the ordinary tokens (`words`).
    """

    def __init__(self, name: str, definition: np.ndarray, metadata: dict[str, Any]) -> None:
        self.name, self.definition, self.metadata = name, definition, metadata
        self.size: int = metadata["size"]
        self.pad_id: int | None = metadata["pad_id"]
        self.markup_ids: dict[str, int] = metadata["markup_ids"]

    @classmethod
    def from_backend(cls, name: str, backend: Any, pad_id: int | None = None) -> Tokenizer:
        """Serialize the `tokenizers.Tokenizer` `backend`, with truncation and padding disabled."""
        if backend.truncation or backend.padding:  # transformers keeps the settings of its last call
            backend = type(backend).from_str(backend.to_str())
            backend.no_truncation()
            backend.no_padding()
        definition = backend.to_str().encode()
        ids = backend.get_vocab()
        markup = {token: ids[token] for token in filter(_MARKUP_PATTERN.fullmatch, ids)}
        markup |= {
            token.content: index
            for index, token in backend.get_added_tokens_decoder().items()
            if not token.content.isspace()
        }
        words = sorted(ids.keys() - markup.keys(), key=ids.__getitem__)
        metadata = {
            "size": max(ids.values(), default=-1) + 1,
            "pad_id": pad_id,
            "markup_ids": markup,
            "exact": compute_digest(definition),
            "words": compute_digest(words),  # unlike `exact`, independent of library versions
        }
        return cls(name, np.frombuffer(definition, np.uint8), metadata)

    def make_backend(self) -> Any:
        """Build a new `tokenizers.Tokenizer` from the definition."""
        import tokenizers

        return tokenizers.Tokenizer.from_buffer(self.definition.tobytes())


class TextEncoder:
    """Encodes user text. Special tokens and `reserved` tokens that occur in it are encoded as plain text."""

    def __init__(self, tokenizer: Tokenizer, reserved: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        self._reserved = sorted(token for token in reserved if token in tokenizer.markup_ids)
        self.fingerprint = compute_digest(tokenizer.metadata["exact"], self._reserved)

    def __getstate__(self) -> dict[str, Any]:
        # A pickled backend loses its encode_special_tokens setting.
        return {name: value for name, value in vars(self).items() if name not in ("backend", "_encode_texts")}

    @cached_property
    def backend(self) -> Any:
        backend = self._tokenizer.make_backend()
        backend.add_special_tokens(self._reserved)
        backend.encode_special_tokens = True
        return backend

    def encode(self, texts: Sequence[str]) -> Ragged:
        """Return the int32 token IDs of each of `texts`."""
        if self._tokenizer.name == _BYTES:
            raw = Ragged.from_bytes([text.encode() for text in texts])
            return Ragged(raw.values.astype(np.int32), raw.starts)
        unique_texts = list(dict.fromkeys(texts))
        ids_by_text = dict(zip(unique_texts, self._encode_texts(unique_texts), strict=True))
        ids = Ragged.from_bytes([ids_by_text[text] for text in texts], np.int32)
        if not np.isin(ids.values, list(self._special_tokens)).any():
            return ids
        plain_ids = [self._split_special_tokens(text, ids.item(index).tolist()) for index, text in enumerate(texts)]
        return Ragged.from_sizes(np.fromiter(chain.from_iterable(plain_ids), np.int32), list(map(len, plain_ids)))

    @cached_property
    def splits_at_spaces(self) -> bool:
        """Whether the pieces of `split_before_spaces` have the same tokens alone as within their text."""
        return self._tokenizer.name == _BYTES or has_word_boundaries(self.backend)

    @cached_property
    def _encode_texts(self) -> Callable[[list[str]], list[bytes]]:
        return WordEncoder(self.backend) if has_word_boundaries(self.backend) else partial(encode_texts, self.backend)

    def encode_markup(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Return the int32 token IDs of trusted `texts`, in which special tokens are recognized."""
        self.backend.encode_special_tokens = False
        try:
            return [np.array(self.backend.encode(text, add_special_tokens=False).ids, np.int32) for text in texts]
        finally:
            self.backend.encode_special_tokens = True

    def decode_tokens(self, ids: Sequence[int]) -> list[str]:
        """Return the text that each of `ids` adds when decoded: empty if it ends inside a UTF-8 sequence."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self.backend, index) or "" for index in ids]

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        return {
            index: token.content for index, token in self.backend.get_added_tokens_decoder().items() if token.special
        }

    def _split_special_tokens(self, text: str, ids: list[int]) -> list[int]:
        """Re-encode `text`, split inside each special token in `ids`, which the model's vocabulary matched."""
        if self._special_tokens.keys().isdisjoint(ids):
            return ids
        matched_tokens = {self._special_tokens[index] for index in ids if index in self._special_tokens}
        split_offsets = {
            match.start() + 1
            for token in matched_tokens
            for match in re.finditer(re.escape(token), text)
            if len(token) > 1
        }
        if not split_offsets and len(text) > 1 and not matched_tokens.isdisjoint(self._reserved):
            split_offsets = {len(text) // 2}  # the token appears only after normalization
        if not split_offsets:
            return ids  # the unknown token, for out-of-vocabulary text
        return self.encode(
            [text[start:stop] for start, stop in pairwise([0, *sorted(split_offsets), len(text)])]
        ).values.tolist()


def load_tokenizer(source: Any, cache_dir: CacheDirectory = None, byte_markup: Sequence[str] = ()) -> Tokenizer:
    """Load a tokenizer, from the cache if possible.

    Args:
        source: "bytes", a hub name, a directory or a tokenizer object.
        cache_dir: Cache directory, or None for the default.
        byte_markup: Special tokens to add to the "bytes" tokenizer. The first is its pad token.
    """
    if isinstance(source, Tokenizer):
        return source
    if not isinstance(source, str | os.PathLike):
        return _copy_tokenizer(getattr(source, "name_or_path", "") or type(source).__name__, source)
    if source == _BYTES:
        return _make_byte_tokenizer(byte_markup)
    name = os.path.expanduser(source)
    entries = _get_cache_entries(name, cache_dir)
    if entries and (entry := entries.find("tokenizer-copy")):
        return Tokenizer(name, entry["definition"], entry.meta)
    tokenizer = _copy_tokenizer(name, _load_pretrained(name))

    def write_entry(writer: ColumnWriter) -> None:
        writer.append({"definition": tokenizer.definition})
        writer.meta = tokenizer.metadata

    if entries := _get_cache_entries(name, cache_dir):  # its files may have been downloaded just now
        entries.get_or_build("tokenizer-copy", write_entry)
    return tokenizer


def _get_cache_entries(name: str, cache_dir: CacheDirectory) -> DiskCacheEntries | None:
    """Return the cache entries of the tokenizer `name`, or None if its files are not available locally."""
    directory = Path(name)
    if directory.is_dir():
        name = str(directory.resolve())
    else:
        from huggingface_hub.constants import HF_HUB_CACHE  # the hub's cache lookup takes 0.3 s to import

        repository = Path(HF_HUB_CACHE, "models--" + name.replace("/", "--"))
        try:
            directory = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
        except OSError:
            return None
    files = sorted(
        path for path in directory.glob("*") if path.suffix in (".json", ".txt", ".model") and path.is_file()
    )
    transformers_spec = importlib.util.find_spec(
        "transformers"
    )  # its versions build different tokenizers from the same files
    if transformers_spec and transformers_spec.origin:
        files.append(Path(transformers_spec.origin))
    fingerprint = compute_digest([(path.name, fingerprint_file(path)) for path in files])
    return DiskCacheEntries(get_cache_root(cache_dir), TOKENIZER_PREFIX + name, fingerprint)


def _load_pretrained(name: str) -> Any:
    from transformers import AutoTokenizer, logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it warns about an unknown model_type in config.json
    try:
        source, subdirectory = split_hub_name(name)
        directory = download_files(source, [posixpath.join(subdirectory, pattern) for pattern in _TOKENIZER_FILES])
        # transformers overrides the class in some repositories' config.json by their name, so pass the name. Without
        # that file, it rejects a name in local_files_only mode.
        has_config = (directory / subdirectory / "config.json").is_file()
        tokenizer = AutoTokenizer.from_pretrained(
            source if has_config else directory, subfolder=subdirectory, local_files_only=True, trust_remote_code=False
        )
        if set(tokenizer.get_vocab()) <= set(tokenizer.get_added_vocab()):
            raise ValueError("it has no vocabulary files")
    except Exception as error:  # transformers and the hub raise many exception types
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        hint = 'Pass a hub name (which needs the network once), a directory with tokenizer.json, or "bytes"'
        raise DataError(f"cannot load the tokenizer {name!r} ({cause}). {hint}", kind="tokenizer") from error
    finally:
        logging.set_verbosity(verbosity)
    return tokenizer


def _copy_tokenizer(name: str, tokenizer: Any) -> Tokenizer:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "encode_batch_fast"):
        reason = f"cannot use the tokenizer {name!r}: it must be backed by the `tokenizers` library (tokenizer.json)"
        raise DataError(reason, kind="tokenizer")
    name = f"./{name}" if name == _BYTES else name
    return Tokenizer.from_backend(name, backend, getattr(tokenizer, "pad_token_id", None))


def _make_byte_tokenizer(markup: Sequence[str]) -> Tokenizer:
    """Build a tokenizer whose IDs are bytes. ByteLevel maps visible Latin-1 to itself, and other bytes to U+0100 on."""
    from tokenizers import Tokenizer as Backend
    from tokenizers import decoders, models, pre_tokenizers

    visible = {ord(character) for character in pre_tokenizers.ByteLevel.alphabet()} & set(range(256))
    hidden = [byte for byte in range(256) if byte not in visible]
    ids = {chr(byte): byte for byte in visible} | {chr(256 + rank): byte for rank, byte in enumerate(hidden)}
    backend = Backend(models.BPE(ids, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(markup))
    return Tokenizer.from_backend(_BYTES, backend, 256 if markup else None)


def save_tokenizer(tokenizer: Tokenizer, directory: Path, metadata: dict[str, Any]) -> None:
    """Write `tokenizer` and the JSON-serializable `metadata` to `directory`, atomically."""
    directory.mkdir(parents=True, exist_ok=True)
    record = {"format": 1, "name": tokenizer.name, "pad_id": tokenizer.pad_id, **metadata}
    write_files_atomic(
        {
            directory / "tokenizer.json": [tokenizer.definition.tobytes()],
            directory / "mlx_cot_vocab.json": [json.dumps(record, indent=1).encode()],
        }
    )


def read_tokenizer(directory: Path) -> tuple[Tokenizer, dict[str, Any]]:
    """Return the tokenizer and the metadata that `save_tokenizer` wrote to `directory`."""
    from tokenizers import Tokenizer as Backend

    record = read_json(directory / "mlx_cot_vocab.json")
    if record.get("format") != 1:
        raise ValueError(f"the vocabulary in {directory} has format {record.get('format')!r}: upgrade mlx-cot")
    backend = Backend.from_buffer((directory / "tokenizer.json").read_bytes())
    return Tokenizer.from_backend(record["name"], backend, record["pad_id"]), record
