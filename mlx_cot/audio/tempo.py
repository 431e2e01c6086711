"""Time stretching that keeps the pitch, by FFmpeg's `atempo` filter."""

from contextlib import suppress
from fractions import Fraction

import numpy as np

from mlx_cot.errors import import_extra


class TempoFilter:
    """Makes consecutive chunks of mono float32 samples `tempo` times as fast."""

    def __init__(self, tempo: float, sample_rate: int) -> None:
        self._av, self._sample_rate = import_extra("av", "audio"), sample_rate
        graph = self._graph = self._av.filter.Graph()
        source = graph.add_abuffer(
            format="flt", sample_rate=sample_rate, layout="mono", time_base=Fraction(1, sample_rate)
        )
        graph.link_nodes(source, graph.add("atempo", str(tempo)), graph.add("abuffersink")).configure()

    def stretch_samples(self, samples: np.ndarray, is_last: bool) -> np.ndarray:
        """Return the output that `samples` complete. The filter holds back a few milliseconds until `is_last`."""
        if len(samples):
            frame = self._av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate = self._sample_rate
            self._graph.push(frame)
        if is_last:
            self._graph.push(None)
        outputs = [np.zeros(0, np.float32)]
        with suppress(BlockingIOError, EOFError):
            while True:
                outputs.append(self._graph.pull().to_ndarray()[0])
        return np.concatenate(outputs)
