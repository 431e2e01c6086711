"""The MOSS-TTS-Realtime grid format, shared by training rows and generation prompts."""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlx_cot.corpus.dialogue_schema import ROLES
from mlx_cot.datasets.batch import HostBatch
from mlx_cot.errors import DataError
from mlx_cot.layouts.options import RealtimeOptions
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.storage.cache import CacheDirectory
from mlx_cot.tokenization.tokenizer import TextEncoder, Tokenizer, load_tokenizer, read_tokenizer, save_tokenizer
from mlx_cot.tokenization.vocab import Vocab

DEFAULT_TOKENIZER = "OpenMOSS-Team/MOSS-TTS-Realtime"

# The model was trained on exactly these strings.
BLOCK_START, BLOCK_END_TOKEN = "<|im_start|>", "<|im_end|>"
BLOCK_END = BLOCK_END_TOKEN + "\n"
SYSTEM_PROMPT = (
    f"{BLOCK_START}system\nYou are a highly expressive text-to-speech (TTS) engine developed by Mosi Intelligence. \n"
    "You possess natural language understanding, emotional modeling, and multi-style speech generation capabilities, "
    f"allowing you to generate the corresponding speech based on the text given in the assistant.{BLOCK_END}"
)
VOICE_PROMPT = f"{BLOCK_START}context\nThe assistant section should be synthesized using the following voice timbre:"

_OPTION_NAMES = [field.name for field in dataclasses.fields(RealtimeOptions)]


class DecodedTurn(NamedTuple):
    role: str
    text: str
    codes: np.ndarray  # frames x channels


class DecodedDialogue(NamedTuple):
    """The result of `decode` in the dialogue layout. `voice` is the reference audio's codes, if any."""

    system: str
    voice: np.ndarray | None
    turns: list[DecodedTurn]

    @property
    def codes(self) -> np.ndarray:
        """The frames of all turns, concatenated."""
        return np.concatenate([turn.codes for turn in self.turns])


class TurnSpan(NamedTuple):
    """The positions of one turn in a grid."""

    role: str
    header: slice
    text: slice
    audio: slice  # the frames, without BOS and EOS


class DialogueFormat:
    """The vocabulary of the dialogue layout, with methods that write and parse its grids.

    A grid has shape (positions, 1 + channels); `DialogueDataset` has a diagram. It is a prefix (the system prompt and
    an optional reference voice) followed by turns.

    Args:
        tokenizer: A hub name, a directory, "bytes", a tokenizer or a vocabulary; None for `DEFAULT_TOKENIZER`.
        options: The special tokens, the channel count and the text's lead over the audio.
        cache_dir: The cache directory for the tokenizer.
    """

    def __init__(self, tokenizer: Any, options: RealtimeOptions, cache_dir: CacheDirectory = None) -> None:
        self.options = RealtimeOptions(**{name: getattr(options, name) for name in _OPTION_NAMES})
        special_codes = (options.audio_channel_pad, options.audio_bos_token, options.audio_eos_token)
        if len(set(special_codes)) < 3 or min(special_codes) != special_codes[0]:
            raise ValueError(f"audio BOS and EOS must differ and exceed audio_channel_pad, got {special_codes}")
        markup = [BLOCK_START, BLOCK_END_TOKEN, options.audio_pad_token, options.text_pad_token]
        source = DEFAULT_TOKENIZER if tokenizer is None else tokenizer
        source = source.tokenizer if isinstance(source, Vocab | DialogueFormat) else source
        self.tokenizer: Tokenizer = load_tokenizer(source, cache_dir, byte_markup=["<|endoftext|>", *markup])
        if missing_tokens := [token for token in markup if token not in self.tokenizer.markup_ids]:
            hint = f'use {DEFAULT_TOKENIZER} or "bytes", '
            hint += f"or add them with add_tokens({missing_tokens}, special_tokens=True)"
            raise DataError(
                f"the tokenizer {self.tokenizer.name!r} lacks {', '.join(missing_tokens)}: {hint}", kind="tokenizer"
            )
        self.opener_id, _, self.audio_pad_id, self.text_pad_id = (self.tokenizer.markup_ids[token] for token in markup)
        self.pad_id = self.text_pad_id if self.tokenizer.pad_id is None else self.tokenizer.pad_id
        self.encoder = TextEncoder(self.tokenizer, markup)
        self.fingerprint = compute_digest(self.tokenizer.metadata["words"], self.tokenizer.markup_ids, self.pad_id)

        self.system_prompt = SYSTEM_PROMPT if options.tts_system_prompt is None else options.tts_system_prompt
        system = self.system_prompt.removesuffix(BLOCK_END).removesuffix(BLOCK_END_TOKEN)
        # Each block but the first starts with the previous block's end marker.
        markup_texts = [system, BLOCK_END + VOICE_PROMPT if system else VOICE_PROMPT]
        markup_texts += [f"{closer}{BLOCK_START}{role}\n" for closer in ("", BLOCK_END) for role in ROLES]
        self.system, self.voice_prompt_ids, *headers = self.encoder.encode_markup(markup_texts)
        self.headers = (headers[:2], headers[2:])  # indexed by [follows a block][role]

    def __len__(self) -> int:
        return self.tokenizer.size

    def __repr__(self) -> str:
        return f"DialogueFormat({self.tokenizer.name!r})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DialogueFormat):
            return False
        return self.fingerprint == other.fingerprint and self.options == other.options

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    @property
    def codebook_sizes(self) -> tuple[int, ...]:
        """The number of classes of each channel's head: the codes, then padding, BOS and EOS."""
        options = self.options
        return (max(options.audio_bos_token, options.audio_eos_token) + 1,) * options.channels

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write the tokenizer and options to `directory`, so that `load` needs no download."""
        save_tokenizer(self.tokenizer, Path(directory), {"dialogue": dataclasses.asdict(self.options)})

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> DialogueFormat:
        """Read what `save` wrote to `directory`."""
        tokenizer, metadata = read_tokenizer(Path(directory))
        if "dialogue" not in metadata:
            raise ValueError(f"the vocabulary in {directory} is not a dialogue vocabulary: read it with Vocab.load")
        return cls(tokenizer, RealtimeOptions(**metadata["dialogue"]))

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`. Markup in it is encoded as plain text."""
        return self.encoder.encode([text]).values.tolist()

    def decode(self, ids: Any) -> str:
        """Return the text of `ids`, including special tokens."""
        return self.encoder.backend.decode(np.asarray(ids, np.int64).tolist(), skip_special_tokens=False)

    def pieces(self, ids: Any) -> list[str]:
        """Return the text of each id; empty for an id that ends inside a character."""
        return self.encoder.decode_tokens(np.asarray(ids, np.int64).tolist())

    def make_padding_grid(self, length: int) -> np.ndarray:
        """Return a (length, 1 + channels) grid of padding."""
        grid = np.full((length, 1 + self.options.channels), self.options.audio_channel_pad, np.int32)
        grid[:, 0] = self.pad_id
        return grid

    def get_prefix_length(self, voice_frames: Any) -> Any:
        """Return the prefix length for a reference voice of `voice_frames` frames (a scalar or an array)."""
        prompt_length = np.where(voice_frames > 0, len(self.voice_prompt_ids), 0)
        return len(self.system) + prompt_length + voice_frames

    def write_prefix(self, grid: np.ndarray, offset: int, voice: np.ndarray) -> int:
        """Write the system prompt and the (frames, channels) `voice` at `offset`. Returns the end position."""
        end = offset + len(self.system)
        grid[offset:end, 0] = self.system
        if len(voice):
            offset, start = end, end + len(self.voice_prompt_ids)
            end = start + len(voice)
            grid[offset:start, 0] = self.voice_prompt_ids
            grid[start:end, 0] = self.audio_pad_id
            grid[start:end, 1:] = voice
        return end

    def get_turn_length(self, header_length: Any, text_length: Any, frame_count: Any) -> Any:
        """Return a turn's length from its header tokens, text tokens and frames (scalars or arrays)."""
        return header_length + np.minimum(text_length, self.options.delay_tokens_len) + frame_count + 1

    def get_max_text_length(self, frame_count: Any) -> Any:
        """Return the maximum number of text tokens that end by the EOS of a turn with `frame_count` frames."""
        return frame_count + (self.options.delay_tokens_len + 1)

    def format_text_length_error(self, token_count: int, frame_count: int) -> str:
        """Return the error message for a text above `get_max_text_length`."""
        return (
            f"has {token_count:,} tokens, but {frame_count:,} frames leave room for "
            f"{self.get_max_text_length(frame_count):,}, so the audio would end in mid-text: "
            "check that the text belongs to this audio"
        )

    def write_turn(
        self, grid: np.ndarray, offset: int, header: np.ndarray, text: np.ndarray, frames: np.ndarray
    ) -> int:
        """Write a turn at `offset`, with EOS after its last frame. Returns the position of its first frame."""
        options = self.options
        text_start = offset + len(header)
        audio_start = text_start + min(len(text), options.delay_tokens_len)
        audio_end = audio_start + len(frames)
        grid[offset:text_start, 0] = header
        grid[text_start : text_start + len(text), 0] = text
        grid[text_start + len(text) : audio_end + 1, 0] = self.text_pad_id
        grid[audio_start - 1, 1] = options.audio_bos_token
        grid[audio_start:audio_end, 1:] = frames
        grid[audio_end, 1] = options.audio_eos_token
        return audio_start

    def find_turns(self, grid: np.ndarray) -> tuple[slice, list[TurnSpan]]:
        """Return the positions of the reference voice and of each turn in an unpadded `grid`."""
        text, first_codes = grid[:, 0], grid[:, 1]
        bos_positions = np.flatnonzero(first_codes == self.options.audio_bos_token).tolist()
        eos_positions = np.flatnonzero(first_codes == self.options.audio_eos_token).tolist()
        block_starts = np.flatnonzero(text == self.opener_id)
        turns = []
        for begin, end in zip(bos_positions, eos_positions, strict=False):
            start = int(block_starts[np.searchsorted(block_starts, begin) - 1])
            role_headers = self.headers[0]
            role = next(
                role
                for role in (0, 1)
                if np.array_equal(text[start : start + len(role_headers[role])], role_headers[role])
            )
            text_start = start + len(role_headers[role])
            size = np.count_nonzero(text[text_start : end + 1] != self.text_pad_id)
            header = slice(text_start - len(self.headers[start > 0][role]), text_start)
            turns.append(TurnSpan(ROLES[role], header, slice(text_start, text_start + size), slice(begin + 1, end)))
        prefix_length = turns[0].header.start if turns else len(grid)
        voice_frames = np.count_nonzero(first_codes[:prefix_length] != self.options.audio_channel_pad)
        return slice(prefix_length - voice_frames, prefix_length), turns

    def decode_row(self, row: HostBatch) -> DecodedDialogue:
        """Recover the system prompt, reference voice and turns of a built row."""
        grid = row["input_ids"][row["attention_mask"]]
        voice, spans = self.find_turns(grid)
        has_voice = voice.stop > voice.start
        system_end = voice.start - len(self.voice_prompt_ids) if has_voice else voice.start
        system = self.decode(grid[:system_end, 0])
        turns = [DecodedTurn(turn.role, self.decode(grid[turn.text, 0]), grid[turn.audio, 1:]) for turn in spans]
        return DecodedDialogue(system, grid[voice, 1:] if has_voice else None, turns)
