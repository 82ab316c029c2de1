"""Runs each page's `python` and `sh` blocks in order. `console` blocks need a network, a GPU or minutes."""

import inspect
import itertools
import re
import shlex
import shutil

import pandas as pd
import pytest
import torch
from helpers import ROOT, write_images
from transformers import PreTrainedConfig

import kanzoo
from kanzoo.bases import registry
from kanzoo.cli.main import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SHORT_RUN_FLAGS = ["--train.steps=2", "--train.batch_size=2", "--train.accumulation=1"]


def run_command(line):
    words = shlex.split(re.sub(r"accelerate launch train/(\w+).py", r"kanzoo train \1", line), comments=True)
    assert words[0] == "kanzoo"
    is_training = words[1] in ("train", "compare") and "--dry-run" not in words
    main([*words[1:], *SHORT_RUN_FLAGS] if is_training else words[1:])


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
@pytest.mark.slow
def test_page_examples_run(page, story_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))
    for name in ("book.txt", "other-book.txt"):
        shutil.copy(story_file, name)
    write_images(tmp_path / "photos", ["cat", "dog"], 6)
    rows = (f"{day:%Y-%m-%d},{day.weekday()},{day.day}\n" for day in pd.date_range("2020-01-01", periods=400))
    (tmp_path / "sales.csv").write_text("date,north,south\n" + "".join(rows))
    kinds = zip(range(40, 100), itertools.cycle([("house", 50), ("flat", 0), ("flat", 0)]))
    rows = (f"{area},{kind},{area**1.2 + premium:.1f}\n" for area, (kind, premium) in kinds)
    (tmp_path / "homes.csv").write_text("area,kind,price\n" + "".join(rows))
    torch.save({"cheby_coeffs": torch.randn(2, 1, 5)}, "chebykan.pt")
    namespace = {"__name__": "example"}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(code, namespace)
        elif language == "yaml":
            (tmp_path / "mine.yaml").write_text(code)
        else:
            for line in code.replace("\\\n", "").splitlines():
                run_command(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], (path, anchor)


PUBLIC_OBJECTS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (kanzoo, kanzoo.science, kanzoo.science.pde)
    for name in module.__all__
    if callable(getattr(module, name))
}


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_docstring_describes_arguments_and_result(name):
    public_object = PUBLIC_OBJECTS[name]
    docstring = public_object.__doc__
    assert docstring
    if inspect.isclass(public_object) and issubclass(public_object, Exception):
        return
    signature = inspect.signature(public_object)
    parameter_names = list(signature.parameters)
    if inspect.isclass(public_object) and issubclass(public_object, PreTrainedConfig):
        # Inherited fields are documented by transformers.
        parameter_names = [field for field in inspect.get_annotations(public_object) if field in parameter_names]
    described_names = re.findall(r"^\s+\**(\w+):", docstring, re.MULTILINE)
    assert [parameter for parameter in parameter_names if parameter not in described_names] == []
    if inspect.isfunction(public_object) and signature.return_annotation is not None:
        assert "Returns:" in docstring


def test_bases_page_lists_every_basis():
    text = (ROOT / "docs" / "bases.md").read_text()
    assert not [name for name in kanzoo.list_bases() if f"| `{name}` |" not in text]
