"""The fast path (msgspec) gives the same row or error as the slow path."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_cot.corpus import parser
from mlx_cot.corpus.dialogue_schema import DialogueSchema
from mlx_cot.corpus.parser import RowParser
from mlx_cot.corpus.speech_schema import SpeechSchema
from mlx_cot.errors import DataError

EDGE_CASES = [0, 256, 257, 4095, 4096, 65_535, 65_536, -1, 2**64, 3.0, 3.5, 4096.0, "3", "4096", "x", True, None]
CODES = st.lists(st.integers(0, 4095) | st.sampled_from(EDGE_CASES), min_size=2, max_size=2)


def make_speech_record(codes):
    return {"prompt": "Hi", "speech_tokens": codes[:1], "residual_codes": [codes[1:]], "note": 1}


def make_dialogue_record(codes):
    turn = {"role": "assistant", "text": "Hi", "audio_codes": [codes[:1]]}
    return {"conversations": [turn], "ref_audio_codes": [codes[1:]], "note": 1}


parametrize_schemas = pytest.mark.parametrize(
    ("schema", "make_record"), [(SpeechSchema(), make_speech_record), (DialogueSchema(1), make_dialogue_record)]
)


def get_outcome(row_parser, content):
    try:
        row = row_parser.parse_row(content).row
    except DataError as error:
        return str(error)
    return row.codes, row.digest


@parametrize_schemas
@given(rows=st.lists(CODES, max_size=8))
def test_fast_and_slow_paths_agree(schema, make_record, rows):
    row_parser = RowParser(schema, [])
    for codes in [[1, 2], *rows]:
        line = json.dumps(make_record(codes)).encode()
        assert get_outcome(row_parser, line) == get_outcome(RowParser(schema, []), make_record(codes))


@parametrize_schemas
@pytest.mark.parametrize("codes", [[0, 4095], [4096, 0], [0, 65_535]])
def test_only_first_row_takes_slow_path(schema, make_record, codes, monkeypatch):
    slow_lines = []
    monkeypatch.setattr(parser, "parse_line", lambda line: slow_lines.append(line) or json.loads(line))
    row_parser = RowParser(schema, [])
    for _ in range(10):
        row_parser.parse_row(json.dumps(make_record(codes)).encode())
    assert len(slow_lines) == 1


def test_different_schemas_do_not_share_decoder():
    words = [{"dur_bin": 1, "energy_bin": 1, "pitch_bin": 1, "dur_frames": 1}]
    line = json.dumps({"prompt": "Hi", "speech_tokens": [1], "mine": words, "plan": words * 2}).encode()
    for field, count in [("plan", 2), ("mine", 1)]:
        row_parser = RowParser(SpeechSchema(field), [])
        plans = [row_parser.parse_row(line).row.plan for _ in range(2)]
        assert [len(plan.words) for plan in plans] == [16 * count] * 2  # four int32 a word
