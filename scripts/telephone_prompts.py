"""Debian's telephone prompts, from asterisk-core-sounds-LANGUAGE and asterisk-core-sounds-LANGUAGE-g722."""

import gzip
import json
import random
import re
from pathlib import Path
from typing import NamedTuple

from mlx_cot.audio.audio_file import read_waveforms
from mlx_cot.audio.manifests import Recording
from mlx_cot.audio.waveform import Waveform

BYTES_PER_SECOND = 8000


class Prompt(NamedTuple):
    id: str
    path: Path
    text: str

    def to_recording(self) -> Recording:
        return Recording(self.id, self.path, self.text, "speaker", 0, {})

    def load_audio(self) -> Waveform:
        [waveform] = read_waveforms([self.to_recording()], max_seconds=600)
        if not isinstance(waveform, Waveform):
            raise waveform
        return waveform


def list_prompts(
    language: str,
    reference: Path | None = None,
    half: int | None = None,
    max_seconds: float = 30,
    root: Path = Path("/"),
) -> list[Prompt]:
    """Return the prompts of at most `max_seconds`, shuffled with a fixed seed.

    A `reference` corpus replaces Debian's transcripts. `half` (0 or 1) selects the even or odd indices.
    """
    [directory] = (root / "usr/share/asterisk/sounds").glob(f"{language}_??_?_*")
    if reference:
        texts = [(row["id"], row["prompt"]) for row in map(json.loads, reference.read_bytes().splitlines())]
    else:
        name = f"core-sounds-{language}"
        listing = gzip.decompress((root / f"usr/share/doc/asterisk-{name}/{name}.txt.gz").read_bytes())
        lines = listing.decode("utf-8-sig", errors="replace")
        texts = re.findall(r"^([\w/-]+):[ \t]*([^\s[(<].*)", lines, re.MULTILINE)  # tones are described in brackets
    prompts = [
        Prompt(prompt_id, directory / f"{prompt_id}.g722", text.strip())
        for prompt_id, text in texts
        if (directory / f"{prompt_id}.g722").exists()
    ]
    if half is not None:
        prompts = prompts[half::2]
    random.Random(0).shuffle(prompts)
    return [prompt for prompt in prompts if prompt.path.stat().st_size <= max_seconds * BYTES_PER_SECOND]
