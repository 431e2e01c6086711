"""`evaluate` reports which scored rows a model was trained on."""

import re
import shutil
import warnings

import pytest
from runs import run_train

import mlx_cot as cot
from mlx_cot.evaluation import evaluate
from mlx_cot.models.export import export_model
from mlx_cot.models.metadata import METADATA_FILE


@pytest.fixture(autouse=True)
def fake_models(fake_asr, fake_generator):
    fake_generator(lambda request, model: request["text"].split())


def get_overlap(result):
    return [(model["trained_rows"], model["training_record"]) for model in result.to_json()["models"]]


def test_run_export_and_loaded_model_report_training_overlap(tone_run, tone_corpus, tmp_path):
    model = cot.load_model(tone_run)
    training, _ = model.dataset(tone_corpus).split(0.25)
    export_model(tone_run, tmp_path / "export")
    models = [tone_run, tmp_path / "export", model]
    with pytest.warns(cot.DataWarning, match=f"trained on {len(training)} .* 24 rows") as caught:
        assert get_overlap(evaluate(models, tone_corpus, adherence=False)) == [(len(training), "complete")] * 3
    assert sum("was trained on" in str(warning.message) for warning in caught) == 3
    assert {warning.filename for warning in caught if warning.category is cot.DataWarning} == {__file__}
    with warnings.catch_warnings(action="error", category=cot.DataWarning):
        assert get_overlap(evaluate(models, adherence=False)) == [(0, "complete")] * 3
        assert get_overlap(evaluate(model, texts=["ant"], adherence=False)) == [(None, "complete")]


def test_held_out_rows_exclude_those_that_another_model_was_trained_on(tone_run, tone_corpus, tmp_path):
    data = cot.load_model(tone_run).dataset(tone_corpus)
    _, validation = data.split(0.25)
    options = {"model": "tiny", "steps": 1, "compile": False, "batches": {"batch_size": 2}}
    other = cot.Trainer(validation.select([0, 1]), tmp_path / "some", **options).run()
    with pytest.warns(cot.DataWarning, match="2 held-out rows") as caught:
        result = evaluate([tone_run, other], adherence=False)
    assert caught.pop(cot.DataWarning).filename == __file__
    assert (result.available, get_overlap(result)) == (len(validation) - 2, [(0, "complete")] * 2)
    cot.Trainer(data, tmp_path / "all", **options | {"model": other}).run()
    with pytest.raises(cot.DataError) as error:
        evaluate([tone_run, other], adherence=False)
    assert error.value.kind == "trained on"


def test_missing_training_record_reports_unknown_overlap(tone_run, tone_corpus, tmp_path):
    run = shutil.copytree(tone_run, tmp_path / "run", ignore=shutil.ignore_patterns(METADATA_FILE))
    with pytest.warns(cot.DataWarning, match="training record is missing"):
        result = evaluate(run, adherence=False)
    assert get_overlap(result) == [(None, "missing")]
    assert re.search("rows seen in training +unknown", str(result))
    assert run_train(tone_corpus, run, "--resume", "--steps", 3) == 0
    with pytest.warns(cot.DataWarning, match="training record is partial"):
        assert get_overlap(evaluate(run, adherence=False)) == [(0, "partial")]
