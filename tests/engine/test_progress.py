import time

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.config import set_config
from relcomp.engine import progress
from tests.random_models import load_binary


def run_slow_operations():
    with rc.connect() as db:
        n = np.arange(60_000)
        db.distribution(pd.DataFrame({"a": n, "b": n}), weight=None)
        db.connection.create_function("delay", lambda x: time.sleep(0.5) or x, ["BIGINT"], "BIGINT")
        with db._engine.lock_backend() as backend, backend.expect_long_queries():
            assert backend.execute("SELECT sum(delay(range)) FROM range(1)") == [(0,)]
    joint = load_binary("ABC", 1, 2, 3, 4, 5, 6, 7, 9)
    rc.fit_margins([joint.marginal(*pair) for pair in ("AB", "BC", "AC")])


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_bar_requires_terminal(is_terminal, capfd, monkeypatch):
    set_config(progress_delay_seconds=0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    run_slow_operations()
    out, err = capfd.readouterr()
    assert not out
    assert [word in err for word in ("Loading", "Running a query", "sweep")] == [is_terminal] * 3
    assert is_terminal or not err


def test_progress_bar_refreshes_without_updates(capfd, monkeypatch):
    set_config(progress_delay_seconds=0.01, progress_refresh_seconds=0.01)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    stderr_text, deadline = "", time.monotonic() + 30
    with progress.show_progress("Waiting", 3, "steps"):
        while "Waiting" not in stderr_text and time.monotonic() < deadline:
            time.sleep(0.02)
            stderr_text += capfd.readouterr().err
    assert "Waiting: 0 of 3 steps" in stderr_text


def test_nested_query_advances_its_step(monkeypatch):
    monkeypatch.setattr(progress, "is_progress_enabled", lambda: True)
    with progress.show_progress("Loading", 4) as outer:
        with outer.track_step(1):
            pass
        with outer.track_step(2), progress.show_progress("Running a query", 100) as inner:
            inner.advance_to(25)
            assert outer._bar.n == 1.5
        assert outer._bar.n == 3
