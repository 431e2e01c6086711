"""Training skips rows whose plan does not match the prompt."""

import json

import pytest
from rows import make_row, make_word, open_frames, write_jsonl
from runs import QUICK, assert_same_losses, run_train
from support import require_module

import mlx_cot as cot
from mlx_cot.corpus.plan_matching import MISMATCH_KIND

ROWS = [
    make_row(frames=4 + index, prompt=f"Row {index}", plan=[make_word(word="Row"), make_word(word=str(index))])
    for index in range(5)
]
EDITED_ROW = ROWS[0] | {"prompt": "Line 0"}


@pytest.fixture(autouse=True)
def require_train_extra():
    require_module("mlx_lm")


def test_losses_equal_those_without_the_edited_row(tmp_path, capsys):
    flags = (*QUICK, "--codec", "mimi", "--steps", 2)
    assert run_train(write_jsonl(tmp_path / "clean.jsonl", ROWS[1:]), tmp_path / "clean", *flags) == 0
    path = write_jsonl(tmp_path / "edited.jsonl", [*ROWS[1:3], EDITED_ROW, *ROWS[3:]])
    assert run_train(path, tmp_path / "edited", *flags) == 0
    assert f"{path}, line 3, plan" in capsys.readouterr().err
    assert_same_losses(tmp_path / "clean", tmp_path / "edited")
    assert run_train(path, tmp_path / "edited", "--resume", "--steps", 3) == 0
    state = json.loads((tmp_path / "edited/checkpoint-000003/state.json").read_text())
    assert state["iterator"]["data"]["rows"] == 4


@pytest.mark.parametrize(("validation_rows", "expected_count"), [([EDITED_ROW, ROWS[1]], 1), ([EDITED_ROW], 0)])
def test_validation_rows_are_filtered_too(tmp_path, validation_rows, expected_count):
    with pytest.warns(cot.DataWarning, match="validation rows"):
        trainer = cot.Trainer(
            open_frames(ROWS[2:]), tmp_path / "run", model="tiny", validation=open_frames(validation_rows)
        )
    assert len(trainer.validation or ()) == expected_count


def test_corpus_of_only_mismatched_plans_is_an_error(tmp_path):
    with pytest.raises(cot.DataError) as caught:
        cot.Trainer(open_frames([EDITED_ROW]), tmp_path / "run", model="tiny")
    assert (caught.value.kind, caught.value.line) == (MISMATCH_KIND, 1)
