"""The examples in the docstrings, the README and the manual run, and print what they show."""

import doctest
import re
from pathlib import Path

import pytest

import cupyloss
from tests.optional import library

ROOT = Path(__file__).parent.parent
README, DOCS = ROOT / "README.md", ROOT / "docs"


def blocks(page, language):
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def session(page):
    return "\n".join(blocks(page, "pycon"))


def run_examples(text, name, names=None):
    """Run the doctests in `text`, and return the names that they define."""
    test = doctest.DocTestParser().get_doctest(text, names or {}, name, None, 0)
    report = []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(
        test, out=report.append, clear_globs=False
    )
    assert attempted, f"{name} has no examples"
    assert not failed, "".join(report)
    return test.globs


def run_recipes(page, module):
    """Run a page's programs in order, and check what the sessions between them show."""
    names = {}
    for language, code in blocks(DOCS / page, "(python|pycon)"):
        code = code.replace("import cupy as xp", f"import {module} as xp")
        if language == "python":
            exec(code, names)
        else:
            names |= run_examples(code, page, names)


PAGES = [page for page in (README, *sorted(DOCS.glob("*.md"))) if "cupy as xp" in session(page)]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
RECIPES = {
    "recipes.md": ["scipy", "sklearn"],
    "boosting.md": ["xgboost", "lightgbm", "matplotlib"],
    "pytorch.md": ["torch"],
    "language_models.md": ["torch"],
    "speech.md": ["torch"],
    "jax.md": ["optax"],
    "transformers.md": ["transformers", "accelerate"],
    "trl.md": ["trl"],
}


@pytest.mark.parametrize("operator", cupyloss.__all__)
def test_docstring_examples(operator):
    run_examples(getattr(cupyloss, operator).__doc__, operator)


@every_page
def test_examples_on_numpy(page):
    run_examples(session(page).replace("import cupy as xp", "import numpy as xp"), page.name)


@every_page
@pytest.mark.gpu
def test_examples_on_the_gpu(page, gpu):
    run_examples(session(page), page.name)


@pytest.mark.parametrize("page", RECIPES)
def test_recipes(page, tmp_path, monkeypatch):
    for name in RECIPES[page]:
        library(name)
    if "trl" in RECIPES[page]:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.chdir(tmp_path)
    run_recipes(page, "numpy")


@pytest.mark.gpu
def test_recipes_on_the_gpu(gpu):
    library("sklearn")
    run_recipes("recipes.md", "cupy")


@pytest.mark.gpu
def test_the_example_of_a_graph(gpu):
    page = DOCS / "execution.md"
    names = run_examples(session(page), page.name)
    (example,) = blocks(page, "python")
    exec(example, names)
    # The replay saw logits of 1, where the call before the capture saw 0 and gave 0.0433.
    assert float(names["loss"]) == pytest.approx(0.0056645, rel=1e-4)


@pytest.mark.parametrize("operator", cupyloss.__all__)
def test_every_operator_is_listed(operator):
    directive = "autoclass" if operator == "Loss" else "autofunction"
    assert f"{directive}:: {operator}\n" in (DOCS / "reference.md").read_text(encoding="utf-8")
    assert f"`{operator}`" in README.read_text(encoding="utf-8")


def test_the_readme_links_to_every_page_and_to_no_other():
    """Sphinx checks the manual's own links, but never sees the README."""
    linked = set(re.findall(r"\]\(docs/([\w/]+\.(?:md|ipynb))", README.read_text(encoding="utf-8")))
    paths = [*DOCS.iterdir(), *(DOCS / "contributing").iterdir()]
    pages = {str(page.relative_to(DOCS)) for page in paths if page.suffix in (".md", ".ipynb")}
    assert linked == pages - {"index.md"}
