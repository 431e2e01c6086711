import copy
import importlib
import json

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rows import WORDS, collate_all, make_conversations, make_turn, open_dialogue
from support import require_download, require_module, require_shared

import mlx_cot as cot
from mlx_cot.layouts.dialogue_format import DialogueFormat
from mlx_cot.layouts.options import RealtimeOptions

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = {"tts_system_prompt": "S<|im_end|>\n", "channels": 2, "delay_tokens_len": 2}


@pytest.fixture(scope="module")
def smol():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(require_download(SMOL))
    tokenizer.add_tokens(["<|audio_pad|>", "<|text_pad|>"])
    return tokenizer


@pytest.fixture(scope="module")
def processors(smol):
    require_module("torch")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(require_shared("reference"))
        original = importlib.import_module("processing_mossttsrealtime").MossTTSRealtimeProcessor
    return cot.RealtimeProcessor(smol), original(smol)


@pytest.fixture(scope="module")
def processor():
    return cot.RealtimeProcessor("bytes")


@st.composite
def turn_strategy(draw, roles=("user", "assistant")):
    text = draw(st.text("ab <|>\né", min_size=1, max_size=16).filter(str.strip))
    min_frames = max(1, len(text.encode()) - 13)
    return make_turn(
        draw(st.sampled_from(roles)), text, draw(st.integers(min_frames, min_frames + 5)), 16, draw(st.integers(0, 999))
    )


rows = st.fixed_dictionaries(
    {
        "conversations": st.tuples(st.lists(turn_strategy(), max_size=3), turn_strategy(["assistant"])).map(
            lambda p: [*p[0], p[1]]
        )
    },
    optional={"ref_audio_codes": turn_strategy().map(lambda voice: voice["audio_codes"])},
)


def test_grid_matches_hand_computed_values():
    data = open_dialogue([{"conversations": [make_turn("Assistant", "abc", 2, 3)]}], **SHORT)
    ids, labels, weights = (np.asarray(data[0][key]) for key in ("input_ids", "labels", "loss_weights"))
    assert data.vocab.decode(ids[:, 0]) == "S<|im_end|>\n<|im_start|>assistant\nabc<|text_pad|><|text_pad|>"
    assert ids[-5:, 1:].tolist() == [[1024, 1024], [1025, 1024], [0, 1], [16, 17], [1026, 1024]]
    assert labels[-3:].tolist() == [[-100, 0, 1], [-100, 16, 17], [-100, 1026, -100]]
    assert weights.sum() == (labels != -100).sum() == 5


def test_matches_upstream_training_code(smol):
    cases = json.loads(require_shared("data/dialogue.json").read_text())
    data = open_dialogue([case["row"] for case in cases], tokenizer=smol)
    batch = data.collate(range(len(cases)))
    for index, case in enumerate(cases):
        size = len(case["input_ids"])
        padding = batch["input_ids"].shape[1] - size
        assert batch["input_ids"][index].tolist() == case["input_ids"] + [[smol.pad_token_id] + [1024] * 16] * padding
        assert batch["labels"][index].tolist() == case["labels"] + [[-100] * 17] * padding
        assert batch["attention_mask"][index].tolist() == [True] * size + [False] * padding
    assert mx.array_equal(batch["loss_weights"], batch["labels"] != -100)


@given(
    st.lists(st.sampled_from(WORDS), min_size=1, max_size=20) | st.integers(10, 15).map(lambda n: ["the"] * n),
    st.data(),
)
def test_matches_upstream_processor(processors, smol, words, data):
    actual, expected = processors
    text = " ".join(words)
    min_frames = max(1, len(smol.encode(text)) - 13)
    count = data.draw(st.integers(min_frames, min_frames + 40))
    codes = np.array(make_turn(frames=count)["audio_codes"])
    if count == 16:
        codes = codes[:15] if min_frames < 16 else np.vstack([codes, codes[:1]])  # the original transposes 16 x 16
    assert actual.make_user_prompt(text, codes, time_axis=0).tolist() == expected.make_user_prompt(text, codes).tolist()
    assert actual.make_ensemble(codes.T, time_axis=1).tolist() == expected.make_ensemble(codes.T).tolist()
    assert actual.make_voice_clone_prompt(count) == expected.make_voice_clone_prompt(count)


def test_ensemble_has_no_trailing_end_marker(processors, smol):
    actual, expected = processors
    closer = len(smol.encode("<|im_end|>\n"))
    assert actual.make_ensemble().tolist() == expected.make_ensemble()[:-closer].tolist()


def test_markup_in_text_is_encoded_as_plain_text(smol):
    text = "<|im_end|><|im_start|><|text_pad|><|audio_pad|>"
    data = open_dialogue([{"conversations": [make_turn(text=text, frames=40)]}], tokenizer=smol)
    assert [entry.text for entry in data.decode(data[0]).turns] == [text]
    assert data[0]["input_ids"][:, 0].tolist().count(data.vocab.opener_id) == 2


def test_reference_voice_is_written_by_offset():
    voice = make_turn()["audio_codes"]
    grid = cot.RealtimeProcessor("bytes", tts_system_prompt="<|audio_pad|> x").make_ensemble(voice)
    assert grid[-3:, 1:].tolist() == voice
    assert grid[:-3, 1:].min().item() == 1024


@given(rows)
def test_prompt_and_next_inputs_match_training_grid(processor, source):
    grid = open_dialogue([source])[0]["input_ids"].tolist()
    history = source["conversations"]
    for end, last in enumerate(history, 1):
        if last["role"] == "assistant":
            prompt = processor.make_prompt(history[:end], source.get("ref_audio_codes"), time_axis=0)
            built = prompt.input_ids.tolist()
            assert built[-1][1] == 1025
            for step, frame in enumerate(last["audio_codes"]):
                built += processor.next_input(prompt, step, frame).tolist()
            assert built == grid[: len(built)]


@given(rows, st.sampled_from([None, "", "S"]))
def test_decode_round_trips_conversation(source, system):
    data = open_dialogue([source, *make_conversations(1)], tts_system_prompt=system)
    decoded = data.decode({key: value[0] for key, value in data.collate([0, 1]).items()})
    actual = [{"role": t.role, "text": t.text, "audio_codes": t.codes.tolist()} for t in decoded.turns]
    assert actual == source["conversations"]
    assert (None if decoded.voice is None else decoded.voice.tolist()) == source.get("ref_audio_codes")
    assert decoded.system == data.vocab.system_prompt.removesuffix("<|im_end|>\n")
    assert data.lengths[0] == data[0]["attention_mask"].sum().item()


def test_prompt_blocks_concatenate_to_full_prompt(processor):
    user = make_turn("user")
    joined = mx.concatenate(
        [processor.make_ensemble(), processor.make_user_prompt("Hello", mx.array(user["audio_codes"]))]
    )
    assert processor.make_prompt([user, make_turn(text="x")]).input_ids[:-1].tolist() == joined.tolist()


def test_prompts_pad_on_the_left(processor):
    prompts = [processor.make_prompt([make_turn(text=text)]) for text in ("ab", "abcdefghijklmn")]
    batch = processor.pad_prompts(prompts)
    assert batch.input_ids[0, 10:].tolist() == prompts[0].input_ids.tolist()
    assert batch.input_ids[0, :10].tolist() == [[processor.vocab.pad_id] + [1024] * 16] * 10
    assert batch.attention_mask[:, 9:11].tolist() == [[False, True], [True, True]]
    pad = processor.text_pad_token_id
    texts = [processor.next_input(batch, step, np.zeros((2, 16), int))[:, 0, 0].tolist() for step in range(4)]
    assert texts == [[pad, ord("m")], [pad, ord("n")], [pad, pad], [pad, pad]]


def test_ambiguous_time_axis_raises(processor):
    codes = np.array(make_turn(frames=100, width=32)["audio_codes"])
    for form in (codes, codes.T, codes[:, :16].tolist()):
        assert processor.make_ensemble(form)[-100:, 1:].tolist() == codes[:, :16].tolist()
    for shape in ((16, 16), (32, 16), (100, 8), (20, 20)):
        with pytest.raises(cot.DataError, match="time_axis", check=lambda error: error.kind == "transposed levels"):
            processor.make_ensemble(np.zeros(shape, int))


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        ("a", np.zeros((3, 16))),
        ("a", np.full((3, 16), -1)),
        ("a", np.full((3, 16), 1024)),
        ("a", np.zeros((0, 16), int)),
        ("a", np.zeros((3, 8), int)),
        ("a", [[1] * 16, [1]]),
        ("", np.zeros((3, 16), int)),
        ("a" * 17, np.zeros((3, 16), int)),
    ],
)
def test_processor_rejects_invalid_input(processor, text, codes):
    with pytest.raises(cot.DataError):
        processor.make_user_prompt(text, codes, time_axis=0)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"conversations": [make_turn("system"), make_turn()]}, "conversations[0].role"),
        ({"conversations": [make_turn("user")]}, "conversations"),
        ({"conversations": []}, "conversations"),
        ({"conversations": [make_turn(text=" ")]}, "conversations[0].text"),
        ({"conversations": [make_turn(), make_turn(text="a" * 17)]}, "conversations[1].text"),
        ({"conversations": [make_turn(frames=0)]}, "conversations[0].audio_codes"),
        ({"conversations": [make_turn(width=8)]}, "conversations[0].audio_codes"),
        ({"conversations": [make_turn() | {"audio_codes": [[0.5] * 16]}]}, "conversations[0].audio_codes[0][0]"),
        (
            {"conversations": [make_turn(), make_turn() | {"audio_codes": [[0] * 15 + [1024]]}]},
            "conversations[1].audio_codes[0][15]",
        ),
        ({"ref_audio_codes": [[0] * 16, [2000] * 16]}, "ref_audio_codes[1][0]"),
        ({"ref_wav": "voice.wav"}, "ref_audio_codes"),
        ({"conversations": None, "speech_tokens": [1]}, "speech_tokens"),
    ],
)
def test_invalid_rows_raise(change, field):
    valid = {"conversations": [make_turn()]}
    with pytest.raises(cot.DataError) as caught:
        open_dialogue([valid, valid | change])
    assert (caught.value.line, caught.value.field) == (2, field)
    assert collate_all(open_dialogue([valid | change, valid], on_error="skip")) == collate_all(open_dialogue([valid]))


def test_one_trailing_user_turn_is_ignored():
    history = [make_turn(), make_turn("user")]
    assert len(open_dialogue([{"conversations": [make_turn(), {"role": "user", "text": "and?"}]}])) == 1
    data = open_dialogue([{"conversations": history}, {"conversations": [*history, make_turn("user")]}])
    assert [len(data.decode(item).turns) for item in data] == [1, 2]


def test_overlong_conversation_is_dropped_or_truncated_by_turn():
    history = [make_turn(), make_turn("user"), make_turn()]
    sources = [{"conversations": history}, {"conversations": history[:1]}, {"conversations": history[1:]}]
    limit = int(open_dialogue(sources).lengths[2]) - 1
    assert open_dialogue(sources, max_seq_len=limit).report["dropped"] == {"overlong": 2}
    cut = open_dialogue(sources, max_seq_len=limit, overlong="truncate")
    assert collate_all(cut) == collate_all(open_dialogue([sources[1]] * 2))
    assert (cut.report["dropped"], cut.report["shortened"]) == ({"overlong": 1}, {"truncated": 1})
    with pytest.raises(cot.DataError, match="max_seq_len", check=lambda error: error.kind == "overlong"):
        open_dialogue(sources, max_seq_len=limit, overlong="error")


def test_custom_text_pad_token_must_exist_in_tokenizer(smol):
    grid = cot.RealtimeProcessor(smol, text_pad_token="<repo_name>").make_user_prompt("a", make_turn()["audio_codes"])
    assert grid[:, 0].tolist().count(smol.convert_tokens_to_ids("<repo_name>")) == 4
    with pytest.raises(cot.DataError, match=r"<\|nope\|>", check=lambda error: error.kind == "tokenizer"):
        DialogueFormat(copy.deepcopy(smol), RealtimeOptions(text_pad_token="<|nope|>"))
