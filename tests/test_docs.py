"""The manual's examples run, and print what the manual shows.

RELCOMP_UPDATE_DOCS=1 writes what they print into the pages instead.
"""

import inspect
import io
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib as mpl
import pandas as pd
import pytest

import relcomp as rc
from relcomp.cli import main

mpl.use("Agg")
pytestmark = pytest.mark.default_strategy
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
UPDATE = os.environ.get("RELCOMP_UPDATE_DOCS") == "1"
EXAMPLE_PATTERN = re.compile(
    r"^(?P<block>```(?P<language>\w*)\n(?P<code>.*?)^```\n)(?:\n```text\n(?P<shown>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)
# Blocks that are only shown. test_duckdb_clients.py runs the SQL in a DuckDB client.
UNEXECUTED_LANGUAGES = {"", "csv", "mermaid", "sql"}
# Errors are listed together, and a control is only passed on.
DOCUMENTED_CLASSES = [
    name for name in rc.__all__ if re.fullmatch(r"(?!Control$)[A-Z]\w+(?<!Error)", name)
]


def tokenize_output(text, parse_number=float):
    parts = re.split(r"(\d+\.\d+(?:e-\d+)?)", text)
    return [
        x for i, part in enumerate(parts) for x in ([parse_number(part)] if i % 2 else part.split())
    ]


def approximate_number(number):
    """Allow for rounding error, which depends on the order of summation."""
    return pytest.approx(float(number), rel=1e-9, abs=1e-12)


def run_python(code, namespace):
    if '__name__ == "__main__"' in code:
        # Worker processes import a script's functions from its file.
        Path("script.py").write_text(code, encoding="utf-8")
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        subprocess.run([sys.executable, "script.py"], check=True, env=environment)
    else:
        exec(compile(code, "example", "exec"), namespace)


def run_commands(code):
    for line in code.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line)
        assert program == "relcomp", f"Only relcomp's commands can be run: {line}"
        assert main(arguments) == 0, line


def check_page(page, namespace, capfd):
    """Run the page's Python and its relcomp commands, in the current directory."""
    shutil.copytree(ROOT / "examples", "examples")

    def run_example(example):
        language, code, expected = example.group("language", "code", "shown")
        if language == "python":
            run_python(code, namespace)
        elif language == "sh":
            run_commands(code)
        else:
            assert language in UNEXECUTED_LANGUAGES, f"Nothing checks this block:\n{example[0]}"
            assert expected is None, f"Nothing checks this output:\n{example[0]}"
        actual = capfd.readouterr().out
        # An update must not erase the output of an example that no longer raises its error.
        if not (UPDATE and actual):
            assert tokenize_output(actual) == tokenize_output(expected or "", approximate_number), (
                code
            )
        lines = "".join(f"{line.rstrip()}\n" for line in actual.splitlines())
        return example["block"] + (lines and f"\n```text\n{lines}```\n")

    text = page.read_text(encoding="utf-8")
    assert not re.search("```|~~~", EXAMPLE_PATTERN.sub("", text)), (
        "A block is indented or not closed."
    )
    text = EXAMPLE_PATTERN.sub(run_example, text)
    if UPDATE:
        page.write_text(text, encoding="utf-8")


def read_prose(page):
    return EXAMPLE_PATTERN.sub("", page.read_text(encoding="utf-8"))


def find_anchors(page):
    """Return the anchors that GitHub generates for a page's headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(page):
    def is_resolvable(link):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        return target.exists() and (not anchor or anchor in find_anchors(target))

    return [
        link
        for link in re.findall(r"\]\((?!https?:)(.+?)\)", read_prose(page))
        if not is_resolvable(link)
    ]


@pytest.mark.parametrize("page", [p for p in PAGES if p.stem != "spark"], ids=lambda p: p.stem)
def test_examples_print_documented_output(page, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    # Table names count from 1 in a new database, as they do for a reader.
    monkeypatch.setattr("relcomp.api.database._default_databases", {})
    check_page(page, {}, capfd)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("```python\nprint(1)\n```\n\n```text\n2\n```\n", id="other output"),
        pytest.param("```python\npass\n```\n\n```text\n1\n```\n", id="nothing printed"),
        pytest.param("```python\nprint(1)\n```\n", id="nothing shown"),
        pytest.param(
            "```python\nprint(2.0e-10)\n```\n\n```text\n1.0e-10\n```\n", id="small number"
        ),
        pytest.param("```python\npass\n```\n\nIt prints:\n\n```text\n1\n```\n", id="stray output"),
        pytest.param("```\nprint(1)\n```\n\n```text\n2\n```\n", id="no language"),
        pytest.param("```py\n1 / 0\n```\n", id="unknown language"),
        pytest.param("- Item\n  ```python\n  1 / 0\n  ```\n", id="indented"),
        pytest.param("```sh\nrelcomp query none.bif --given 'a>=1'\n```\n", id="failing command"),
        pytest.param("```sh\nrelcmop macros\n```\n", id="another program"),
    ],
)
def test_check_page_rejects_invalid_page(text, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(globals(), "UPDATE", False)
    page = tmp_path / "page.md"
    page.write_text(text)
    with pytest.raises(AssertionError):
        check_page(page, {}, capfd)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_links_and_anchors_resolve(page):
    assert find_broken_links(page) == []


def test_find_broken_links_reports_missing_targets(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# The `top`, first\n```python\n# comment\n```\n"
        "[1](#the-top-first) [2](a.md#the-top-first) [3](#comment) [4](a.md#top) [5](b.md)\n"
    )
    assert find_broken_links(page) == ["#comment", "a.md#top", "b.md"]


def test_readme_lists_every_page():
    index = read_prose(ROOT / "README.md").partition("\n## Manual\n")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in index] == []


def test_readme_tables_match_first_command(monkeypatch, capfd):
    readme = PAGES[0].read_text(encoding="utf-8")
    titles, _, *lines = EXAMPLE_PATTERN.search(readme)["code"].splitlines()
    starts = [title.start() for title in re.finditer(r"\S+( \S+)*", titles)]
    *inputs, result = (
        pd.read_csv(io.StringIO("\n".join(line[start:end] for line in lines)), sep=r"\s+")
        for start, end in itertools.pairwise([*starts, None])
    )
    command = re.search(r"^python3 -m venv.*/relcomp (.*)", readme, re.MULTILINE)[1].split()
    monkeypatch.chdir(ROOT)
    for documented, file in zip(inputs, command[1:3], strict=True):
        pd.testing.assert_frame_equal(documented, pd.read_csv(file))
    assert main(command) == 0
    actual = pd.read_csv(io.StringIO(capfd.readouterr().out))
    pd.testing.assert_frame_equal(result, actual, check_dtype=False)


def find_reference_spans(section=None):
    """Return the code spans of the reference, or of its `section` about one class."""
    text = read_prose(ROOT / "docs/reference.md")
    if section:
        text = text.partition(f"\n## `{section}`\n")[2].partition("\n## ")[0]
    return re.findall("`([^`]+)`", text)


def iter_undocumented(members, spans):
    """Yield the members that no span names, or whose documented parameters differ."""
    signatures = dict(
        re.match(r"(?:\w+\.)?(\w*)(.*)", span).groups() for span in sorted(spans, key=len)
    )
    for name, member in members:
        if name not in signatures:
            yield name
        elif (inspect.isfunction(member) or inspect.ismethod(member)) and signatures[name] != "(…)":
            parameters = [p for p in inspect.signature(member).parameters if p != "self"]
            if re.findall(r"(?:\(|, )\**(\w+)", signatures[name]) != parameters:
                yield f"{name}({', '.join(parameters)})"


def test_reference_lists_every_public_name():
    spans = [span for span in find_reference_spans() if span.startswith("rc.") or span[0].isupper()]
    assert list(iter_undocumented(((name, getattr(rc, name)) for name in rc.__all__), spans)) == []


@pytest.mark.parametrize("name", DOCUMENTED_CLASSES)
def test_reference_lists_every_public_member(name):
    cls = getattr(rc, name)
    inherited = dir(rc.Table) if rc.Table in cls.__mro__[1:] else []
    members = [m for m in inspect.getmembers(cls) if m[0][0] != "_" and m[0] not in inherited]
    assert list(iter_undocumented(members, find_reference_spans(name))) == []


def test_generated_query_is_current():
    with rc.connect() as db:
        files = (ROOT / "examples" / f"{name}.csv" for name in ("census", "survey"))
        model = rc.compose(*(db.distribution(file, weight="people") for file in files))
        query = model.marginal("region", "job").sql(sort=True)
    path = ROOT / "sql/generated.sql"
    comments = re.match(r"(--.*\n)*", path.read_text())[0]
    if UPDATE:
        path.write_text(f"{comments}{query};\n")
    assert path.read_text() == f"{comments}{query};\n"


def test_every_public_signature_can_be_inspected():
    """`inspect.signature` evaluates annotations, so a name for type checkers must be quoted."""
    public = [getattr(rc, name) for name in rc.__all__]
    classes = [cls for cls in public if inspect.isclass(cls) and not issubclass(cls, Exception)]
    methods = [m for cls in classes for _, m in inspect.getmembers(cls, inspect.isfunction)]
    failures = []
    for function in [*filter(inspect.isfunction, public), *classes, *methods]:
        if not function.__name__.startswith("_"):
            try:
                inspect.signature(function)
            except NameError as error:
                failures.append(f"{function.__qualname__}: {error}")
    assert failures == []
