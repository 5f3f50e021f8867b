"""Resource management: temporary tables, the cache, threads, interrupts and memory limits."""

import gc
import math
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.backends.duckdb.duckdb_backend import UPLOAD_VIEW
from relcomp.config import get_config, set_config
from relcomp.engine.scratch_database import _preopened_databases, close_preopened_databases
from relcomp.engine.thread_pool import parallel_map
from tests.random_models import to_row_dict


def build_random_table(db, a, b, seed, label_count=12, row_count=400):
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, label_count, (2, row_count))
    return db.distribution(pd.DataFrame({a: codes[0], b: codes[1] + seed}), weight=None)


def force_step_caching():
    costs = get_config().duckdb_costs._replace(statement=0)
    set_config(duckdb_costs=costs, preparation_cost_fraction=math.inf)


def count_cached_steps(db):
    count_sql = "SELECT count(*) FROM duckdb_tables() WHERE table_name LIKE 'relcomp_step%'"
    return db.connection.sql(count_sql).fetchall()[0][0]


def count_tables(db):
    count_sql = (
        f"SELECT count(*) FROM information_schema.tables WHERE table_name <> '{UPLOAD_VIEW}'"
    )
    return db.connection.sql(count_sql).fetchall()[0][0]


def start_python(program, directory, **options):
    root = os.path.dirname(os.path.dirname(rc.__file__))
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(program)],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": root},
        stdout=subprocess.PIPE,
        text=True,
        **options,
    )


def test_collected_distributions_drop_their_tables():
    force_step_caching()
    with rc.connect() as db:
        retained = build_random_table(db, "a", "b", 0)
        counts = []
        for seed in range(1, 40):
            f = (retained >> build_random_table(db, "b", "c", seed)).marginal("c")
            f.to_pandas()
            assert count_cached_steps(db)
            del f
            counts.append(count_tables(db))
        assert max(counts[5:]) <= max(counts[:5])
        del retained
        assert count_tables(db) == 0


def test_cache_entry_count_is_bounded():
    force_step_caching()
    set_config(max_cache_entries=5)
    with rc.connect() as db:
        f = build_random_table(db, "a", "b", 0) >> build_random_table(db, "b", "c", 0)
        expected = to_row_dict(f.given(a=0).marginal("c"))
        for label in range(12):
            f.given(a=label).marginal("c").to_pandas()
        assert count_cached_steps(db) == 5
        assert count_tables(db) <= 2 + 5
        assert to_row_dict(f.given(a=0).marginal("c")) == pytest.approx(expected)


def test_concurrent_queries_match_serial_results():
    f = build_random_table(rc, "a", "b", 0) >> build_random_table(rc, "b", "c", 1)
    with ThreadPoolExecutor(6) as pool:
        concurrent_results = list(
            pool.map(lambda a: to_row_dict(f.given(a=a % 12).marginal("c")), range(48))
        )
    for a, actual in enumerate(concurrent_results):
        assert actual == pytest.approx(to_row_dict(f.given(a=a % 12).marginal("c")))


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_sigint_cancels_query_and_model_stays_usable(tmp_path):
    program = """
        import logging, shutil, signal, numpy as np, pandas as pd, relcomp as rc
        signal.signal(signal.SIGINT, signal.default_int_handler)
        n = np.arange(300_000)
        f, g = (rc.distribution(pd.DataFrame({"k": n % 2, v: n}), weight=None) for v in "ab")
        model = f >> g
        model.validate()
        class ExportNotifier(logging.Handler):
            def emit(self, record):
                if "AS c0" in record.getMessage():
                    print("running", flush=True)
        logging.getLogger("relcomp").addHandler(ExportNotifier())
        logging.getLogger("relcomp").setLevel("DEBUG")
        shutil.disk_usage = lambda path: type("Disk", (), {"free": 1e15})
        try:
            model.to_parquet("joint.parquet")
        except KeyboardInterrupt:
            print(round(model.probability(k=1), 6))
    """
    with start_python(program, tmp_path) as child:
        try:
            assert child.stdout.readline() == "running\n"
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(0.3)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30)[0] == "0.5\n"
        finally:
            child.kill()
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX resource limits")
def test_failed_export_preserves_existing_file(tmp_path):
    (tmp_path / "out.csv").write_text("old")
    program = """
        import resource, numpy as np, pandas as pd, relcomp as rc
        f = rc.distribution(pd.DataFrame({"a": np.arange(100_000)}), weight=None)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        try:
            f.to_csv("out.csv")
        except rc.TooLargeError as error:
            print(error)
    """
    assert "Out of disk space" in start_python(program, tmp_path).communicate()[0]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_out_of_memory_raises_without_spilling_to_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (
        rc.connect(memory_limit="2MB") as db,
        pytest.raises(rc.TooLargeError, match="memory_limit"),
    ):
        build_random_table(db, "a", "b", 0, 3000, 500_000).marginal("a").to_pandas()
    assert not list(tmp_path.iterdir())


def test_interrupted_upload_raises_keyboard_interrupt(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    f = rc.distribution(pd.DataFrame({"a": [1, 2], "p": [1, 3]}))
    monkeypatch.setattr(
        "relcomp.backends.duckdb.duckdb_backend._UploadBuffer.__arrow_c_stream__", raise_interrupt
    )
    with pytest.raises(KeyboardInterrupt):
        f.probability(a=2)
    monkeypatch.undo()
    assert f.probability(a=2) == 0.75


def test_parallel_map_propagates_numpy_errstate():
    @np.errstate(all="raise")
    def compute_squares(values):
        return list(parallel_map(np.square, values, threads=2))

    initial_errstate = np.geterr()
    assert compute_squares([2.0, 3.0]) == [4, 9]
    with pytest.raises(FloatingPointError):
        compute_squares([2.0, 1e-200])
    assert np.geterr() == initial_errstate


def test_scratch_database_opens_on_first_statement():
    rc.connect().close()  # The first database of a process opens at once, to find the memory.
    with rc.connect() as db:
        table = db.distribution(pd.DataFrame({"a": [1, 2], "p": [1, 3]}))
        assert db._engine.backend._connection is None
    with pytest.raises(rc.RelcompError, match="closed"):
        table.entropy()
    assert db._engine.backend._connection is None


@pytest.mark.parametrize("action", ["query", "save", "set"])
def test_next_database_inherits_nothing(action):
    close_preopened_databases()
    with rc.connect() as db:
        table = build_random_table(db, "a", "b", 0)
        table.entropy()
        if action == "save":
            db.save("model", table)
        elif action == "set":
            db.connection.execute("CREATE TABLE notes (x INT); SET GLOBAL default_order = 'DESC'")
    assert len(_preopened_databases) == (action == "query")
    with rc.connect() as db:
        assert count_tables(db) == 0
        assert db.connection.sql("FROM range(2) ORDER BY 1").fetchall() == [(0,), (1,)]


def test_connection_outlives_collected_database():
    connection = rc.connect().connection
    gc.collect()
    assert connection.sql("SELECT 1").fetchall() == [(1,)]
