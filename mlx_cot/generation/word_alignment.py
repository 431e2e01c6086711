"""The alignment of generated frames to the words of the plan, which gives each frame its `plan_schedule` value."""

from mlx_cot.datasets.batch import NO_WORD

# A word times out after this multiple of its planned frames, plus this many frames.
_TIMEOUT_FACTOR, _TIMEOUT_MARGIN_FRAMES = 4, 10


class FixedWordAlignment:
    """An alignment known in advance. `word_indices` has one per frame, and its last applies to all later frames."""

    def __init__(self, word_indices: list[int]) -> None:
        self._word_indices = word_indices

    def get_word_index(self, frame: int) -> int:
        return self._word_indices[min(frame, len(self._word_indices) - 1)]

    def update_alignment(self, word_advance_probability: float) -> None:
        """Record the model's probability that the frame after the latest one starts the next word."""

    def has_reached_last_word(self, frame_count: int) -> bool | None:
        """Return whether `frame_count` frames reach the last word; None if the alignment does not track the speech."""
        return None

    def list_word_starts(self) -> list[int]:
        """Return the first frame of each word that the alignment has reached."""
        return [self._word_indices.index(index) for index in range(max(self._word_indices) + 1)]

    @property
    def last_word_start(self) -> int | None:
        """The first frame of the last aligned word, or None without a plan."""
        last_index = max(self._word_indices)
        return None if last_index == NO_WORD else self._word_indices.index(last_index)


class PredictedWordAlignment(FixedWordAlignment):
    """An alignment that the model advances, so it cannot drift from the speech. `durations` are planned frames."""

    def __init__(self, durations: list[int]) -> None:
        super().__init__([0])
        self._durations = durations
        self._stay_probability = 1.0  # the product over the current word's frames

    def update_alignment(self, word_advance_probability: float) -> None:
        index = self._word_indices[-1]
        self._stay_probability *= 1 - word_advance_probability
        timeout_frames = _TIMEOUT_FACTOR * self._durations[index] + _TIMEOUT_MARGIN_FRAMES
        is_timed_out = self._word_indices.count(index) >= timeout_frames
        if index + 1 < len(self._durations) and (self._stay_probability < 0.5 or is_timed_out):
            index, self._stay_probability = index + 1, 1.0
        self._word_indices.append(index)

    def has_reached_last_word(self, frame_count: int) -> bool:
        return self.get_word_index(frame_count - 1) == len(self._durations) - 1
