"""Build the synthetic corpus: synthesize and encode shards of sentences, then quantize their prosody into rows."""

import json
import multiprocessing
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from tqdm import tqdm

from mlx_cot.audio.bins import BinEdges
from mlx_cot.audio.features import Prosody
from mlx_cot.audio.reasoning import describe_delivery, describe_ending
from mlx_cot.codecs import sound_codec
from mlx_cot.corpus.rows import speech_row
from mlx_cot.runtime.files import write_atomic
from starter.synthesis import SPEAKERS, synthesize_utterance

CODEC, LEVELS = "mimi", 8
SHARD_SENTENCE_COUNT = 50

type Job = tuple[int, str, str]  # seed, speaker, text


class EncodedUtterance(msgspec.Struct):
    text: str
    speaker: str
    prosody: Prosody
    codes: list[list[int]]


def list_jobs(texts: Sequence[str]) -> list[Job]:
    """Assign each text to a speaker, by the speakers' shares."""
    shares = [speaker.share for speaker in SPEAKERS.values()]
    speakers = np.random.default_rng(0).choice(list(SPEAKERS), len(texts), p=shares).tolist()
    return list(zip(range(len(texts)), speakers, texts, strict=True))


def write_shards(jobs: Sequence[Job], directory: Path, worker_count: int) -> None:
    """Write the shards of `jobs` that `directory` lacks, so that an interrupted run resumes."""
    directory.mkdir(parents=True, exist_ok=True)
    shards = [
        (directory / f"{index:05}.json", shard_jobs)
        for index, shard_jobs in enumerate(batched(jobs, SHARD_SENTENCE_COUNT, strict=False))
    ]
    missing_shards = [shard for shard in shards if not shard[0].exists()]
    with multiprocessing.get_context("spawn").Pool(worker_count) as pool:
        for _ in tqdm(pool.imap_unordered(write_shard, missing_shards), "synthesizing", len(missing_shards)):
            pass


def write_shard(shard: tuple[Path, Sequence[Job]]) -> None:
    path, jobs = shard
    utterances = [utterance for job in jobs if (utterance := synthesize_utterance(*job))]
    all_codes = sound_codec(CODEC).encode_all([utterance.samples for utterance in utterances], LEVELS)
    encoded = [
        EncodedUtterance(text, speaker, prosody, codes.tolist())
        for (text, speaker, prosody, _), codes in zip(utterances, all_codes, strict=True)
    ]
    write_atomic(path, msgspec.json.encode(encoded))


def read_shards(directory: Path) -> Iterator[EncodedUtterance]:
    for path in sorted(directory.glob("*.json")):
        yield from msgspec.json.decode(path.read_bytes(), type=list[EncodedUtterance])


def write_rows(shard_directory: Path, path: Path) -> None:
    """Write the shards' utterances as rows, with bin edges fitted for each speaker as `prepare` fits them."""
    prosodies = defaultdict(list)
    for utterance in read_shards(shard_directory):
        prosodies[utterance.speaker].append(utterance.prosody)
    edges = {speaker: BinEdges.fit(values, is_single_speaker=True) for speaker, values in prosodies.items()}
    with path.open("w", encoding="utf-8") as file:
        for index, utterance in enumerate(read_shards(shard_directory)):
            print(json.dumps(build_row(f"starter-{index}", utterance, edges[utterance.speaker])), file=file)


def build_row(row_id: str, utterance: EncodedUtterance, edges: BinEdges) -> dict[str, Any]:
    frame_rate = sound_codec(CODEC).frame_rate
    tags, plan = edges.compute_tags(utterance.prosody), edges.build_plan(utterance.prosody, frame_rate)
    return speech_row(
        utterance.text,
        utterance.codes,
        id=row_id,
        speaker=utterance.speaker,
        speaker_id=list(SPEAKERS).index(utterance.speaker),
        # The think decoder cannot copy from the text, so the reasoning quotes no word.
        reasoning=f"{describe_delivery(tags, [], frame_rate)} {describe_ending(plan)}".strip(),
        tags=tags,
        plan=plan,
        codec=CODEC,
    )
