"""Read a document with `starter`, and compare its WER with that of the same sentences generated singly.

The document's audio is cut at its subtitles' times, so that Whisper transcribes the same groups of sentences in both.
"""

import argparse
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import mlx_cot as cot
from mlx_cot.audio.asr import SAMPLE_RATE, WINDOW_SECONDS, WhisperASR
from mlx_cot.audio.audio_file import read_waveforms
from mlx_cot.audio.manifests import Recording
from mlx_cot.audio.waveform import Waveform
from mlx_cot.evaluation import count_errors
from mlx_cot.generation.passages import SENTENCE_PAUSE_SECONDS, split_passages
from mlx_cot.tokenization.documents import read_text_file, split_paragraphs

GROUP_SECONDS = 0.7 * WINDOW_SECONDS  # leaves room for sentences that are longer when generated singly


def read_sentence_times(subtitles: Path, sentences: list[str]) -> list[tuple[float, float]]:
    """Return each sentence's start and end, from the cues that it consists of."""
    cues = iter(re.findall(r"(\S+) --> (\S+)\n(.*)", subtitles.read_text()))
    times = []
    for sentence in sentences:
        parts = [next(cues)]
        while len(" ".join(part[2] for part in parts)) < len(sentence):
            parts.append(next(cues))
        start, end = (np.array(stamp.split(":"), float) @ [3600, 60, 1] for stamp in (parts[0][0], parts[-1][1]))
        times.append((start, end))
    return times


def group_sentences(times: list[tuple[float, float]]) -> list[list[int]]:
    groups: list[list[int]] = []
    for index, (_, end) in enumerate(times):
        if not groups or end - times[groups[-1][0]][0] > GROUP_SECONDS:
            groups.append([])
        groups[-1].append(index)
    return groups


def compute_wer(asr: WhisperASR, texts: list[str], clips: list[np.ndarray]) -> float:
    hypotheses = [asr.transcribe_batch([clip], ["en"])[0].text for clip in clips]
    error_count, word_count = np.sum(list(map(count_errors, texts, hypotheses, strict=True)), axis=0)
    return error_count / word_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("document", nargs="?", type=Path, default=Path(__file__).with_name("chapter.txt"))
    parser.add_argument("--asr", default="openai/whisper-base", help="or none, for only the speed and memory")
    arguments = parser.parse_args()
    passages, _ = split_passages(split_paragraphs(read_text_file(arguments.document)), "", "en", 1)
    sentences = [passage.text for passage in passages]

    with tempfile.TemporaryDirectory() as directory:
        audio, subtitles = Path(directory, "chapter.m4a"), Path(directory, "chapter.vtt")
        flags = ["starter", "--document", arguments.document, "--wav", audio, "--subtitles", subtitles]
        start_time = time.perf_counter()
        subprocess.run([sys.executable, "-m", "mlx_cot.generate", *flags], check=True)
        seconds, usage = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)
        times = read_sentence_times(subtitles, sentences)
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"{len(sentences):,} sentences, {times[-1][1]:,.0f} s of audio, peak RSS {peak_bytes / 1e6:,.0f} MB")
        print(f"real-time factor {seconds / times[-1][1]:.2f}; by CPU time {sum(usage[:2]) / times[-1][1]:.2f}")
        if arguments.asr == "none":
            return
        (waveform,) = read_waveforms([Recording("", audio, "", None, None, {})], max_seconds=times[-1][1] + 10)
        samples = waveform.resample(SAMPLE_RATE)

    asr, generator, groups = WhisperASR(arguments.asr), cot.Generator.load("starter"), group_sentences(times)
    texts = [" ".join(sentences[index] for index in group) for group in groups]
    bounds = [np.array([times[group[0]][0], times[group[-1]][1]]) * SAMPLE_RATE for group in groups]
    print(f"WER of the document: {compute_wer(asr, texts, [samples[slice(*pair.astype(int))] for pair in bounds]):.1%}")

    def generate_singly(index: int) -> np.ndarray:
        speech = generator(sentences[index])
        resampled = Waveform(speech.samples, speech.sample_rate).resample(SAMPLE_RATE)
        return np.pad(resampled, (0, round(SENTENCE_PAUSE_SECONDS * SAMPLE_RATE)))

    clips = [np.concatenate(list(map(generate_singly, group))) for group in groups]
    print(f"WER of its sentences, generated singly: {compute_wer(asr, texts, clips):.1%}")


if __name__ == "__main__":
    main()
