import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import require_download

import mlx_cot as cot
from mlx_cot.generation.word_alignment import PredictedWordAlignment
from mlx_cot.layouts.plans import parse_plan, stack_plan_bins
from mlx_cot.nn.conditioning import PlanJitter, WordEmbeddingConditioner
from mlx_cot.nn.losses import word_advance_loss
from mlx_cot.tokenization.words import list_plan_words, normalize_unicode

WORDS = ["a", "Tea,", '"no!"', "café", "cafe\u0301-au", "привет", "don't", "42", "re-enter", "-", "...", "&", "<EOS>"]
WORDS += ["well—then", "so...no", "[laugh]", "[clears throat]", "(sighs)", "*very*", "*", "你好，世界", "か\u3099"]


@pytest.fixture(scope="module", params=["bytes", "EleutherAI/pythia-70m"])
def vocab(request):
    if request.param != "bytes":
        require_download(request.param, "tokenizer.json")
    return cot.Vocab(request.param)


@given(
    words=st.lists(st.sampled_from(WORDS), max_size=6),
    separator=st.sampled_from([" ", "  ", "\n"]),
    splits_compounds=st.booleans(),
)
def test_word_indices_follow_the_plan_words(vocab, words, separator, splits_compounds):
    text = separator.join(["Oh", *words])
    expected = list_plan_words(text, splits_compounds)
    plan = [{"pitch_bin": 1, "dur_bin": 1, "energy_bin": 1, "dur_frames": 1}] * len(expected)
    rows = [{"prompt": prompt, "plan": plan, "speech_tokens": [0] * len(plan)} for prompt in (text, "x " * 99)]
    batch = cot.FrameDataset(rows, tokenizer=vocab).collate([1, 0])
    ids, indices = (np.array(batch[key][1]) for key in ("input_ids", "word_indices"))
    assert (batch["word_indices"][0] == -1).all()

    tokens_by_word = [keep_alphanumeric(vocab.decode(ids[indices == index])) for index in range(len(expected))]
    if vocab.tokenizer.name == "bytes":
        assert tokens_by_word == list(map(keep_alphanumeric, expected))
    assert "".join(tokens_by_word) == keep_alphanumeric("".join(expected))  # a subword token may span two Han words
    for tokens, word in zip(tokens_by_word, expected, strict=True):
        assert tokens == keep_alphanumeric(word) or word >= "\u3041"


def keep_alphanumeric(word):
    return "".join(filter(str.isalnum, normalize_unicode(word)))


def test_entries_and_frames_get_word_embeddings_unless_word_counts_differ():
    word = {"pitch_bin": 1, "dur_bin": 1, "energy_bin": 1, "dur_frames": 2}
    rows = [{"prompt": "ab ba ab", "plan": [word] * count, "speech_tokens": [0] * 6} for count in (3, 2)]
    data = cot.FrameDataset(rows, tokenizer="bytes", cot_mode="plan")
    batch, layer = data.collate([0, 1]), WordEmbeddingConditioner(8, data.vocab)
    layer.own.weight = mx.eye(8)
    ids = batch["input_ids"]
    vectors = layer.embed_words(batch["word_indices"], mx.random.normal((len(data.vocab), 8))[ids], 3)
    added, (ab, ba, repeated_ab) = np.array(layer(vectors, ids, batch["plan_schedule"], None)), np.array(vectors[0])

    np.testing.assert_allclose(repeated_ab, ab, atol=1e-6)
    assert not np.allclose(ab, ba)
    nonzero_vectors = added[0][added[0].any(axis=1)]
    np.testing.assert_allclose(nonzero_vectors, np.repeat([ab, ba, ab] * 2, [4, 4, 4, 2, 2, 2], axis=0), atol=1e-6)
    assert not added[1].any()
    assert data.count_rows_without_word_indices() == 1


def test_word_advance_label_precedes_the_schedule_change():
    schedule = mx.array([[-1, 0, 0, 1, 2, 2, -1]])
    advance_targets = mx.array([0, 0, 1, 1, 0, 1, 1])[None, :, None] == mx.arange(2)
    loss = word_advance_loss(50 * advance_targets.astype(mx.float32), mx.eye(2), {"plan_schedule": schedule})
    assert (loss.counts.item(), loss.mean().item()) == (4, pytest.approx(0, abs=1e-6))


def test_predicted_alignment_advances_on_probability_or_frame_limit_and_stays_on_last_word():
    schedule = PredictedWordAlignment([5, 1, 5])
    for probability in [0.3, 0.2, 0.2] + [0] * 14 + [1] * 3:
        schedule.update_alignment(probability)
    assert [schedule.get_word_index(frame) for frame in range(21)] == [0] * 3 + [1] * 14 + [2] * 4
    assert [schedule.has_reached_last_word(frames) for frames in (17, 18)] == [False, True]


@settings(max_examples=10)
@given(seed=st.integers(0, 999))
def test_jitter_changes_only_plan_tokens_and_bins_consistently(seed):
    plan = [{"pitch_bin": pitch, "dur_bin": 15, "energy_bin": 0, "dur_frames": 1} for pitch in (None, 0, 7, 15) * 20]
    data = cot.FrameDataset([{"prompt": "a", "plan": plan, "speech_tokens": [0] * 80}], tokenizer="bytes")
    batch = data.collate([0])
    jittered = PlanJitter(data.vocab)(batch, mx.random.key(seed))
    before, after = (np.array(arrays["plan_bins"][0]) for arrays in (batch, jittered))

    np.testing.assert_array_equal(stack_plan_bins(parse_plan(data.vocab, jittered["input_ids"][0])), after)
    np.testing.assert_array_equal(after < 0, before < 0)
    assert 0.1 < np.abs(after - before).mean() < 1
    assert (jittered["input_ids"] != batch["input_ids"]).sum() == (after != before).sum()
    assert jittered["labels"] is batch["labels"]
