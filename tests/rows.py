"""Rows to test with, and ways to compare batches."""

import json
import random
import warnings

import numpy as np
from hypothesis import strategies as st

import mlx_cot as cot

WORDS = ["the", "tide", "came", "in", "over", "grey", "stones", "and", "left", "a", "line", "of", "salt"]


def make_word(pitch=3, dur_bin=2, energy=1, frames=2, **more):
    return {"pitch_bin": pitch, "dur_bin": dur_bin, "energy_bin": energy, "dur_frames": frames, **more}


def make_row(frames=4, levels=3, prompt="Hi there", **more):
    codes = [[(100 * level + frame) % 1024 for frame in range(frames)] for level in range(levels)]
    residuals = {"residual_codes": codes[1:]} if levels > 1 else {}
    return {"prompt": prompt, "speech_tokens": codes[0], **residuals, **more}


def make_corpus(count, seed=0, levels=3, longest=60, **more):
    """Varied rows, some without a plan, reasoning, tags or speaker."""
    draw, rows = random.Random(seed), []
    for index in range(count):
        frames, words = draw.randint(1, longest), draw.choices(WORDS, k=draw.randint(1, 6))
        codes = [[draw.randrange(1024) for _ in range(frames)] for _ in range(levels)]
        plan = [make_word(draw.randrange(17), draw.randrange(16), draw.randrange(8), draw.randint(1, 9)) for _ in words]
        optional = {
            "reasoning": " ".join(draw.choices(WORDS, k=4)),
            "pace": "slow",
            "speaker_id": draw.randrange(20),
            "prosody_vec": [draw.randrange(8) / 4 for _ in range(6)],
            "plan": {"ok": True, "words": plan},
        }
        present = {key: value for key, value in optional.items() if index == 0 or draw.random() < 0.8}
        base = {"id": f"{seed}-{index}", "prompt": " ".join(words), "speech_tokens": codes[0]}
        rows.append(base | {"residual_codes": codes[1:]} | present | more)
    return rows


def make_turn(role="assistant", text="Hello", frames=3, width=16, start=0):
    codes = [[(start + 16 * frame + level) % 1024 for level in range(width)] for frame in range(frames)]
    return {"role": role, "text": text, "audio_codes": codes}


def make_conversations(count, seed=0):
    draw, rows = random.Random(seed), []
    for _ in range(count):
        roles = [*draw.choices(["user", "assistant"], k=draw.randrange(3)), "assistant"]
        turns = [
            make_turn(role, " ".join(draw.choices(WORDS, k=3)), draw.randint(9, 20), 32, draw.randrange(999))
            for role in roles
        ]
        voice = {"ref_audio_codes": make_turn(frames=4)["audio_codes"]} if draw.random() < 0.5 else {}
        rows.append({"conversations": turns, **voice})
    return rows


def create_cloning_rows(row_count, reference_count, width=16):
    """Single-turn rows, as `prepare` writes them: the first `reference_count` recordings are the others' references."""
    turns = [make_turn(text=f"Row {index}", width=width, start=index) for index in range(row_count)]
    rows = [{"id": str(index), "conversations": [turns[index]]} for index in range(row_count)]
    for index, row in enumerate(rows):
        if (reference_index := (index + 1) % reference_count) != index:
            row["ref_audio_codes"] = turns[reference_index]["audio_codes"]
    return rows


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def open_without_warnings(dataset, source, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cot.DataWarning)
        return dataset(source, **{"tokenizer": "bytes"} | options)


def open_frames(source, **options):
    return open_without_warnings(cot.FrameDataset, source, **options)


def open_flat(source, **options):
    return open_without_warnings(cot.FlatDataset, source, **options)


def open_dialogue(source, **options):
    return open_without_warnings(cot.DialogueDataset, source, **options)


def to_lists(batch):
    return {key: (str(value.dtype), value.tolist()) for key, value in batch.items()}


def collate_all(data):
    return to_lists(data.collate(np.arange(len(data))))


def decode_tokens(data, index=0):
    return data.vocab.decode(data[index]["input_ids"])


plain_text = st.text(st.characters(codec="utf-8", exclude_characters="<["), max_size=12) | st.lists(
    st.sampled_from([*WORDS, "  ", "\n", "Łódź", "你好"]), max_size=8
).map(" ".join)


@st.composite
def plan_strategy(draw):
    def spell(number):
        return draw(st.sampled_from([number, number, float(number), str(number)]))

    words = []
    for _ in range(draw(st.integers(1, 9))):
        entry = {"dur_bin": spell(draw(st.integers(0, 15))), "energy_bin": spell(draw(st.integers(0, 7)))}
        entry |= draw(
            st.sampled_from([{}, {"pitch_bin": None}, {"pitch_bin": 16}, {"pitch_bin": draw(st.integers(0, 15))}])
        )
        seconds = draw(st.integers(0, 20)) / 25
        entry |= draw(
            st.sampled_from([{"dur_frames": draw(st.integers(1, 12))}, {"dur_s": seconds, "dur_frames": None}])
        )
        words.append(entry)
    return draw(
        st.sampled_from([words, {"words": words}, {"ok": True, "plan": words}, {"ok": False, "words": words}, [], None])
    )


@st.composite
def speech_row_strategy(draw, levels=3):
    count = draw(st.integers(1, 14))
    codes = np.random.default_rng(draw(st.integers(0, 99))).integers(2048, size=(levels, count)).tolist()
    tag = st.none() | st.sampled_from(["", "sad", "very fast ", "é"])
    optional = {
        "reasoning": st.none() | plain_text | plain_text.map("<THINK> {} </THINK>".format),
        "emotion_label": tag,
        "pace": tag,
        "pitch": tag,
        "speaker_id": st.integers(0, 5),
        "prosody_vec": st.lists(st.floats(-9, 9), min_size=6, max_size=6),
    }
    extra = draw(st.fixed_dictionaries({"plan": plan_strategy()}, optional=optional))
    return {"prompt": draw(plain_text), "speech_tokens": codes[0], "residual_codes": codes[1:], **extra}
