"""Speaker similarity: the mean cosine between the embeddings of an utterance and of its speaker's recordings."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from mlx_cot.audio.speaker_model import SpeakerModel
from mlx_cot.evaluation.asr import AudioCache, get_audio_key
from mlx_cot.generation.speech import Speech
from mlx_cot.storage.cache import CacheDirectory
from mlx_cot.storage.results import ModelResultCache


class SimilarityScorer:
    """Compares speech with recordings. Embeddings are cached on disk."""

    def __init__(self, model: SpeakerModel, audio_cache: AudioCache, cache_dir: CacheDirectory) -> None:
        self._model, self._audio_cache = model, audio_cache
        self._result_cache = ModelResultCache(model.weights_file, model.fingerprint, cache_dir)

    def score_speech(
        self,
        speeches: Sequence[Speech],
        references: Sequence[Speech],
        speakers: Sequence[Hashable],
        enrollment: Sequence[tuple[Hashable, Speech]],
    ) -> list[float | None]:
        """Return each speech's similarity to the `enrollment` recordings of its speaker, or None if there are none.

        Its entry of `references`, which has the same words, is left out.
        """
        recordings: dict[Hashable, dict[str, np.ndarray]] = defaultdict(dict)
        for (speaker, speech), embedding in zip(
            enrollment, self._embed_speech([speech for _, speech in enrollment]), strict=True
        ):
            recordings[speaker][get_audio_key(speech)] = embedding
        sums = {speaker: np.sum(list(embeddings.values()), axis=0) for speaker, embeddings in recordings.items()}
        scores: list[float | None] = []
        for embedding, reference, speaker in zip(self._embed_speech(speeches), references, speakers, strict=True):
            own = recordings[speaker].get(get_audio_key(reference))
            count = len(recordings[speaker]) - (own is not None)
            scores.append(float(embedding @ (sums[speaker] - (0 if own is None else own))) / count if count else None)
        return scores

    def _embed_speech(self, speeches: Sequence[Speech]) -> np.ndarray:
        embeddings: list[list[float]] = self._result_cache.get_or_compute(
            speeches,
            key=get_audio_key,
            compute=lambda batch: [
                self._model.embed_waveform(waveform).tolist() for waveform in self._audio_cache.decode_batch(batch)
            ],
            result_type=list[float],
            batch_size=8,
            label="embedding voices",
        )
        return np.array(embeddings)
