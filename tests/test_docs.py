"""Every Python block of the manual runs, and every link leads somewhere."""

import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import nmlr
from tests.support import data, loss, start

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run_blocks(page):
    names = {"jax": jax, "jnp": jnp, "optax": optax, "nmlr": nmlr, "loss": loss, "params": start()}
    names |= {"grads": jax.grad(loss)(start()), "batch": data(), "heldout": data(1)}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), names)
    return names


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if blocks(page)], ids=lambda p: p.name)
def test_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert jnp.all(nmlr.info(run_blocks(page)["state"]).scale > 0)


def test_the_readme_example_trains():
    assert loss(run_blocks(PAGES[0])["params"], data(1)) < 0.01


def test_quickstart():
    assert nmlr.info(runpy.run_path(str(ROOT / "examples/quickstart.py"))["state"]).done


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
