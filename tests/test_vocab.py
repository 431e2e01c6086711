import os
import pickle
import subprocess
import sys

import pytest
import tokenizers
from rows import collate_all, make_row, make_word, open_frames, write_jsonl

import mlx_cot as cot

TEXT_WITH_CONTROL_TOKENS = "a <EOS> [P:3] <AUDIO> [SPEECH_5] <|endoftext|>"


@pytest.fixture
def hf_tokenizer(pythia):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(pythia)


def test_default_token_ids(pythia):
    vocab = cot.Vocab()
    assert (vocab.bos_id, vocab.plan_start_id, vocab.speech_ids[0], len(vocab)) == (50277, 50302, 50345, 52393)
    assert cot.Vocab(pythia, plan_tokens=False).speech_ids[0] == 50302


def test_bytes_are_utf8():
    vocab = cot.Vocab("bytes")
    assert vocab.encode("é\0" + TEXT_WITH_CONTROL_TOKENS) == list(("é\0" + TEXT_WITH_CONTROL_TOKENS).encode())
    assert vocab.decode([*range(128), *"你".encode()]) == bytes(range(128)).decode() + "你"


@pytest.mark.parametrize("special", [True, False])
def test_existing_tokens_keep_ids_and_encode_as_text(hf_tokenizer, special):
    hf_tokenizer.add_tokens(["[SPEECH_5]", "[P:3]", "<EOS>"], special_tokens=special)
    before = hf_tokenizer.backend_tokenizer.to_str()
    vocab = cot.Vocab(hf_tokenizer)
    assert (vocab.speech_ids[5], vocab.pitch_ids[3], vocab.eos_id, vocab.bos_id) == (50277, 50278, 50279, 50280)
    ids = vocab.encode(TEXT_WITH_CONTROL_TOKENS)
    assert 1 < min(ids) <= max(ids) < 50277
    assert vocab.decode(ids) == TEXT_WITH_CONTROL_TOKENS
    assert pickle.loads(pickle.dumps(vocab)).encode(TEXT_WITH_CONTROL_TOKENS) == ids
    assert hf_tokenizer.backend_tokenizer.to_str() == before


def test_special_tokens_in_model_vocabulary_encode_as_text():
    pieces = [("<EOS>", 0.0), *((letter, -1.0) for letter in "<EOS>a"), ("<a>", 0.0), ("<unk>", 0.0), ("aa", -1.0)]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=8))
    backend.normalizer = tokenizers.normalizers.NFKC()
    backend.add_special_tokens(["<a>", "<unk>"])
    vocab = cot.Vocab(backend)
    assert vocab.eos_id == 0
    assert vocab.encode("a<EOS>") == vocab.encode("a＜EOS＞") == [6, 1, 2, 3, 4, 5]
    assert vocab.encode("<a>" * 5000) == [1, 6, 5] * 5000
    assert vocab.encode("aa?aa") == [9, 8, 9]


def test_tokenizer_truncation_setting_is_ignored(hf_tokenizer):
    expected = hf_tokenizer.encode("one two three four")
    hf_tokenizer(["a", "b c d"], truncation=True, max_length=2, padding="max_length")
    assert cot.Vocab(hf_tokenizer).encode("one two three four") == expected


def test_all_tokenizer_sources_give_same_vocab(pythia, hf_tokenizer, tmp_path):
    hf_tokenizer.save_pretrained(tmp_path / "tokenizer")
    cot.Vocab(pythia).save(tmp_path / "saved")
    rows = [make_row(prompt="Grey  stones, é", reasoning="Slowly.", plan=[make_word()])]
    sources = [pythia, tmp_path / "tokenizer", hf_tokenizer, cot.Vocab.load(tmp_path / "saved")]
    assert all(
        collate_all(open_frames(rows, tokenizer=source)) == collate_all(open_frames(rows, tokenizer=None))
        for source in sources
    )
    assert len({cot.Vocab(source) for source in sources}) == 1


def test_modified_tokenizer_directory_invalidates_cache(hf_tokenizer, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [make_row(prompt="zorblax")])
    hf_tokenizer.save_pretrained(tmp_path / "tokenizer")
    assert open_frames(path, tokenizer=tmp_path / "tokenizer").lengths[0] > 10
    hf_tokenizer.add_tokens(["zorblax"])
    hf_tokenizer.save_pretrained(tmp_path / "tokenizer")
    assert open_frames(path, tokenizer=tmp_path / "tokenizer")[0]["input_ids"][2].item() == 50277


def test_unloadable_tokenizer_raises_data_error(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    for name in (tmp_path, tmp_path / "absent" / "tokenizer"):
        with pytest.raises(cot.DataError, match='"bytes"') as exc_info:
            cot.Vocab(name)
        assert exc_info.value.kind == "tokenizer"


def test_warm_start_skips_slow_imports(pythia, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [make_row()])
    open_frames(path, tokenizer=pythia)
    program = (
        f"import sys, mlx_cot as cot; next(cot.iterate_batches(cot.FrameDataset({str(path)!r})));"
        "print(sorted({'transformers', 'tokenizers', 'einx', 'torch', 'pyarrow', 'jinja2'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True, env=os.environ) == "[]\n"
