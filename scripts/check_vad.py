"""Count the VAD's false rejects on Debian's telephone prompts and its false accepts on Debian's music on hold.

Needs asterisk-moh-opsound-wav, and asterisk-core-sounds-LANGUAGE with asterisk-core-sounds-LANGUAGE-g722.
The thresholds were chosen on half 0 of the prompts and of each music track; this script uses half 1.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from telephone_prompts import Prompt, list_prompts

from mlx_cot.audio.forced_alignment import SAMPLE_RATE
from mlx_cot.audio.options import PrepareOptions
from mlx_cot.audio.verification import TranscriptVerifier

MUSIC_DIRECTORY = Path("/usr/share/asterisk/moh")
MUSIC_CLIP_SECONDS = (1, 1, 2, 2, 3, 3, 5, 5, 8, 12)
MAX_PROMPT_SECONDS = 5
SNR_DB = 10


def load_speech_clips(language: str, count: int) -> list[np.ndarray]:
    selected = list_prompts(language, half=1, max_seconds=MAX_PROMPT_SECONDS)[:count]
    return [prompt.load_audio().trim_silence().resample(SAMPLE_RATE) for prompt in selected]


def load_music_clips() -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    clips = []
    for path in sorted(MUSIC_DIRECTORY.glob("*.wav")):
        samples = Prompt(path.stem, path, "").load_audio().resample(SAMPLE_RATE)
        for seconds in MUSIC_CLIP_SECONDS:
            start = rng.integers(len(samples) // 2, len(samples) - seconds * SAMPLE_RATE)
            clips.append(samples[start : start + seconds * SAMPLE_RATE])
    return clips


def add_noise(clips: Iterable[np.ndarray]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [clip + rng.normal(0, clip.std() * 10 ** (-SNR_DB / 20), len(clip)).astype(np.float32) for clip in clips]


def print_errors(label: str, clips: list[np.ndarray], verifier: TranscriptVerifier, has_speech: bool) -> None:
    errors = [clip for clip in clips if verifier.detect_speech(clip).has_speech != has_speech]
    durations = ", ".join(f"{len(clip) / SAMPLE_RATE:.1f} s" for clip in errors)
    outcome = "rejected" if has_speech else "accepted"
    print(f"{label}: {len(errors)} of {len(clips)} {outcome} ({durations})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("languages", nargs="+", help="such as en es ru")
    parser.add_argument("--count", type=int, default=60, help="prompts per language")
    arguments = parser.parse_args()
    verifier = TranscriptVerifier(PrepareOptions(), [])
    print_errors("music", load_music_clips(), verifier, has_speech=False)
    for language in arguments.languages:
        clips = load_speech_clips(language, arguments.count)
        print_errors(language, clips, verifier, has_speech=True)
        print_errors(f"{language}, {SNR_DB} dB SNR", add_noise(clips[: len(clips) // 2]), verifier, has_speech=True)


if __name__ == "__main__":
    main()
