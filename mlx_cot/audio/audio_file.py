"""Audio I/O: decode a file once with PyAV, detect truncation, and read segments. Lengths come from decoded samples.

FFmpeg derives the duration of WAV, W64, CAF, AVI and Ogg from the bytes that are present, so a truncated file appears
complete. An MP3's duration may be an estimate, and a Matroska file's is too coarse to reveal a missing final packet.
The headers of these containers are therefore parsed here.
"""

import io
import math
import os
import struct
import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

from mlx_cot.audio.manifests import Recording, Segment
from mlx_cot.audio.manifests.formats import iterate_embedded_audio
from mlx_cot.audio.manifests.schema import TIME_TOLERANCE_SECONDS
from mlx_cot.audio.waveform import BLOCK_SECONDS, Waveform
from mlx_cot.errors import DataError, import_extra

MIN_SECONDS = 0.1
SILENCE_DB = -60
MAX_IN_MEMORY_BYTES = 32 << 20  # larger decoded files spill to disk

MIN_DOWNMIX_POWER_RATIO = 0.8  # of the power that the mean of unrelated channels would have
_LEVEL_BLOCKS = 1500  # read at a time

# Allowed FFmpeg demuxers. Playlist formats are excluded because they open other files.
_FORMATS = "wav,w64,aiff,caf,flac,mp3,ogg,mov,au,nistsphere,matroska,aac,asf,amr,avi,g722"
# Formats with an exact declared duration, and the tolerated shortfall in seconds.
_EXACT_LENGTHS = {"aiff": 0.0, "flac": 0.0, "au": 0.0, "nistsphere": 0.0, "mov": 0.1}
_TRUNCATED_REASON = "is truncated: copy or export it again"

# An encoder that writes to a pipe cannot seek, so it declares a size of 0, or near 2 or 4 GB.
_SIZE_PLACEHOLDERS = (range(0x7E00_0000, 0x8010_0000), range(0xFFF0_0000, 0x1_0000_0000), range(2**62, 2**64))

# By magic number: the first chunk's offset, the chunk header's struct format, the data chunk's name,
# and the chunk alignment in bytes.
_CHUNK_FORMATS = {
    b"RIFF": (12, "<4sI", b"data", 2),
    b"RIFX": (12, ">4sI", b"data", 2),
    b"caff": (8, ">4sQ", b"data", 1),
}
_MATROSKA = b"\x1a\x45\xdf\xa3"
_MP3_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),  # MPEG 1
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}


class AudioSegment(NamedTuple):
    """A lazy view of samples `first` to `last` of a file. Times are in seconds from `first`."""

    file: DecodedFile
    first: int
    last: int
    channels: tuple[int, ...] | None

    @property
    def seconds(self) -> float:
        return (self.last - self.first) / self.file.rate

    def read_waveform(self, start: float = 0, end: float = math.inf) -> Waveform:
        rate = self.file.rate
        first, last = (min(self.first + round(min(time, self.seconds) * rate), self.last) for time in (start, end))
        samples = self.file.read_samples(first, last)
        return _downmix_to_mono(samples if self.channels is None else samples[:, list(self.channels)], rate)

    def read_audible_waveform(self, start: float = 0, end: float = math.inf) -> Waveform:
        """Return mono audio from `start` to `end` seconds. Raises DataError if it is silent or too short."""
        waveform = self.read_waveform(start, end)
        if len(waveform.samples) < max(2, MIN_SECONDS * waveform.rate):
            raise DataError(f"is shorter than {MIN_SECONDS} s", kind="silent")
        check_audible(waveform.compute_block_levels())
        return waveform

    def compute_block_levels(self) -> np.ndarray:
        """Return the level in dB of each block, streaming at 16 kHz so that block times are exact."""
        step = _LEVEL_BLOCKS * BLOCK_SECONDS
        waveforms = (self.read_waveform(start, start + step) for start in np.arange(0, self.seconds, step).tolist())
        return np.concatenate(
            [Waveform(waveform.resample(16_000), 16_000).compute_block_levels() for waveform in waveforms]
        )


class DecodedFile:
    """Interleaved float32 samples. If decoding failed, `get_segment` raises the stored `error`."""

    def __init__(self) -> None:
        self._buffer = tempfile.SpooledTemporaryFile(MAX_IN_MEMORY_BYTES)  # noqa: SIM115 (closed on leaving `with`)
        self.error: DataError | None = None
        self.rate = 1
        self.channels = 1
        self.length = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._buffer.close()

    def read(self, source: Path | bytes) -> None:
        for block, rate in _decode_blocks(source):
            if self.length and (rate, block.shape[1]) != (self.rate, self.channels):
                raise DataError("changes sample rate or channel count mid-stream: export it again", kind="unreadable")
            self.rate, self.channels = rate, block.shape[1]
            self._buffer.write(block.tobytes())
            self.length += len(block)

    def get_segment(self, recording: Recording) -> AudioSegment:
        if self.error:
            raise DataError(self.error.reason, kind=self.error.kind)
        self._check_duration(recording.duration)
        if recording.channels and max(recording.channels) >= self.channels:
            reason = f"has no channel {max(recording.channels)}: expected an index below {self.channels}"
            raise DataError(reason, kind="unmatched")
        return AudioSegment(self, *self._get_sample_range(recording.segment or Segment(0, None)), recording.channels)

    def read_samples(self, first: int, last: int) -> np.ndarray:
        """Return samples `first` to `last`, with shape (samples, channels)."""
        step = 4 * self.channels
        self._buffer.seek(first * step)
        return np.frombuffer(self._buffer.read((last - first) * step), np.float32).reshape(-1, self.channels)

    def _get_sample_range(self, segment: Segment) -> tuple[int, int]:
        seconds = self.length / self.rate
        end = seconds if segment.end is None else segment.end
        if segment.start > seconds or end > seconds + TIME_TOLERANCE_SECONDS:
            reason = f"extends beyond the end of the file at {seconds:.2f} s: times must be in seconds"
            raise DataError(reason, kind="unmatched")
        return round(segment.start * self.rate), min(round(end * self.rate), self.length)

    def _check_duration(self, declared_seconds: float | None) -> None:
        """Reject a `declared_seconds` that differs from the decoded duration: it implies a segment or truncation."""
        if declared_seconds is None:
            return
        seconds = self.length / self.rate
        tolerance = 1 if declared_seconds.is_integer() else 0.1
        in_other_units = any(math.isclose(declared_seconds / unit, seconds, abs_tol=0.1) for unit in (1000, self.rate))
        if abs(declared_seconds - seconds) >= tolerance and not in_other_units:
            reason = f"duration={declared_seconds:g} differs from the decoded {seconds:.2f} s"
            hint = 'correct it, or add "offset": 0 to select a segment'
            raise DataError(f"{reason}: {hint}", kind="unmatched")


def read_waveforms(recordings: Sequence[Recording], max_seconds: float) -> Iterator[Waveform | DataError]:
    """Yield the waveform or the error of each of `recordings`, which must share one file."""
    with decode(recordings[0]) as file:
        for recording in recordings:
            try:
                segment = file.get_segment(recording)
                if segment.seconds > max_seconds:
                    raise DataError(f"duration {segment.seconds:.1f} s exceeds {max_seconds:g} s", kind="too long")
                yield segment.read_audible_waveform()
            except DataError as error:
                yield recording.create_error(error.reason, error.kind)


def decode(recording: Recording) -> DecodedFile:
    """Decode the whole file that contains `recording`."""
    [file] = decode_files([recording])
    return file


def decode_files(recordings: Sequence[Recording]) -> Iterator[DecodedFile]:
    """Yield the decoded file of each recording. A Parquet file whose rows are in order is read once."""
    column: tuple[Path, str] | None = None
    contents: Iterator[bytes] = iter(())
    next_row = 0
    for recording in recordings:
        file, cell = DecodedFile(), recording.cell
        try:
            if cell is None:
                file.read(recording.audio)
            else:
                if column != (recording.audio, cell.column) or cell.row < next_row:
                    column, next_row = (recording.audio, cell.column), 0
                    contents = iterate_embedded_audio(*column)
                content = next(islice(contents, cell.row - next_row, None), b"")
                next_row = cell.row + 1
                file.read(content)
        except DataError as error:
            file.error = error.with_traceback(None)
        yield file


def check_audible(levels: np.ndarray) -> None:
    if levels.max() < SILENCE_DB:
        raise DataError("is silent", kind="silent")


def _decode_blocks(source: Path | bytes) -> Iterator[tuple[np.ndarray, int]]:
    """Yield blocks of shape (samples, channels), each with its sample rate."""
    av = import_extra("av", "audio")
    try:
        with _open_container(source) as container:
            to_floats = av.AudioResampler(format="flt")
            for frame in _decode_frames(container):
                for floats in to_floats.resample(frame):
                    yield floats.to_ndarray().reshape(floats.samples, -1), floats.sample_rate
    except DataError:
        raise
    except (av.FFmpegError, ValueError) as error:
        reason = "cannot be decoded: it is corrupt, truncated or in an unsupported format"
        raise DataError(reason, kind="unreadable") from error
    except OSError as error:
        raise DataError(f"cannot be read: {error.strerror}", kind="unreadable") from error


def _open_container(source: Path | bytes) -> Any:
    options = {"format_whitelist": _FORMATS}
    file: BinaryIO
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        if is_truncated(file):
            raise DataError(_TRUNCATED_REASON, kind="cut off")
        if has_understated_length(file):
            options["ignore_length"] = "1"
    # Without "file:", FFmpeg parses a prefix that ends in a colon as a protocol.
    url = io.BytesIO(source) if isinstance(source, bytes) else f"file:{source.absolute()}"
    return import_extra("av", "audio").open(url, "r", container_options=options)


def _decode_frames(container: Any) -> Iterator[Any]:
    """Yield the frames of the first audio stream. Raises DataError at the end if the stream is truncated."""
    if not container.streams.audio:
        raise DataError("has no audio stream", kind="unreadable")
    stream = container.streams.audio[0]
    packets = container.demux(stream)
    if stream.codec_context is not None and stream.codec_context.name.startswith("mp3"):
        packets = _validate_mp3_packets(packets, stream.codec_context.sample_rate)
    count = 0
    for packet in packets:
        for frame in packet.decode():
            count += frame.samples
            yield frame
    tolerance = _EXACT_LENGTHS.get(container.format.name.partition(",")[0])
    rate = stream.codec_context.sample_rate if stream.codec_context is not None else 0  # decoding may correct it
    if tolerance is not None and stream.duration and rate:
        missing = stream.duration * stream.time_base * rate - count
        declared_bytes = int(stream.duration * stream.time_base * (stream.codec_context.bit_rate or 0) / 8)
        if missing > tolerance * rate and not (container.format.name == "aiff" and is_size_placeholder(declared_bytes)):
            raise DataError(_TRUNCATED_REASON, kind="cut off")


def _validate_mp3_packets(packets: Iterator[Any], rate: int) -> Iterator[Any]:
    """Check that the last frame is complete, as MP3 has no end marker, and drop trailing padding and tags."""
    previous = None
    for packet in packets:
        if previous is not None and not packet.size:  # the empty packet marks the end
            if is_partial_mp3_frame(bytes(previous), rate):
                raise DataError(_TRUNCATED_REASON, kind="cut off")
            if not bytes(previous).startswith(b"\xff"):
                previous = None
        if previous is not None:
            yield previous
        previous = packet
    if previous is not None:
        yield previous


def _downmix_to_mono(channels: np.ndarray, rate: int) -> Waveform:
    """Average `channels`, or select the loudest if they cancel, as with inverted microphone polarity."""
    if not np.isfinite(channels).all():
        raise DataError("contains NaN or infinite samples", kind="unreadable")
    peak = np.abs(channels).max(initial=0)
    if peak > 16:  # float audio may exceed 1, but this is unscaled integer PCM
        raise DataError(f"has peak amplitude {peak:g}: scale it to [-1, 1]", kind="unreadable")
    mean = channels.mean(axis=1)
    if channels.shape[1] > 1 and len(channels):
        powers = channels.var(axis=0)
        if mean.var() < MIN_DOWNMIX_POWER_RATIO * powers.mean() / len(powers):
            loudest = np.flatnonzero(powers >= 0.9 * powers.max())[0]  # near-ties resolve equally in all segments
            return Waveform(np.ascontiguousarray(channels[:, loudest]), rate)
    return Waveform(mean, rate)


def is_truncated(file: BinaryIO) -> bool:
    """Return whether a WAV, CAF, Ogg, MP3, AVI or Matroska `file` is shorter than its headers declare."""
    size = file.seek(0, os.SEEK_END)
    magic = _read_bytes(file, 0, 4)
    if magic == b"OggS":
        return _is_ogg_truncated(file, size)
    if magic == _MATROSKA:
        return _find_matroska_end(file) > size
    if _read_bytes(file, 8, 4) == b"AVI ":
        declared_size = int.from_bytes(_read_bytes(file, 4, 4), "little")
        return declared_size + 8 > size and not is_size_placeholder(declared_size)
    if magic in _CHUNK_FORMATS:
        return (_find_data_end(file) or 0) > size
    if magic in (b"RF64", b"riff"):  # WAV with 64-bit sizes
        declared_size = int.from_bytes(_read_bytes(file, 20 if magic == b"RF64" else 16, 8), "little")
        return declared_size > size and not is_size_placeholder(declared_size)
    return _read_declared_mp3_size(file) > size


def has_understated_length(file: BinaryIO) -> bool:
    """Return whether audio follows a WAV's declared data, as when a recorder stopped before updating the header."""
    if _read_bytes(file, 0, 4) != b"RIFF":
        return False
    end = _find_data_end(file)
    trailing_bytes = _read_bytes(file, end, 9) if end else b""
    if len(trailing_bytes) < 9 or trailing_bytes.startswith((b"ID3", b"TAG")):
        return False
    remaining_size = file.seek(0, os.SEEK_END) - (end or 0)
    for padding in (0, 1):
        name, length = struct.unpack_from("<4sI", trailing_bytes, padding)
        if name.strip().replace(b"_", b"").isalnum() and length <= remaining_size:
            return False
    return True


def is_partial_mp3_frame(packet: bytes, sample_rate: int) -> bool:
    """Return whether `packet` starts an MP3 frame but is shorter than the frame header declares."""
    if not packet.startswith(b"\xff"):
        return False
    if len(packet) < 4:
        return True
    is_mpeg1 = bool(packet[1] & 0x08)
    kilobits = _MP3_KILOBITS[is_mpeg1][packet[2] >> 4]
    frame_samples = 1152 if is_mpeg1 else 576
    return len(packet) < frame_samples * kilobits * 125 // sample_rate


def _read_bytes(file: BinaryIO, position: int, count: int) -> bytes:
    file.seek(position)
    return file.read(count)


def is_size_placeholder(size: int) -> bool:
    return size == 0 or any(size in sizes for sizes in _SIZE_PLACEHOLDERS)


def _find_data_end(file: BinaryIO) -> int | None:
    """Return the declared end offset of the data chunk, or None."""
    size = file.seek(0, os.SEEK_END)
    position, header_format, data_chunk_name, padding = _CHUNK_FORMATS[_read_bytes(file, 0, 4)]
    header_size = struct.calcsize(header_format)
    while position + header_size <= size:
        name, length = struct.unpack(header_format, _read_bytes(file, position, header_size))
        position += header_size + length
        if name == data_chunk_name:
            return None if is_size_placeholder(length) else position
        position += -length % padding
    return None


def _find_matroska_end(file: BinaryIO) -> int:
    """Return the end offset of the EBML header and segment (each a 4-byte id and a size), or 0 if unknown."""
    position = 0
    for _ in ("header", "segment"):
        size_bytes = _read_bytes(file, position + 4, 8).ljust(8, b"\x01")
        width = min(8, 9 - size_bytes[0].bit_length())  # the leading set bit encodes the width in bytes
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(size_bytes[:width]) & unknown
        if length == unknown:
            return 0
        position += 4 + width + length
    return position


def _is_ogg_truncated(file: BinaryIO, size: int) -> bool:
    """Return whether the file ends within a page or a packet. Stream recorders write no end-of-stream flag."""
    position, lacing_values, is_last_page = 0, b"", False
    while len(header := _read_bytes(file, position, 27)) == 27 and header.startswith(b"OggS"):
        is_last_page = bool(header[5] & 0x04)
        lacing_values = file.read(header[26])
        position += 27 + header[26] + sum(lacing_values)
    if is_last_page:
        return position > size
    return position != size or lacing_values.endswith(b"\xff")  # 255 continues the packet on the next page


def _read_declared_mp3_size(file: BinaryIO) -> int:
    """Return the byte count in the Xing or Info header, or 0 without one."""
    start = 0
    tag = _read_bytes(file, 0, 10)
    if len(tag) == 10 and tag.startswith(b"ID3"):
        start = 10 + (tag[6] << 21 | tag[7] << 14 | tag[8] << 7 | tag[9])
    frame = _read_bytes(file, start, 56)
    tag_offset = max(frame.find(b"Xing", 0, 42), frame.find(b"Info", 0, 42))
    if len(frame) < 56 or frame[0] != 0xFF or tag_offset < 0:
        return 0
    flags, _, byte_count = struct.unpack_from(">III", frame.ljust(64), tag_offset + 4)
    has_both_counts = flags & 3 == 3
    return byte_count if has_both_counts else 0  # some encoders count the tag in it, so that is not added
