"""Measure the audio extra on real recordings.

    apt-get install asterisk-core-sounds-en asterisk-core-sounds-en-g722
    python scripts/check_audio.py codes --reference allison.jsonl    # equal codes, and WER after decoding
    python scripts/check_audio.py long --minutes 20                  # long-form audio without a transcript
    python scripts/check_audio.py timing                             # speech frames assigned to the correct word
    python scripts/check_audio.py speed                              # the baseline needs torch
    python scripts/check_audio.py memory

The recordings are Allison Smith's (CC BY-SA 3.0). The reference is a corpus of them that was made with another
implementation of Mimi, with 10 levels and the file names as ids. `codes` and `long` exit with 1 on a missed target.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from telephone_prompts import Prompt, list_prompts

import mlx_cot as cot
from mlx_cot.audio.asr import WhisperASR
from mlx_cot.audio.forced_alignment import SAMPLE_RATE, CTCAligner
from mlx_cot.audio.listening import decode_codes, encode_wav
from mlx_cot.audio.options import PrepareOptions
from mlx_cot.audio.pipeline import prepare
from mlx_cot.audio.waveform import Waveform
from mlx_cot.codecs import PRESETS
from mlx_cot.datasets.inspection import summarize_word_timing
from mlx_cot.evaluation.wer import count_errors
from mlx_cot.runtime.hub import download_files
from mlx_cot.runtime.memory import bounded_cache

MIMI = PRESETS["mimi"]
DEFAULTS = PrepareOptions()
GAP_SECONDS = 0.5
Row = dict[str, Any]

# Run in a fresh process, so that it can time another version of the package too. The first run loads the models.
TIMED_RUN = """
import json, sys, time
from mlx_cot.audio.pipeline import prepare
directory, options = sys.argv[1], json.loads(sys.argv[2])
prepare(f"{directory}/first", f"{directory}/{time.time_ns()}.jsonl", **options)
start = time.perf_counter()
prepare(f"{directory}/timed", f"{directory}/{time.time_ns()}.jsonl", **options)
print(time.perf_counter() - start)
"""


def write_pairs(selected_prompts: list[Prompt], directory: Path, silence_seconds: float = 0) -> Path:
    directory.mkdir(exist_ok=True)
    for prompt in selected_prompts:
        stem = prompt.id.replace("/", "_")
        samples = np.pad(prompt.load_audio().samples, round(silence_seconds * SAMPLE_RATE))
        (directory / f"{stem}.wav").write_bytes(encode_wav(samples, SAMPLE_RATE))
        (directory / f"{stem}.txt").write_text(prompt.text)
    return directory


def read_rows(corpus: Path) -> list[Row]:
    return [json.loads(line) for line in corpus.read_bytes().splitlines()]


def get_codes(row: Row) -> np.ndarray:
    return np.array([row["speech_tokens"], *row["residual_codes"]]).T


def report_fraction(label: str, matches: list[bool] | np.ndarray) -> float:
    print(f"{label}: {np.sum(matches)} of {len(matches)} ({np.mean(matches):.1%})", flush=True)
    return float(np.mean(matches))


def compute_wer(texts: list[str], hypotheses: list[str]) -> tuple[float, int]:
    """Return the WER as `evaluate` computes it, and the reference word count."""
    error_count, word_count = np.sum([count_errors(*pair) for pair in zip(texts, hypotheses, strict=True)], axis=0)
    return error_count / word_count, word_count


def check_codes(arguments: argparse.Namespace, directory: Path) -> int:
    selected_prompts = list_prompts("en", arguments.reference, half=1)[: arguments.count]
    manifest = ({"id": prompt.id, "audio": str(prompt.path), "text": prompt.text} for prompt in selected_prompts)
    (directory / "manifest.jsonl").write_text("\n".join(map(json.dumps, manifest)))
    corpus = directory / "rows.jsonl"
    summary = prepare(directory / "manifest.jsonl", corpus, levels=10, plan=False, trim=False, overwrite=True)
    rows = read_rows(corpus)
    print(f"{len(rows)} recordings, {summary.seconds:.0f} s")
    reference = {row["id"]: row for row in read_rows(arguments.reference)}
    equal_fraction = report_fraction(
        "equal codes", np.concatenate([(get_codes(row) == get_codes(reference[row["id"]])).ravel() for row in rows])
    )

    row_indices = [i for i, row in enumerate(rows) if len(row["prompt"].split()) >= 4 and len(get_codes(row)) <= 75]
    row_indices = row_indices[: arguments.asr_count]
    data = cot.FrameDataset(corpus, tokenizer="bytes", aligned=False, cache_dir=directory).select(row_indices)
    recovered = {}
    for batch in cot.iterate_batches(data, batch_size=8):
        for batch_index, row_id in enumerate(batch["row_ids"].tolist()):
            if row_id >= 0:
                recovered[row_indices[row_id]] = data.decode(
                    {key: value[batch_index] for key, value in batch.items()}
                ).codes
    recovered_fraction = report_fraction(
        "rows recovered exactly from delay-pattern batches",
        [(recovered[i] == get_codes(rows[i])).all() for i in row_indices],
    )
    whisper = WhisperASR("openai/whisper-tiny")
    waveforms = (
        Waveform(decode_codes(recovered[i], MIMI), MIMI.sample_rate).resample(SAMPLE_RATE) for i in row_indices
    )
    hypotheses = [whisper.transcribe_batch([samples], ["en"])[0].text for samples in waveforms]
    print(
        "codec resynthesis WER: {:.1%} of {} words".format(
            *compute_wer([rows[i]["prompt"] for i in row_indices], hypotheses)
        )
    )
    return int(equal_fraction < 0.99 or recovered_fraction < 1)


def check_long_form(arguments: argparse.Namespace, directory: Path) -> int:
    """Prepare one file of shuffled prompts, GAP_SECONDS apart. Words of skipped segments count as deletions."""
    file = directory / "joined.wav"
    texts = []
    with wave.open(str(file), "wb") as wav_file:
        wav_file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        for prompt in list_prompts(arguments.language, arguments.reference, max_seconds=120)[arguments.skip :]:
            if wav_file.tell() >= arguments.minutes * 60 * SAMPLE_RATE:
                break
            samples = np.pad(prompt.load_audio().samples, (0, round(GAP_SECONDS * SAMPLE_RATE)))
            wav_file.writeframes(np.rint(samples * 32767).astype(np.int16).tobytes())
            texts.append(prompt.text)
        minutes = wav_file.tell() / SAMPLE_RATE / 60
    file.with_suffix(".txt").unlink(missing_ok=True)
    if arguments.transcript:
        file.with_suffix(".txt").write_text("\n".join(texts))
    summary = prepare(
        file,
        directory / "rows.jsonl",
        asr=arguments.asr,
        vad=False,
        keep_unconfirmed=True,
        overwrite=True,
        tell=lambda line: print(line, flush=True),
    )
    rows = read_rows(directory / "rows.jsonl")
    seconds = [row["end"] - row["start"] for row in rows]
    print(f"{len(texts)} prompts, {minutes:.1f} minutes: {len(rows)} rows, {len(summary.left_out)} segments skipped")
    print(f"row duration: median {np.median(seconds):.1f} s, maximum {max(seconds):.1f} s")
    report_fraction("rows with a plan", [row["plan"]["ok"] for row in rows])
    error_count, word_count = count_errors(" ".join(texts), " ".join(row["prompt"] for row in rows), arguments.language)
    print(f"word errors: {error_count} of {word_count} ({error_count / word_count:.1%})")
    peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"peak memory: {mx.get_peak_memory() / 1e9:.2f} GB in MLX's arrays, {peak_rss / 1e9:.2f} GB resident")
    return int(error_count / word_count >= 0.08)


def measure_word_timing(arguments: argparse.Namespace, directory: Path) -> int:
    selected_prompts = [prompt for prompt in list_prompts("en", max_seconds=8) if len(prompt.text.split()) >= 4][
        : arguments.count
    ]
    for silence, trim in ((1, False), (1, True), (0, False)):
        corpus = directory / f"rows-{silence}-{trim}.jsonl"
        prepare(
            write_pairs(selected_prompts, directory / f"silence-{silence}", silence),
            corpus,
            trim=trim,
            asr=None,
            overwrite=True,
        )
        timing = summarize_word_timing(cot.FrameDataset(corpus, tokenizer="bytes", cache_dir=directory))
        condition = f"{silence} s of silence at each end, {'trimmed' if trim else 'not trimmed'}"
        print(
            f"{condition}: {timing['share']:.0%} of {timing['spoken_frames']} spoken frames, in {timing['rows']} rows"
        )
    return 0


def measure_speed(arguments: argparse.Namespace, directory: Path) -> int:
    first, *selected_prompts = list_prompts("en", max_seconds=15)[: arguments.count + 1]
    write_pairs([first], directory / "first")
    write_pairs(selected_prompts, directory / "timed")
    waveforms = [prompt.load_audio() for prompt in selected_prompts]
    seconds = sum(waveform.seconds for waveform in waveforms)
    threads = os.environ.get("OPENBLAS_NUM_THREADS", "all")
    print(f"{len(selected_prompts)} recordings, {seconds:.1f} s, on {mx.default_device()}, BLAS threads: {threads}")

    def report_throughput(label: str, elapsed: float) -> None:
        print(f"{label:44}{seconds / elapsed:6.2f} s of audio per second", flush=True)

    def time_prepare(options: dict[str, Any], package: Path | None = None) -> float:
        command = [sys.executable, "-c", TIMED_RUN, directory, json.dumps(options)]
        environment = os.environ | ({"PYTHONPATH": str(package)} if package else {})
        return float(subprocess.check_output(command, cwd=directory, env=environment))

    def measure_seconds(process: Callable[[list[np.ndarray]], object], sample_rate: int) -> float:
        clips = [waveform.resample(sample_rate) for waveform in waveforms]
        process(clips[:1])
        start = time.process_time()
        process(clips)
        return time.process_time() - start

    def report_models(name: str, encode: Callable[..., Any], align: Callable[..., Any]) -> None:
        encode_seconds, align_seconds = measure_seconds(encode, MIMI.sample_rate), measure_seconds(align, SAMPLE_RATE)
        report_throughput(f"Mimi{name}, by CPU time", encode_seconds)
        report_throughput(f"wav2vec2{name}, by CPU time", align_seconds)
        report_throughput(f"both{name}, by CPU time", encode_seconds + align_seconds)

    if arguments.peer_only:
        report_models(" in PyTorch", *load_torch_baselines())
        return 0
    if arguments.before:
        report_throughput(f"prepare in {arguments.before.name}", time_prepare({}, arguments.before))
    if arguments.whole:
        report_throughput("prepare", time_prepare({}))
        report_throughput("prepare --asr none", time_prepare({"asr": None}))
    if arguments.stages:
        with bounded_cache():
            report_models(
                "",
                lambda clips: MIMI.encode_all(clips, MIMI.default_levels),
                CTCAligner(DEFAULTS.aligner).compute_batch_log_probs,
            )
        # Clear LD_PRELOAD, so that the BLAS preloaded for MLX does not replace PyTorch's.
        command = [sys.executable, __file__, "speed", "--peer-only", "--count", str(arguments.count)]
        subprocess.run(command, env=os.environ | {"LD_PRELOAD": ""}, check=True)
    return 0


def load_torch_baselines() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Load transformers' Mimi and wav2vec2. They run unbatched, because padding changes this wav2vec2's output."""
    import torch
    from transformers import MimiModel, Wav2Vec2ForCTC

    torch.set_grad_enabled(False)
    torch.set_num_threads(int(os.environ.get("OPENBLAS_NUM_THREADS", os.cpu_count())))
    patterns = ["config.json", "model.safetensors"]
    mimi = MimiModel.from_pretrained(download_files(MIMI.repository, patterns))
    wav2vec2 = Wav2Vec2ForCTC.from_pretrained(download_files(DEFAULTS.aligner, patterns))

    def encode(clips: list[np.ndarray]) -> list[Any]:
        return [mimi.encode(torch.tensor(clip)[None, None], num_quantizers=MIMI.default_levels) for clip in clips]

    return encode, lambda clips: [wav2vec2(torch.tensor(clip)[None]) for clip in clips]


def measure_memory(arguments: argparse.Namespace, directory: Path) -> int:
    """Measure the memory of `prepare` with MLX's CPU buffer cache limit removed, as on Metal."""
    write_pairs(list_prompts("en", max_seconds=8)[:16], directory / "clips")
    mx.set_cache_limit(2**36)
    summary = prepare(directory / "clips", directory / "rows.jsonl", asr=None, overwrite=True)
    allocated_bytes = mx.get_active_memory() + mx.get_cache_memory()
    print(f"{summary.rows} recordings, {summary.seconds:.1f} s")
    print(
        f"allocated at the end: {allocated_bytes / 1e9:.2f} GB; peak with the cache: {summary.peak_bytes / 1e9:.2f} GB"
    )
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description="Measure the audio extra on real recordings.")
    parser.add_argument("--keep", type=Path, help="a persistent work directory, so that later runs reuse cached codes")
    modes = parser.add_subparsers(required=True)
    mode = modes.add_parser("codes")
    mode.add_argument("--reference", type=Path, required=True, help="a corpus of the same recordings")
    mode.add_argument("--count", type=int, help="use only this many recordings")
    mode.add_argument("--asr-count", type=int, default=30, help="the number of recordings to transcribe")
    mode.set_defaults(measure=check_codes)
    mode = modes.add_parser("long")
    mode.add_argument("--minutes", type=float, default=20)
    mode.add_argument("--language", default="en", help="the prompts' language; not passed to prepare")
    mode.add_argument("--skip", type=int, default=0, help="the number of initial prompts to skip")
    mode.add_argument("--transcript", action="store_true", help="write a sidecar transcript")
    mode.add_argument("--reference", type=Path, help="a corpus whose ids and prompts replace Debian's transcripts")
    mode.add_argument("--asr", default=DEFAULTS.asr)
    mode.set_defaults(measure=check_long_form)
    mode = modes.add_parser("timing")
    mode.add_argument("--count", type=int, default=30)
    mode.set_defaults(measure=measure_word_timing)
    mode = modes.add_parser("speed")
    mode.add_argument("--count", type=int, default=40)
    mode.add_argument("--before", type=Path, help="a checkout of an earlier version, to time in the same run")
    mode.add_argument(
        "--stages", action=argparse.BooleanOptionalAction, default=True, help="each model and its baseline"
    )
    mode.add_argument("--whole", action=argparse.BooleanOptionalAction, default=True, help="prepare, end to end")
    mode.add_argument("--peer-only", action="store_true", help="time only the models in PyTorch")
    mode.set_defaults(measure=measure_speed)
    modes.add_parser("memory").set_defaults(measure=measure_memory)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.keep or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        return arguments.measure(arguments, directory)


if __name__ == "__main__":
    sys.exit(main())
