"""Each page's ```python blocks run in order, as one program in an empty folder. A ```py block is a fragment."""

import re

import pytest

from tests.benchmarks import chart
from tests.checkout import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def program(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(program(page), encoding="utf-8")
    python(script, cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path / "cache"))


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"


def test_the_chart_shows_the_pages_figures():
    assert chart.CHART.read_text(encoding="utf-8") == chart.draw()


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_architecture_page_maps_every_package_and_names_only_what_exists():
    named = set(re.findall(r"`([\w./]+)`", (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")))
    package, extension = ROOT / "dagserve", ROOT / "dagserve_ext"
    packages = {f"{path.parent.relative_to(package)}/" for path in package.glob("*/**/__init__.py")}
    assert packages <= {name.removeprefix("dagserve/") for name in named}
    paths = [name for name in named if name.endswith(("/", ".py", ".pyx"))]
    assert [path for path in paths if not any((base / path).exists() for base in (ROOT, package, extension))] == []
