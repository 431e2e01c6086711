"""Every Python example in the manual and in the docstrings runs. evaluation/test_doc_examples.py runs `py` blocks."""

import dataclasses
import doctest
import re

import pytest
from support import ROOT, require_module

from mlx_cot.batching.options import BatchOptions
from mlx_cot.layouts.options import DialogueOptions, FlatOptions, FrameOptions

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOCTEST_MODULES = sorted(
    path for path in (ROOT / "mlx_cot").rglob("*.py") if ">>> " in path.read_text(encoding="utf-8")
)


def run_doctest(text, name, namespace):
    test = doctest.DocTestParser().get_doctest(text, namespace, name, None, 0)
    assert not doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test, clear_globs=False).failed
    namespace.update(test.globs)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(encoding="utf-8"), {}
    for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for language, code in re.findall(r"^```(python|pycon)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        try:
            if language == "pycon":
                run_doctest(code, page.name, namespace)
            else:
                exec(compile(code, page.name, "exec"), namespace)
        except ImportError as error:
            require_module((error.__cause__ or error).name)
            raise


@pytest.mark.parametrize("path", DOCTEST_MODULES, ids=lambda path: path.name)
def test_docstring_examples_run(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    if name == "mlx_cot.text":
        require_module("pypinyin")
    failed, attempted = doctest.testmod(require_module(name))
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize("options", [FlatOptions, FrameOptions, DialogueOptions, BatchOptions])
def test_every_option_is_in_the_manual(options):
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [field.name for field in dataclasses.fields(options) if f"`{field.name}`" not in manual] == []
