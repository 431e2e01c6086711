"""From codes to the final waveform: decoding, tempo and pauses, for a whole utterance or for a stream."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlx_cot.audio.listening import create_stream_decoder, decode_codes
from mlx_cot.audio.tempo import TempoFilter
from mlx_cot.codecs import Codec, sound_codec
from mlx_cot.codecs.base import StreamDecoder


class Pause(NamedTuple):
    """Silence that is inserted before `frame`."""

    frame: int
    seconds: float


def render_samples(codes: np.ndarray, codec: Codec | None, tempo: float, pauses: Sequence[Pause]) -> np.ndarray:
    """Decode `codes`, make the audio `tempo` times as fast, and insert `pauses`."""
    samples, sample_rate = decode_codes(codes, codec), sound_codec(codec).sample_rate
    if tempo != 1:
        samples = TempoFilter(tempo, sample_rate).stretch_samples(samples, is_last=True)
    return _insert_pauses(samples, len(codes), pauses, sample_rate)


class StreamRenderer:
    """Renders the chunks of one stream. Nothing is decoded until a chunk's samples are read, in any order."""

    def __init__(self, codec: Codec | None, tempo: float) -> None:
        self._codec, self._tempo = codec, tempo
        self._latest_chunk: StreamChunk | None = None

    def append_chunk(self, codes: np.ndarray, pauses: Sequence[Pause], is_last: bool) -> StreamChunk:
        self._latest_chunk = StreamChunk(self, self._latest_chunk, codes, pauses, is_last)
        return self._latest_chunk

    def render_chunk(self, codes: np.ndarray, pauses: Sequence[Pause], is_last: bool) -> np.ndarray:
        """Return the samples of the next chunk that has not been rendered."""
        samples = self._decode_chunk(codes)
        if self._tempo != 1:
            samples = self._tempo_filter.stretch_samples(samples, is_last)
        return _insert_pauses(samples, len(codes), pauses, sound_codec(self._codec).sample_rate)

    @cached_property
    def _decode_chunk(self) -> StreamDecoder:
        return create_stream_decoder(self._codec)

    @cached_property
    def _tempo_filter(self) -> TempoFilter:
        return TempoFilter(self._tempo, sound_codec(self._codec).sample_rate)


class StreamChunk:
    """The audio of one chunk. It references its predecessor until it is rendered, because the decoder has state."""

    def __init__(
        self,
        renderer: StreamRenderer,
        previous: StreamChunk | None,
        codes: np.ndarray,
        pauses: Sequence[Pause],
        is_last: bool,
    ) -> None:
        self._renderer, self._previous, self._arguments = renderer, previous, (codes, pauses, is_last)
        self._samples: np.ndarray | None = None

    def get_samples(self) -> np.ndarray:
        pending = []
        chunk: StreamChunk | None = self
        while chunk and chunk._samples is None:
            pending.append(chunk)
            chunk = chunk._previous
        for chunk in reversed(pending):
            chunk._samples, chunk._previous = self._renderer.render_chunk(*chunk._arguments), None
        assert self._samples is not None
        return self._samples


def _insert_pauses(samples: np.ndarray, frame_count: int, pauses: Sequence[Pause], sample_rate: int) -> np.ndarray:
    if not pauses:
        return samples
    first, *others = np.split(samples, [len(samples) * pause.frame // max(1, frame_count) for pause in pauses])
    silences = [np.zeros(round(pause.seconds * sample_rate), np.float32) for pause in pauses]
    return np.concatenate([first, *(piece for pair in zip(silences, others, strict=True) for piece in pair)])
