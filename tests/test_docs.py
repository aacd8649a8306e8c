"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import torch

import robustkernels as rk
from robustkernels.cli import make_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M)
    return [text for marked, text in fenced if marked == language]


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    if any("import lightning" in block for block in blocks(page, "python")):
        pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    # What a reader is taken to have already.
    x, y = torch.rand(4, 1, 8, 8), torch.arange(4)
    models = {name: rk.models.SmallCNN((1, 8, 8)) for name in ("model", "teacher")}
    given = dict(rk=rk, torch=torch, x=x, y=y, loader=[(x, y)]) | models
    exec("\n".join(blocks(page, "python")), given)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_those_flags(page):
    text = "".join(blocks(page, "")).replace("\\\n", " ")
    for words in re.findall(r"(?:^|-m )robustkernels (.*)", text, re.M):
        assert make_parser().parse_args(shlex.split(words, comments=True)).run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"(?<!&)\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_fused_op_is_quoted_from_its_source():
    page = (ROOT / "docs/extending.md").read_text()
    quotes = re.findall(r"```(?:py|cpp)\n +(?:#|//) (\S+)\n(.*?)```", page, re.S)
    assert len(quotes) == 5
    for path, code in quotes:
        assert " ".join(code.split()) in " ".join((ROOT / path).read_text().split())
