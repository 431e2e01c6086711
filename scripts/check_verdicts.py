"""Count default `prepare`'s verification outcomes for correct and corrupted transcripts, and compare its aligners.

    apt-get install asterisk-core-sounds-{en,es,it} asterisk-core-sounds-{en,es,it}-g722
    python scripts/check_verdicts.py en --reference allison.jsonl --half 1
    python scripts/check_verdicts.py es --half 1 --count 100

It samples Debian's telephone prompts of at most 30 s, and exits with 1 if a swapped transcript gets a plan.
"""

import argparse
import random
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from telephone_prompts import Prompt, list_prompts

from mlx_cot.audio.forced_alignment import Alignment
from mlx_cot.audio.manifests import Recording
from mlx_cot.audio.options import PrepareOptions
from mlx_cot.audio.verification import (
    ASR_BATCH_SIZE,
    AlignmentResults,
    AudioClip,
    TranscriptVerifier,
    WindowTranscript,
    verify_transcript,
)
from mlx_cot.audio.waveform import Waveform
from mlx_cot.audio.whisper_alignment import align_by_whisper
from mlx_cot.runtime.memory import bounded_cache
from mlx_cot.tokenization.words import list_plan_words

DEFAULTS = PrepareOptions()
OUTCOMES = ("with a plan", "without a plan", "skipped")


class Result(msgspec.Struct):
    """For one recording: the alignment results of each transcript variant, and Whisper's times for the correct one."""

    alignments: dict[str, AlignmentResults]
    whisper_alignment: Alignment


class CachingVerifier(TranscriptVerifier):
    """Runs ASR once per clip of a batch, however many transcripts the clip has."""

    def precompute_outputs(self, clips: Sequence[AudioClip]) -> list[WindowTranscript]:
        waveforms = [clip.samples for clip in clips]
        aligner = self.aligner
        log_probs = dict(
            zip(map(id, waveforms), type(aligner).compute_batch_log_probs(aligner, waveforms), strict=True)
        )
        aligner.compute_batch_log_probs = lambda waveforms: [log_probs[id(samples)] for samples in waveforms]
        transcripts = super().transcribe([clip.recording for clip in clips], waveforms)
        self._transcripts = {clip.recording.id: transcript for clip, transcript in zip(clips, transcripts, strict=True)}
        return transcripts

    def transcribe(self, recordings: Sequence[Recording], waveforms: Sequence[np.ndarray]) -> list[WindowTranscript]:
        return [self._transcripts[recording.id] for recording in recordings]


def make_transcript_variants(prompt: Prompt, all_prompts: list[Prompt]) -> dict[str, str]:
    """Return the transcript variants of `prompt`. "swapped" is another prompt's, with different words."""
    rng = random.Random(prompt.id)
    words = list_plan_words(prompt.text.lower())
    other_texts = [other.text for other in all_prompts if list_plan_words(other.text.lower()) != words]
    texts = {"correct": prompt.text, "swapped": rng.choice(other_texts)}
    if len(words) >= 4:
        index = rng.randrange(len(words))
        new_word = rng.choice([word for word in list_plan_words(" ".join(other_texts).lower()) if word != words[index]])
        texts["one word substituted"] = " ".join([*words[:index], new_word, *words[index + 1 :]])
        texts["one word inserted"] = " ".join([*words[:index], new_word, *words[index:]])
        texts["one word deleted"] = " ".join([*words[:index], *words[index + 1 :]])
    return texts


def analyze_prompts(
    batch: list[Prompt], all_prompts: list[Prompt], verifier: CachingVerifier, snr_db: float | None
) -> list[Result]:
    waveforms = [add_noise(prompt.load_audio(), snr_db).trim_silence() for prompt in batch]
    clips = [
        AudioClip(prompt.to_recording(), waveform, waveform.samples)
        for prompt, waveform in zip(batch, waveforms, strict=True)
    ]
    results = []
    for prompt, clip, transcript in zip(batch, clips, verifier.precompute_outputs(clips), strict=True):
        texts = make_transcript_variants(prompt, all_prompts)
        alignments = verifier.analyze_clips(
            [clip._replace(recording=clip.recording._replace(text=text)) for text in texts.values()]
        )
        levels = clip.waveform.compute_block_levels()
        whisper_alignment = align_by_whisper(
            verifier.recognizer, transcript.window, levels, prompt.text, transcript.language
        )
        results.append(Result(dict(zip(texts, alignments, strict=True)), whisper_alignment))
    return results


def add_noise(waveform: Waveform, snr_db: float | None) -> Waveform:
    if snr_db is None:
        return waveform
    noise = np.random.default_rng(0).normal(0, waveform.samples.std() / 10 ** (snr_db / 20), len(waveform.samples))
    return Waveform((waveform.samples + noise).astype(np.float32), waveform.rate)


@bounded_cache()
def compute_results(arguments: argparse.Namespace, cache_directory: Path) -> list[Result]:
    all_prompts = list_prompts(arguments.language, arguments.reference, arguments.half, root=arguments.root)
    selected = all_prompts[: arguments.count]
    files = {
        prompt: cache_directory / f"{arguments.language}-{arguments.noise}-{prompt.id.replace('/', '-')}"
        for prompt in selected
    }
    uncached = [prompt for prompt in selected if not files[prompt].exists()]
    if uncached:
        verifier = CachingVerifier(DEFAULTS, [prompt.to_recording() for prompt in all_prompts])
    for start in range(0, len(uncached), ASR_BATCH_SIZE):
        batch = uncached[start : start + ASR_BATCH_SIZE]
        for prompt, result in zip(batch, analyze_prompts(batch, all_prompts, verifier, arguments.noise), strict=True):
            files[prompt].write_bytes(msgspec.msgpack.encode(result))
    return [msgspec.msgpack.decode(file.read_bytes(), type=Result) for file in files.values()]


def count_outcomes(results: list[Result], verbose: bool) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for result in results:
        for kind, alignment in result.alignments.items():
            verification = verify_transcript(alignment, DEFAULTS.max_mismatch)
            outcome = OUTCOMES[2 if verification.is_other_text else 1 if verification.rejection_reason else 0]
            counts[kind][outcome] += 1
            if (
                verbose
                and (kind, outcome) not in (("correct", OUTCOMES[0]), ("swapped", OUTCOMES[2]))
                and "word" not in kind
            ):
                correct_text = result.alignments["correct"].text
                print(f"{kind}, {outcome}: {alignment.text!r} for {correct_text!r}: {verification.rejection_reason}")
    return counts


def compare_timestamps(results: list[Result]) -> None:
    """Print Whisper's word timestamp offsets from the CTC aligner's, for recordings that needed no ASR fallback."""
    pairs = [(result.alignments["correct"], result.whisper_alignment) for result in results]
    spans = [
        (ctc.alignment.spans, whisper.spans)
        for ctc, whisper in pairs
        if not ctc.hypothesis and ctc.alignment.words == whisper.words
    ]
    errors = 1000 * np.concatenate([np.subtract(whisper, ctc) for ctc, whisper in spans])
    print(f"Whisper's timestamps minus the CTC aligner's, over {len(errors)} words of {len(spans)} recordings, in ms:")
    for name, offsets in {"start": errors[:, 0], "end": errors[:, 1], "duration": errors[:, 1] - errors[:, 0]}.items():
        absolute = np.abs(offsets).round()
        spread = f"mean abs {absolute.mean():.0f}, median abs {np.median(absolute):.0f}"
        spread += f", 90% within {np.quantile(absolute, 0.9):.0f}"
        print(
            f"  {name}: median {np.median(offsets):+.0f}, {spread}, {np.mean(absolute <= 80):.0%} within a Mimi frame"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description="Count verification outcomes for correct and corrupted transcripts.")
    parser.add_argument(
        "language", help="the recordings' language, such as en, es, fr, it or ru; not passed to prepare"
    )
    parser.add_argument("--reference", type=Path, help="a corpus whose ids and prompts replace Debian's transcripts")
    parser.add_argument("--half", type=int, choices=(0, 1), help="use the even (0) or odd (1) prompt indices")
    parser.add_argument("--count", type=int, help="use only this many recordings")
    parser.add_argument("--noise", type=float, help="add white noise at this SNR, in dB")
    parser.add_argument("--root", type=Path, default=Path("/"), help="where the packages are unpacked")
    parser.add_argument("--keep", type=Path, help="a directory that caches the model outputs between runs")
    parser.add_argument("--verbose", action="store_true", help="list misclassified correct and swapped transcripts")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache_directory = arguments.keep or Path(temporary_directory)
        cache_directory.mkdir(parents=True, exist_ok=True)
        results = compute_results(arguments, cache_directory)
    counts = count_outcomes(results, arguments.verbose)
    for kind, outcome_counts in counts.items():
        print(f"{kind} ({outcome_counts.total()}):", ", ".join(f"{outcome_counts[name]} {name}" for name in OUTCOMES))
    hypotheses = [result.alignments["correct"].hypothesis for result in results]
    print("ASR fallbacks for correct transcripts:", dict(Counter(item.language for item in hypotheses if item)))
    if arguments.language == "en":
        compare_timestamps(results)
    return 1 if counts["swapped"]["with a plan"] else 0


if __name__ == "__main__":
    raise SystemExit(main())
