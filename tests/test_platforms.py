"""Windows and macOS behaviour, simulated on any platform."""

import io
import os
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest

import relcomp as rc
from relcomp.cli import main

FILES = {
    "homes.csv": "home,town\n1,Plzeň\n2,Brno\n",
    "towns.csv": "town,count\nPlzeň,4\nBrno,6\n",
    "people.csv": "home,town\n1,Plzeň\n2,Brno\n",
}
SYNTHESIZE_ARGUMENTS = ["synthesize", "homes.csv", "towns.csv", "--on", "home"]


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text, encoding="utf-8")


@pytest.fixture
def windows_file_locking(monkeypatch):
    """Simulate Windows, where an open file can be neither replaced nor removed."""

    def wrap_operation(operation):
        def run_unless_open(*paths, dir_fd=None):
            open_file_stats = [os.stat(file.path) for file in psutil.Process().open_files()]
            for path in paths:
                if dir_fd is not None or os.path.exists(path):
                    path_stat = os.stat(path, dir_fd=dir_fd)
                    if any(os.path.samestat(path_stat, open_stat) for open_stat in open_file_stats):
                        raise PermissionError(13, "Access is denied", paths[0], None, paths[-1])
            return operation(*paths, **{} if dir_fd is None else {"dir_fd": dir_fd})

        return run_unless_open

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, wrap_operation(getattr(os, name)))


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_export_replaces_previously_read_file(windows_file_locking, name):
    f = rc.distribution("towns.csv", weight="count")
    for _ in range(2):
        (f.to_csv if name.endswith("csv") else f.to_parquet)(name)
        f = rc.distribution(name)
    assert f.probability(town="Brno") == pytest.approx(0.6)
    assert sorted(os.listdir()) == sorted([*FILES, name])


def test_new_database_is_closed_before_rename(windows_file_locking):
    assert main(["compose", "towns.csv", "--weight", "count", "--output", "m.duckdb"]) == 0
    assert sorted(os.listdir()) == sorted([*FILES, "m.duckdb"])


def test_export_preserves_locked_file(windows_file_locking):
    f = rc.distribution("towns.csv", weight="count")
    with open("homes.csv", "rb"), pytest.raises(rc.InputError, match="has it open, close it"):
        f.to_csv("homes.csv")
    assert Path("homes.csv").read_text(encoding="utf-8") == FILES["homes.csv"]


def test_piped_output_uses_utf8_and_lf(monkeypatch):
    pipe = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(pipe, "cp1252", newline="\r\n"))
    Path("rivers.csv").write_text("řeka\nMže\n", encoding="utf-8")
    assert main(["compose", "rivers.csv", "--records", "--sql"]) == 0
    assert '"řeka"' in pipe.getvalue().decode()
    assert b"\r" not in pipe.getvalue()


def test_cli_rejects_output_aliasing_input(capsys):
    if not os.path.exists("Towns.csv"):
        os.link("towns.csv", "Towns.csv")
    assert main(["compose", "towns.csv", "--weight", "count", "--output", "Towns.csv"]) == 2
    assert "overwrite" in capsys.readouterr().err


def test_cli_rejects_outputs_differing_only_by_case(capsys):
    outputs = ["--output", "out.csv", "--persons-output", "OUT.csv"]
    assert main([*SYNTHESIZE_ARGUMENTS, "--persons", "people.csv", *outputs]) == 2
    assert "name one file" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        "reweight homes.csv towns.csv --members {} --output",
        "reweight homes.csv towns.csv --members towns.csv:{} --output",
        "synthesize homes.csv towns.csv --persons {} --persons-output",
    ],
)
def test_cli_accepts_drive_letter_paths(command, capsys):
    people = Path("people.csv").resolve()
    if not people.drive:
        Path("D:").mkdir()
        people = people.rename("D:/people.csv")
    arguments = [argument.format(people) for argument in command.split()]
    assert main([*arguments, "out.csv", "--on", "home"]) == 0
    assert len(pd.read_csv("out.csv"))
    assert main([*arguments, str(people), "--on", "home"]) == 2
    assert "overwrite" in capsys.readouterr().err


def test_path_aliases_open_same_database():
    with rc.connect("m.duckdb") as first:
        if not os.path.exists("M.duckdb"):
            os.symlink("m.duckdb", "M.duckdb")
        with rc.connect("M.duckdb") as second:
            second.save("m", second.distribution("towns.csv", weight="count"))
            assert first.models() == ["m"]
