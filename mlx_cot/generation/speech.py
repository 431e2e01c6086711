"""`Speech`: generated codes and their think block, convertible to audio, a corpus row and a table of words."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, count
from pathlib import Path
from typing import Any, Self

import numpy as np

from mlx_cot.audio.listening import encode_wav
from mlx_cot.audio.output import WAV, get_audio_format, open_encoder
from mlx_cot.codecs import Codec, sound_codec
from mlx_cot.corpus.rows import dialogue_row, speech_row
from mlx_cot.errors import escape_control_characters
from mlx_cot.generation.rendering import Pause, StreamChunk, render_samples
from mlx_cot.plan import PlanWord
from mlx_cot.runtime.files import open_atomic
from mlx_cot.runtime.views import get_display_module
from mlx_cot.tokenization.words import list_plan_words


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Speech:
    """The result of generating one text, or one chunk of a stream.

    Attributes:
        prompt: The text that was spoken, after the model's text front end.
        codes: The codec codes (frames, levels).
        durations: The frame count of each word of `plan`.
        word_numbers: For each word of `prompt`, the number that `change` takes: that of the written word.
        word_starts: The first frame of each word; empty if the model does not know them.
        splits_compounds: Whether `plan` has two entries for "re-enter".
        stopped: False if the speech was truncated.
        problem: Why the speech is probably wrong, after all attempts.
        has_failed: Whether the speech was truncated by anything but the caller's `max_frames`.
        tempo: The speed of `samples` relative to `codes`, for a model without word durations.
        pauses: The silences that `samples` has in addition to `codes`.
        stream_chunk: In a stream, the source of `samples`.
    """

    prompt: str
    codes: np.ndarray
    codec: Codec | None = None
    reasoning: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    plan: list[PlanWord] = field(default_factory=list)
    durations: list[int] = field(default_factory=list)
    word_numbers: list[int] = field(default_factory=list)
    word_starts: list[int] = field(default_factory=list)
    speaker: int | None = None
    speaker_name: str | None = None
    prosody: Sequence[float] | None = None
    splits_compounds: bool = False
    stopped: bool = True
    problem: str | None = None
    has_failed: bool = False
    tempo: float = 1.0
    pauses: Sequence[Pause] = ()
    stream_chunk: StreamChunk | None = None

    @classmethod
    def concatenate(cls, prompt: str, chunks: Sequence[Self]) -> Self:
        """Join the `chunks` that the long text `prompt` was generated in."""
        problems = [f"in {chunk.prompt!r}, {chunk.problem}" for chunk in chunks if chunk.problem]
        offsets = list(zip(chunks, accumulate((len(chunk.codes) for chunk in chunks), initial=0), strict=False))
        starts = [offset + start for chunk, offset in offsets for start in chunk.word_starts]
        word_numbers = [number for chunk in chunks for number in chunk.word_numbers]
        return replace(
            chunks[0],
            prompt=prompt,
            codes=np.concatenate([chunk.codes for chunk in chunks]),
            reasoning=" ".join(dict.fromkeys(chunk.reasoning for chunk in chunks if chunk.reasoning)),
            plan=[word for chunk in chunks for word in chunk.plan],
            durations=[frame_count for chunk in chunks for frame_count in chunk.durations],
            word_numbers=word_numbers,
            word_starts=starts if len(starts) == len(word_numbers) else [],
            stopped=all(chunk.stopped for chunk in chunks),
            problem="; ".join(problems) or None,
            has_failed=any(chunk.has_failed for chunk in chunks),
            pauses=[Pause(offset + frame, seconds) for chunk, offset in offsets for frame, seconds in chunk.pauses],
        )

    @cached_property
    def samples(self) -> np.ndarray:
        """The mono float32 waveform at `sample_rate`. Requires the `audio` extra."""
        if self.stream_chunk:
            return self.stream_chunk.get_samples()
        return render_samples(self.codes, self.codec, self.tempo, self.pauses)

    @property
    def sample_rate(self) -> int:
        return sound_codec(self.codec).sample_rate

    def wav(self) -> bytes:
        """Return the bytes of a 16-bit WAV file."""
        return encode_wav(self.samples, self.sample_rate)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the audio to `path` atomically, in the format of its suffix. An existing file needs `overwrite`."""
        audio_format = get_audio_format(Path(path))
        try:
            with open_atomic(Path(path).expanduser(), overwrite=overwrite) as file:
                if audio_format == WAV:
                    file.write(self.wav())  # needs no extra, and has exact sizes in a pipe too
                    return
                with open_encoder(file, audio_format, self.sample_rate) as write_samples:
                    write_samples(self.samples)
        except FileExistsError:
            raise FileExistsError(f"{os.fspath(path)} exists: choose another name, or pass overwrite=True") from None

    def row(self) -> dict[str, Any]:
        """Return the speech as a corpus row."""
        return speech_row(
            self.prompt,
            self.codes,
            speaker=self.speaker_name,
            speaker_id=self.speaker,
            reasoning=self.reasoning,
            tags=self.tags,
            prosody=self.prosody,
            plan=list(zip(self.plan, self.durations, strict=True)),
            codec=self.codec,
        )

    @property
    def words(self) -> list[tuple[str, PlanWord, int]]:
        """Each word of the text with its bins and frame count; empty without a plan."""
        return list(zip(list_plan_words(self.prompt, self.splits_compounds), self.plan, self.durations, strict=False))

    def __str__(self) -> str:
        """Format the think block, with the plan as a table of words."""
        lines = [self.prompt, self.reasoning, "  ".join(f"{name}: {value}" for name, value in self.tags.items())]
        if self.plan:
            width = max(4, *(len(word) for word, _, _ in self.words))
            lines.append(f"     {'word':<{width}}  pitch  duration  energy")
            for number, (word, bins, _) in zip(self.word_numbers or count(1), self.words, strict=False):
                pitch = "-" if bins.pitch_bin is None else bins.pitch_bin
                lines.append(f"{number:>3}  {word:<{width}}  {pitch:>5}  {bins.dur_bin:>8}  {bins.energy_bin:>6}")
        return "\n".join(escape_control_characters(line) for line in [*lines, self.problem] if line)

    def __repr__(self) -> str:
        return f"<Speech of {len(self.codes):,} frames: {self.prompt!r}>"

    def _repr_html_(self) -> str:
        return get_display_module().render_speech_html(self)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Turn(Speech):
    """An assistant's turn in a dialogue."""

    voice: np.ndarray | None = None

    def row(self) -> dict[str, Any]:
        return dialogue_row([("assistant", self.prompt, self.codes)], self.voice, self.codec)
