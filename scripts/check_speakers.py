"""Measure how well a speaker model separates voices, before and after the codec.

The voices are four speakers of Debian's telephone prompts (asterisk-core-sounds-{en,fr,it,ru}, each with its -g722
package) and three of Piper's, which need onnx and onnxruntime.
"""

import argparse
import json
from itertools import combinations
from pathlib import Path

import numpy as np
from starter.synthesis import PIPER_MODELS, PIPER_RATE, PIPER_REPOSITORY, PiperModel, encode_phonemes
from telephone_prompts import BYTES_PER_SECOND, list_prompts

import mlx_cot as cot
from mlx_cot.audio.options import DEFAULT_SPEAKER_MODEL
from mlx_cot.audio.speaker_model import MIN_CLUSTERING_SECONDS, SpeakerModel
from mlx_cot.audio.waveform import Waveform
from mlx_cot.codecs import sound_codec
from mlx_cot.runtime.hub import download_files
from mlx_cot.tokenization.words import list_plan_words

PIPER_FILES = [*PIPER_MODELS.values(), "en/en_GB/cori/high/en_GB-cori-high.onnx"]
MAX_SECONDS = 5


def load_voices(half: int, clip_count: int) -> dict[str, list[Waveform]]:
    voices = {}
    for language in ("en", "fr", "it", "ru"):
        prompts = list_prompts(language, half=half, max_seconds=MAX_SECONDS)
        prompts = [
            prompt for prompt in prompts if prompt.path.stat().st_size > MIN_CLUSTERING_SECONDS * BYTES_PER_SECOND
        ]
        voices[language] = [prompt.load_audio() for prompt in prompts[:clip_count]]
    texts = [json.loads(line)["prompt"] for line in Path(cot.SAMPLE).read_bytes().splitlines()]
    texts = sorted(texts, key=len, reverse=True)[half::2][:clip_count]
    for file in PIPER_FILES:
        model = PiperModel(download_files(PIPER_REPOSITORY, [file, f"{file}.json"]) / file)
        all_ids = [encode_phonemes(model, text, list_plan_words(text))[0] for text in texts]
        voices[Path(file).stem] = [
            Waveform(model.synthesize_ids(ids, np.ones(len(ids)))[0], PIPER_RATE) for ids in all_ids
        ]
    return voices


def resynthesize(waveform: Waveform) -> Waveform:
    codec = sound_codec("mimi")
    codes = codec.encode(waveform.resample(codec.sample_rate), codec.default_levels)
    return Waveform(codec.decode(codes), codec.sample_rate)


def compute_equal_error_rate(same: np.ndarray, different: np.ndarray) -> tuple[float, float]:
    """Return the error rate at the threshold where false rejections equal false acceptances, and that threshold."""
    thresholds = np.sort(np.concatenate([same, different]))
    rejections = np.searchsorted(np.sort(same), thresholds) / len(same)
    acceptances = 1 - np.searchsorted(np.sort(different), thresholds) / len(different)
    index = np.abs(rejections - acceptances).argmin()
    return (rejections[index] + acceptances[index]) / 2, thresholds[index]


def report_separation(model: SpeakerModel, voices: dict[str, list[Waveform]]) -> None:
    embeddings = {name: np.array(list(map(model.embed_waveform, clips))) for name, clips in voices.items()}
    same = np.array([left @ right for voice in embeddings.values() for left, right in combinations(voice, 2)])
    pairs = list(combinations(embeddings.values(), 2))
    different = np.concatenate([(left @ right.T).ravel() for left, right in pairs])
    error_rate, threshold = compute_equal_error_rate(same, different)
    print(f"  equal error rate {error_rate:.1%} at {threshold:.2f}, over {len(same):,} + {len(different):,} trials")
    print(f"  mean cosine: {same.mean():.2f} within a voice, {different.mean():.2f} between voices")
    false_count = sum(len(model.cluster_voices(voice)) > 1 for voice in embeddings.values())
    found_count = sum(len(model.cluster_voices(np.concatenate(pair))) > 1 for pair in pairs)
    print(f"  reported as several people: {false_count} of {len(voices)} voices, {found_count} of {len(pairs)} pairs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speaker-model", default=DEFAULT_SPEAKER_MODEL)
    parser.add_argument("--half", type=int, choices=[0, 1], default=1, help="0 chose the threshold, and 1 tests it")
    parser.add_argument("--clips", type=int, default=12, help="for each voice")
    arguments = parser.parse_args()
    model, voices = SpeakerModel(arguments.speaker_model), load_voices(arguments.half, arguments.clips)
    print("recordings")
    report_separation(model, voices)
    print("after Mimi")
    report_separation(model, {name: list(map(resynthesize, clips)) for name, clips in voices.items()})


if __name__ == "__main__":
    main()
