"""When a sequence ends: its frame limits, the stop decision, and the guards against loops and long pauses."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlx_cot.models.base import GenerationConfig, GenerationRequest, ReasoningBlock, SpeechModel

# Fallbacks for a model without statistics: UTF-8 bytes of text per second, and the frame rate of an unknown codec.
_MIN_BYTES_PER_SECOND, _MAX_BYTES_PER_SECOND = 5, 60
_MIN_FRAME_RATE, _MAX_FRAME_RATE = 12.5, 50
# Outside this range of multiples of the planned length, stopping early or continuing needs this probability.
_PLAUSIBLE_LENGTH_RATIOS, _REQUIRED_CONFIDENCE = (0.8, 1.5), 0.95
_LOOP_WINDOW_FRAMES, _MAX_REPEATING_FRAMES = 32, 24
_MAX_PAUSE_FRAMES, _MAX_REWINDS = 10, 3


class FrameLimits(NamedTuple):
    """The plausible length of a sequence.

    Attributes:
        min_frames: Shorter speech is reported as a problem.
        max_frames: Speech is truncated here.
        expected_frames: The length that the plan predicts.
        is_min_enforced: The sequence cannot end before `min_frames`.
    """

    min_frames: int
    max_frames: int
    expected_frames: int | None = None
    is_min_enforced: bool = False


class StoppingCriteria:
    """Decides when one sequence ends. At each step, call one `check_` method, then `record_code` if it has a code.

    Args:
        config: The stop threshold and the guards' parameters.
        limits: The sequence's plausible length.
        predicts_stop: False if the model's stop probability is untrained, so that the planned length decides.

    Attributes:
        stopped: Whether the sequence ended normally, as opposed to being truncated.
    """

    def __init__(self, config: GenerationConfig, limits: FrameLimits, predicts_stop: bool = True) -> None:
        self.limits = limits
        self.stopped = False
        self.repetition = RepetitionDetector(config)
        self._silence = SilenceGuard(config.pause_codes)
        self._threshold = config.stop_threshold
        has_planned_length = config.stop_source == "planned_length" and limits.expected_frames is not None
        self._uses_planned_length = has_planned_length or not predicts_stop
        self._level_0_codes: list[int] = []

    def check_stop_token(self, is_stop_token: bool, frame_count: int) -> bool:
        """Return whether the sequence ends after `frame_count` frames, for a model that samples a stop token."""
        self.stopped = is_stop_token
        return self.stopped or self._must_truncate(frame_count)

    def check_stop_probability(self, probability: float, frame_count: int, is_at_last_word: bool | None) -> bool:
        """Return whether the sequence ends after `frame_count` frames, given the model's stop `probability`.

        `is_at_last_word` is None unless the model predicts its own word alignment.
        """
        if not frame_count:
            return False
        self.stopped = self._silence.has_ended or self._should_stop(probability, frame_count, is_at_last_word)
        return self.stopped or self._must_truncate(frame_count)

    def record_code(self, code: int) -> None:
        """Record the level 0 `code` of a step, for the guards."""
        self._level_0_codes.append(code)
        self.repetition.update_state(self._level_0_codes)

    def list_banned_codes(self, stop_token: int | None) -> list[int]:
        """List the classes of level 0 that the next step must not sample. Speech has at least one frame."""
        frame_count = len(self._level_0_codes)
        banned = list(self._silence.pause_codes) if self._silence.is_pause_banned(frame_count) else []
        return banned if frame_count or stop_token is None else [*banned, stop_token]

    def rewind_pause(self, last_word_start: int | None) -> int:
        """Discard a long pause that starts before the frame `last_word_start`, and return its frame count."""
        last_word_start = self.limits.min_frames if last_word_start is None else last_word_start
        if rewind_count := self._silence.check_pause(self._level_0_codes, last_word_start):
            del self._level_0_codes[-rewind_count:]
            self.repetition.reset_count()
        return rewind_count

    def count_rewindable_frames(self) -> int:
        """Count the trailing frames that `rewind_pause` may still discard."""
        return self._silence.count_pause_frames(self._level_0_codes)

    def describe_problem(self, frame_count: int) -> str | None:
        """Return why a finished sequence of `frame_count` frames is probably wrong, or None."""
        if not self.stopped:
            cause = "was still looping" if self.repetition.limit_exceeded else "had not stopped"
            return f"the model {cause} after {frame_count:,} frames: the speech is truncated"
        if frame_count < self.limits.min_frames and not self.limits.is_min_enforced:
            return f"the model stopped after {frame_count:,} frames, which is too few for this text"
        return None

    def _should_stop(self, probability: float, frame_count: int, is_at_last_word: bool | None) -> bool:
        limits, threshold = self.limits, self._threshold
        if self._uses_planned_length:
            return frame_count == limits.expected_frames
        if limits.is_min_enforced:
            return frame_count >= limits.min_frames and probability > threshold
        if is_at_last_word is not None:
            return is_at_last_word and probability > threshold
        if expected := limits.expected_frames:
            min_ratio, max_ratio = _PLAUSIBLE_LENGTH_RATIOS
            if frame_count < min_ratio * expected:
                threshold = max(threshold, _REQUIRED_CONFIDENCE)
            elif frame_count > max_ratio * expected:
                threshold = min(threshold, 1 - _REQUIRED_CONFIDENCE)
        return probability > threshold

    def _must_truncate(self, frame_count: int) -> bool:
        is_below_minimum = self.limits.is_min_enforced and frame_count < self.limits.min_frames
        return frame_count >= self.limits.max_frames or (self.repetition.limit_exceeded and not is_below_minimum)


def compute_frame_limits(
    model: SpeechModel,
    request: GenerationRequest,
    block: ReasoningBlock,
    config: GenerationConfig,
    available_frames: int,
) -> FrameLimits:
    """Return the limits of an utterance with the think block `block`. The model's context fits `available_frames`."""
    if config.length_window:
        duration_bins = [word.dur_bin for word in block.plan]
        min_frames, expected, max_frames = config.length_window(request.text, block.tags.get("pace"), duration_bins)
        limits = FrameLimits(min_frames, max_frames, expected, is_min_enforced=True)
    else:
        limits = estimate_frame_limits(model, request.text)
        if block.plan:
            expected = max(1, round(sum(block.durations) / model.statistics.word_share))
            if request.has_user_plan:  # it may have any tempo, but a generated one must fit the text
                limits = FrameLimits(min(limits.min_frames, expected // 2), max(limits.max_frames, 2 * expected))
            limits = limits._replace(expected_frames=min(expected, limits.max_frames))
    if not (model.capabilities.predicts_stop or limits.expected_frames or config.max_frames):
        raise ValueError("a model trained with audio_continue_weight=0 cannot stop without a plan: pass max_frames")
    return limits._replace(max_frames=config.max_frames or min(limits.max_frames, available_frames))


def compute_turn_limits(
    model: SpeechModel, text: str, pending_token_count: int, config: GenerationConfig
) -> FrameLimits:
    """Return the limits of a turn that reads one pending text token per frame, and must read all of its text."""
    limits = estimate_frame_limits(model, text)
    return FrameLimits(max(limits.min_frames, pending_token_count - 2), config.max_frames or limits.max_frames)


def estimate_frame_limits(model: SpeechModel, text: str) -> FrameLimits:
    """Estimate the plausible length of `text` from the speaking rates of the model's training data."""
    if frames_per_token := model.statistics.frames_per_token:
        (min_ratio, max_ratio), token_count = frames_per_token, len(model.spec.vocab.encode(text))
        return FrameLimits(math.floor(0.5 * min_ratio * token_count), math.ceil(1.5 * max_ratio * token_count) + 5)
    frame_rate, byte_count = model.spec.frame_rate, len(text.encode())
    min_seconds, max_seconds = byte_count / _MAX_BYTES_PER_SECOND, 2 + byte_count / _MIN_BYTES_PER_SECOND
    return FrameLimits(
        math.floor(min_seconds * (frame_rate or _MIN_FRAME_RATE)),
        math.ceil(max_seconds * (frame_rate or _MAX_FRAME_RATE)),
    )


class RepetitionDetector:
    """Detects short cycles in the codes of level 0."""

    def __init__(self, config: GenerationConfig) -> None:
        self._distances = config.loop_distances
        self._threshold = config.loop_threshold
        self._counts_pairs = config.loop_counts_pairs
        self._repeating_frame_count = 0
        self._window_start = 0

    def update_state(self, codes: Sequence[int]) -> None:
        """Call once per frame, with all `codes` so far."""
        self._window_start = max(self._window_start, len(codes) - _LOOP_WINDOW_FRAMES)
        window = codes[self._window_start :]
        compute_rate = _compute_pair_repetition_rate if self._counts_pairs else _compute_frame_repetition_rate
        is_repeating = bool(self._distances) and compute_rate(window, self._distances) >= self._threshold
        self._repeating_frame_count = self._repeating_frame_count + 1 if is_repeating else 0

    def reset_count(self) -> None:
        """Restart the count of repeating frames after a rewind. The window refills with new frames only."""
        self._repeating_frame_count = 0

    @property
    def is_looping(self) -> bool:
        return self._repeating_frame_count > 0

    @property
    def limit_exceeded(self) -> bool:
        return self._repeating_frame_count >= _MAX_REPEATING_FRAMES


class SilenceGuard:
    """Rewinds and bans a long pause before the last word. A long pause after the last word ends the speech."""

    def __init__(self, pause_codes: Sequence[int]) -> None:
        self.pause_codes = frozenset(pause_codes)
        self.has_ended = False
        self._rewind_count = 0
        self._banned_until = 0

    def count_pause_frames(self, codes: Sequence[int]) -> int:
        """Count the trailing `codes` that are silence."""
        return next((count for count, code in enumerate(reversed(codes)) if code not in self.pause_codes), len(codes))

    def is_pause_banned(self, frame: int) -> bool:
        return frame < self._banned_until

    def check_pause(self, codes: Sequence[int], last_word_start: int) -> int:
        """Return the number of trailing `codes` to discard. `last_word_start` is a frame index."""
        pause_length = self.count_pause_frames(codes)
        if pause_length < _MAX_PAUSE_FRAMES:
            return 0
        pause_start, can_rewind = len(codes) - pause_length, self._rewind_count < _MAX_REWINDS
        if len(codes) > last_word_start and (pause_start > last_word_start or not can_rewind):
            self.has_ended = True
            return 0
        if not can_rewind:
            self._banned_until = len(codes) + 1
            return 0
        self._rewind_count += 1
        self._banned_until = pause_start + _MAX_PAUSE_FRAMES
        return pause_length


def _compute_frame_repetition_rate(window: Sequence[int], distances: range) -> float:
    """Return the fraction of a full window's frames whose code equals the code at any of `distances` before it."""
    repeat_count = sum(
        any(code == window[index - distance] for distance in distances if distance <= index)
        for index, code in enumerate(window)
    )
    return repeat_count / _LOOP_WINDOW_FRAMES


def _compute_pair_repetition_rate(window: Sequence[int], distances: range) -> float:
    """Return the fraction of (frame, distance) pairs with equal codes, or 0 until `window` is full.

    A frame that equals its predecessor is a sustained phone, not a cycle, and matches at no distance.
    """
    if len(window) < _LOOP_WINDOW_FRAMES:
        return 0.0
    matches = [
        window[index - distance] == window[index] != window[index - 1]
        for distance in distances
        for index in range(distance, _LOOP_WINDOW_FRAMES)
    ]
    return sum(matches) / len(matches)
