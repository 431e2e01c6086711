"""Regenerate the bundled sample, mlx_cot/data/sample.jsonl: synthesize the sentences below, then run `prepare` on them.

    pip install '.[audio]' piper-tts
    python scripts/make_sample.py

The voice is Piper's en_US-ljspeech-medium, trained on the public-domain LJ Speech recordings. The sentences, their
reasoning and their emotion labels were written for this project by a language model. The voice has no emotion control:
only its speaking rate follows the reasoning.
"""

import argparse
import json
import shutil
import tempfile
import wave
from pathlib import Path

from piper import PiperVoice, SynthesisConfig

from mlx_cot import prepare
from mlx_cot.runtime.hub import download_files

SAMPLE = Path(__file__).parent.parent / "mlx_cot" / "data" / "sample.jsonl"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
NON_SPEECH_TAG = "synthetic speech (Piper, LJSpeech voice); plan, tags and reasoning are model-labelled"
SLOW, NORMAL, FAST = 1.2, 1.0, 0.82  # Piper's length scale

# text, length scale, emotion, reasoning
UTTERANCES = [
    ("The kettle is on, so come in and sit down.", NORMAL, "joyful", "A welcome at the door. Keep it warm and easy."),
    ("Good morning.", NORMAL, "neutral", "A plain greeting."),
    ("We found the keys under the piano!", FAST, "joyful", "Relief after a long search, so it comes out quickly."),
    ("Nobody came to the station to meet him.", SLOW, "sad", "A lonely fact. Let it go slowly."),
    ("Oh, wonderful, another meeting about meetings.", SLOW, "sarcastic", "The praise is not meant. Draw it out."),
    ("Close the gate before the horses get out!", FAST, "fearful", "An urgent order with no time to spare."),
    ("The next train to the coast leaves from platform four.", NORMAL, None, None),
    ("I told you twice, and you did it anyway.", FAST, "angry", "A reproach. Keep it short and sharp."),
    ("Is this seat taken?", NORMAL, "neutral", "A polite question to a stranger."),
    (
        "When the rain finally stopped, we walked down to the harbor and watched the fishing boats come home.",
        SLOW,
        "neutral",
        "A calm memory. Pause after the first clause.",
    ),
    ("The cat has resigned from her position.", NORMAL, "deadpan", "An absurd report, given as ordinary news."),
    ("Did you hear that noise in the cellar?", FAST, "fearful", "The speaker is startled and asks in a hurry."),
    (
        "Stir the flour into the butter, then add the milk a little at a time.",
        NORMAL,
        "neutral",
        "Two steps, in order.",
    ),
    ("You won the first prize!", FAST, "joyful", "Good news that cannot wait."),
    ("Her garden is still there, but no one waters it now.", SLOW, "sad", "Grief held back. Slow down near the end."),
    ("Of course the fire station burned down.", NORMAL, "ironic", "The speaker enjoys the contradiction."),
    ("Turn left at the old mill and follow the river.", NORMAL, None, None),
    ("Give that back right now.", FAST, "angry", "A demand that allows no answer."),
    (
        "The library opens at nine on weekdays, at ten on Saturdays, and stays closed on Sundays and public holidays.",
        NORMAL,
        "neutral",
        "A list of hours. Give each item the same weight.",
    ),
    ("Thank you for waiting.", SLOW, "neutral", "A courtesy, said without haste."),
    ("What a surprise, the printer is broken again.", SLOW, "sarcastic", "It is no surprise at all. Sound weary."),
    ("Look, the first snow is falling on the hills!", FAST, "joyful", "Sudden delight, shared at once."),
    ("I wish I had written to him sooner.", SLOW, "sad", "Regret, spoken half to oneself."),
    ("A small green lamp stood on the corner of the desk.", NORMAL, None, None),
    ("My plan for the weekend is to look at a wall.", NORMAL, "deadpan", "A joke that depends on staying flat."),
    ("Stay close to me and do not let go of the rope.", FAST, "fearful", "A warning in a dangerous place."),
    (
        "Long before the bridge was built, travelers crossed the valley on foot, "
        "carrying their bread, their blankets, and whatever news they had gathered along the way.",
        NORMAL,
        "neutral",
        "The opening of a story. Breathe at each comma.",
    ),
    ("Not today.", SLOW, "deadpan", "A refusal with no feeling in it."),
    ("Who left the window open all night?", FAST, "angry", "An accusation in the form of a question."),
    ("The map to the lost city has been lost.", NORMAL, "ironic", "Let the repeated word make the point."),
    ("Please leave your name and number, and we will call you back.", NORMAL, None, None),
    ("After seven years away, my sister is coming home tomorrow.", FAST, "joyful", "Long-awaited news, told eagerly."),
]


def main() -> int:
    parser = argparse.ArgumentParser(description="Regenerate the bundled sample.")
    parser.add_argument("--out", type=Path, default=SAMPLE)
    output_path = parser.parse_args().out
    repository, model = VOICE
    directory = download_files(repository, [model, f"{model}.json"])
    voice = PiperVoice.load(directory / model, directory / f"{model}.json")
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        with open(work_directory / "manifest.jsonl", "w", encoding="utf-8") as manifest:
            for index, (text, length_scale, emotion, reasoning) in enumerate(UTTERANCES):
                row_id = f"sample-{index:02}"
                # Without noise, Piper is deterministic.
                config = SynthesisConfig(length_scale=length_scale, noise_scale=0, noise_w_scale=0)
                with wave.open(str(work_directory / f"{row_id}.wav"), "wb") as wav:
                    voice.synthesize_wav(text, wav, config)
                row = {
                    "id": row_id,
                    "audio": f"{row_id}.wav",
                    "text": text,
                    "emotion_label": emotion,
                    "reasoning": reasoning,
                }
                print(json.dumps(row | {"speaker": "piper-ljspeech", "note": NON_SPEECH_TAG}), file=manifest)
        status = prepare.main(
            [str(work_directory / "manifest.jsonl"), "--out", str(work_directory / "rows.jsonl"), "--levels", "8"]
        )
        if status == 0:
            shutil.copyfile(work_directory / "rows.jsonl", output_path)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
