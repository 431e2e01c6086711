import runpy
import subprocess
import sys
from types import SimpleNamespace

import mlx.core as mx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import require_module, require_shared

from mlx_cot.text import convert_char_to_pinyin, list_str_to_idx, list_str_to_tensor

VOCABULARY = {"a": 1, "b": 2, "é": 70_000, "ni3": 4}
WORDS = [
    "你好",
    "银行",
    "行走",
    "不是",
    "一天",
    "一个",
    "展览馆",
    "重庆",
    "绿",
    "T恤",
    "卡拉OK",
    "〇",
    "𠀀",
    "嗯",
    "兙",
]
OTHERS = ["well-known", "Łódź", "café", "3.5%", "C++", "a", "かな", "😀", "\r\n", *" :;'\"“’。，、《—…（Ａ\u3000\xa0"]
HAN = st.sampled_from(WORDS) | st.text(st.characters(min_codepoint=0x4E00, max_codepoint=0x9FFF), min_size=1)
PIECES = st.lists(HAN | st.sampled_from(OTHERS) | st.text(max_size=3), max_size=6).map("".join)
MIXED = st.tuples(PIECES, HAN, PIECES).map("".join)


@pytest.fixture(scope="module")
def reference():
    require_module("jieba")
    require_module("pypinyin")
    return SimpleNamespace(**runpy.run_path(str(require_shared("reference/utils.py"))))


@pytest.fixture
def pypinyin():
    require_module("jieba")
    return require_module("pypinyin")


def pad_rows(rows, value):
    return [[*row, *[value] * (max(map(len, rows)) - len(row))] for row in rows]


@given(st.lists(st.text(), max_size=4), st.integers(-200, 300))
def test_byte_ids_are_padded_utf8(texts, padding):
    ids = list_str_to_tensor(texts, padding_value=padding)
    assert (ids.dtype, ids.ndim) == (mx.int32, 2)
    assert ids.tolist() == pad_rows([text.encode() for text in texts], padding)


@given(st.lists(st.text("abé?") | st.lists(st.sampled_from(["a", "ni3", "hao3"])), max_size=4), st.integers(-200, 300))
def test_character_ids_are_padded_lookups(texts, padding):
    ids = list_str_to_idx(texts, VOCABULARY, padding_value=padding)
    assert (ids.dtype, ids.ndim) == (mx.int32, 2)
    assert ids.tolist() == pad_rows([[VOCABULARY.get(token, 0) for token in text] for text in texts], padding)


def test_empty_string_keeps_integer_dtype_and_padding_value():
    for ids, first in ((list_str_to_tensor(["a", ""], 0), 97), (list_str_to_idx(["a", ""], VOCABULARY, 0), 1)):
        assert (ids.dtype, ids.tolist()) == (mx.int32, [[first], [0]])


def test_padding_must_be_an_integer():
    with pytest.raises(TypeError, match="integer"):
        list_str_to_tensor(["a", ""], 0.5)
    with pytest.raises(TypeError, match="integer"):
        list_str_to_idx(["a", ""], VOCABULARY, 0.5)


@pytest.mark.parametrize("helper", [list_str_to_tensor, lambda t: list_str_to_idx(t, {}), convert_char_to_pinyin])
def test_bare_string_is_rejected(helper):
    with pytest.raises(TypeError, match=r"write \['hello'\]"):
        helper("hello")


@pytest.mark.parametrize("text", ["well-known", "Łódź", "naïve café", "wait—what…", "(so) Привет", "한국어", ""])
def test_text_without_chinese_gets_no_spaces(text):
    assert convert_char_to_pinyin([text]) == [list(text)]


def test_quotes_and_semicolons_are_normalized():
    assert convert_char_to_pinyin(["“it’s”; ‘ok’"]) == [list("\"it's\", 'ok'")]


def test_pinyin_tokens(pypinyin):
    assert convert_char_to_pinyin(["你好，MLX！"]) == [[" ", "ni2", " ", "hao3", "，", " ", "M", "L", "X", "！"]]
    assert convert_char_to_pinyin(["银行"]) == [[" ", "yin2", " ", "hang2"]]
    assert convert_char_to_pinyin(["银行"], polyphone=False) == [[" ", "yin2", " ", "xing2"]]


def test_reading_added_between_calls_is_used(pypinyin, monkeypatch):
    assert convert_char_to_pinyin(["银行"])[0][-1] == "hang2"
    monkeypatch.setitem(pypinyin.constants.PHRASES_DICT, "银行", [["yín"], ["xìng"]])
    assert convert_char_to_pinyin(["银行"])[0][-1] == "xing4"


def test_chinese_without_the_extra_names_it():
    code = "import sys, mlx_cot.text as t; sys.modules['jieba'] = None; t.convert_char_to_pinyin(['好'])"
    assert "'pinyin' extra" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@given(st.lists(st.text(min_size=1), min_size=1, max_size=4))
def test_ids_equal_reference(reference, texts):
    assert list_str_to_tensor(texts).tolist() == reference.list_str_to_tensor(texts).tolist()
    assert list_str_to_idx(texts, VOCABULARY, 9).tolist() == reference.list_str_to_idx(texts, VOCABULARY, 9).tolist()


@settings(max_examples=300)
@given(st.lists(MIXED, max_size=3), st.booleans())
def test_chinese_and_mixed_text_match_reference_tokens(reference, texts, polyphone):
    assert convert_char_to_pinyin(texts, polyphone) == reference.convert_char_to_pinyin(texts, polyphone)


def test_dictionary_words_and_plain_english_match_reference_tokens(reference, pypinyin):
    texts = [*list(pypinyin.constants.PHRASES_DICT)[::20], "Hello, it's 5 o’clock; “come in”.", "Hello，world。"]
    assert convert_char_to_pinyin(texts) == reference.convert_char_to_pinyin(texts)
