"""Audio output: files in the format of their suffix, and the speakers."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from mlx_cot.audio.listening import convert_to_pcm
from mlx_cot.errors import import_extra

type SampleWriter = Callable[[np.ndarray], None]

_MAX_QUEUED_SECONDS = 60


class AudioFormat(NamedTuple):
    """FFmpeg's names of a container and an encoder. `sample_rate` is set if the encoder accepts few rates."""

    container: str
    encoder: str
    sample_rate: int | None = None


WAV = AudioFormat("wav", "pcm_s16le")
AUDIO_FORMATS = {
    ".wav": WAV,
    ".flac": AudioFormat("flac", "flac"),
    ".mp3": AudioFormat("mp3", "libmp3lame"),
    ".m4a": AudioFormat("ipod", "aac"),
    ".m4b": AudioFormat("ipod", "aac"),
    ".aac": AudioFormat("adts", "aac"),
    ".ogg": AudioFormat("ogg", "libopus", 48_000),
    ".opus": AudioFormat("opus", "libopus", 48_000),
    ".aiff": AudioFormat("aiff", "pcm_s16be"),
    ".caf": AudioFormat("caf", "pcm_s16le"),
}
_BIT_RATE = 64_000  # of the lossy encoders


def get_audio_format(path: Path) -> AudioFormat:
    """Return the format of the suffix of `path`. A path without one, such as /dev/stdout, gets WAV."""
    if path.suffix and path.suffix.lower() not in AUDIO_FORMATS:
        raise ValueError(f"cannot write audio to {path}: its suffix must be one of {', '.join(AUDIO_FORMATS)}")
    return AUDIO_FORMATS.get(path.suffix.lower(), WAV)


@contextmanager
def open_encoder(file: BinaryIO, audio_format: AudioFormat, sample_rate: int) -> Iterator[SampleWriter]:
    """Yield a function that appends mono float samples at `sample_rate` to `file`."""
    av = import_extra("av", "audio")
    with av.open(file, "w", audio_format.container, container_options={"fflags": "+bitexact"}) as container:
        stream = container.add_stream(audio_format.encoder, audio_format.sample_rate or sample_rate, layout="mono")
        stream.bit_rate = _BIT_RATE
        sample_count = 0

        def write_samples(samples: np.ndarray) -> None:
            nonlocal sample_count
            if len(samples):
                frame = av.AudioFrame.from_ndarray(convert_to_pcm(samples)[None], "s16", "mono")
                frame.sample_rate, frame.pts = sample_rate, sample_count
                sample_count += len(samples)
                container.mux(stream.encode(frame))

        yield write_samples
        container.mux(stream.encode(None))


@contextmanager
def open_player(sample_rate: int) -> Iterator[SampleWriter]:
    """Yield a function that queues samples for the default output device. The block ends when all have played."""
    try:
        sounddevice = import_extra("sounddevice", "audio")
    except OSError as error:
        raise OSError(f"cannot play audio: {error}. On Linux, install libportaudio2") from error
    playbacks: deque[Future[object]] = deque()
    try:
        with (
            sounddevice.OutputStream(sample_rate, channels=1, dtype="float32") as stream,
            ThreadPoolExecutor(1, "mlx_cot playback") as pool,
        ):

            def queue_samples(samples: np.ndarray) -> None:
                # Short blocks let an interrupt stop the playback quickly.
                playbacks.extend(pool.submit(stream.write, block) for block in _split_seconds(samples, sample_rate))
                while len(playbacks) > _MAX_QUEUED_SECONDS:
                    playbacks.popleft().result()

            try:
                yield queue_samples
                while playbacks:
                    playbacks.popleft().result()
            finally:
                pool.shutdown(cancel_futures=True)
    except sounddevice.PortAudioError as error:
        raise OSError(f"cannot play audio on the default output device: {error}") from error


def _split_seconds(samples: np.ndarray, sample_rate: int) -> list[np.ndarray]:
    return np.split(samples.astype(np.float32), range(sample_rate, len(samples), sample_rate))
