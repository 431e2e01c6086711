"""The per-word token cache gives exactly the tokenizer's IDs."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_cot as cot
from mlx_cot.tokenization import word_cache
from mlx_cot.tokenization.word_cache import WordEncoder, encode_texts, has_word_boundaries

FRAGMENTS = [" ", " ", " ", "  ", "\n", "\t", "\0", "\xa0", "\u180e", "\u2000", "\u0301", "e", "'s", "'", "42", "the"]
FRAGMENTS += ["<|endoftext|>", "<|padding|>", "你好", "!?", "\x1c", "\u1100", "\u1161"]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=14).map("".join)


@pytest.fixture(scope="module")
def backend(pythia):
    return cot.Vocab(pythia).encoder.backend


@settings(max_examples=200)
@given(st.lists(texts, max_size=6))
def test_cached_ids_equal_tokenizer_ids(backend, batch):
    assert has_word_boundaries(backend)
    assert WordEncoder(backend)(batch) == encode_texts(backend, batch)


def test_cache_size_is_bounded(backend, monkeypatch):
    monkeypatch.setattr(word_cache, "_MAX_CACHED_WORDS", 5)
    encode = WordEncoder(backend)
    for number in range(20):
        assert encode([f"we have {number}"]) == encode_texts(backend, [f"we have {number}"])
    assert len(encode._ids_by_word) < 9


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: backend.add_tokens(["New York"]),
        lambda backend: backend.add_tokens([tokenizers.AddedToken("York", rstrip=True)]),
        lambda backend: setattr(backend, "normalizer", tokenizers.normalizers.Strip()),
        lambda backend: setattr(backend.pre_tokenizer, "add_prefix_space", True),
        lambda backend: setattr(backend.pre_tokenizer, "use_regex", False),
        lambda backend: setattr(backend, "pre_tokenizer", tokenizers.pre_tokenizers.Metaspace()),
    ],
)
def test_incompatible_tokenizers_bypass_cache(backend, change):
    changed = tokenizers.Tokenizer.from_str(backend.to_str())
    change(changed)
    assert not has_word_boundaries(changed)
    assert cot.Vocab(changed).encode("in New York now") == changed.encode("in New York now").ids
