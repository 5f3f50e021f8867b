"""sql/relcomp.sql on a plain DuckDB connection, compared with the oracle."""

import random
import re
from contextlib import nullcontext
from functools import reduce
from itertools import product
from operator import rshift

import duckdb
import pytest

import relcomp as rc
from relcomp.persistence.macro_script import read_macro_script
from relcomp.sql.syntax import quote_identifier
from tests.oracle import UndefinedError
from tests.persistence.helpers import assert_query_matches
from tests.random_models import generate_table, sample_subset

TYPES = {"A": "INTEGER", "B": "VARCHAR", "C": "BIGINT", "D": "VARCHAR", "E": "DOUBLE"}
CALLS = [
    "marginal('{}', ['a'])",
    "compose('{}', 'good')",
    "compose('good', '{}')",
    "compose('{}', 'good', keep := [])",
    "compose(['good', 'good', '{}'], keep := ['a'])",
    "unmatched('{}', 'good')",
    "unmatched('good', '{}')",
    "(SELECT 1 WHERE composable('{}', 'good'))",
    "(SELECT 1 WHERE composable('good', '{}'))",
]
SET_CALLS = ["projection('{}', ['a'])", "natural_join('{}', 'good')", "natural_join('good', '{}')"]


@pytest.fixture(scope="module")
def macro_connection():
    with duckdb.connect() as connection:
        connection.execute(read_macro_script())
        yield connection


@pytest.fixture
def con(macro_connection):
    with macro_connection.cursor() as cursor:
        yield cursor


def create_table(con, name, columns, *rows):
    con.execute(f"CREATE OR REPLACE TEMP TABLE {name} ({columns})")
    con.execute(f"INSERT INTO {name} VALUES {', '.join(rows)}")


def create_denormalized_table(con, rng, name, exact, weight):
    """Store `exact` as counts, with each row split in two and a zero row of unused labels."""
    columns = ", ".join(f"{v} {TYPES[v]}" for v in exact.variables)
    con.execute(f"CREATE OR REPLACE TEMP TABLE {name} ({columns}, {weight} DOUBLE)")
    scale = rng.choice([1, 250, 1e-30])
    rows = [(*row, float(p * scale) * part) for row, p in exact.p.items() for part in (1, 3)]
    rows.append((*["9"] * len(exact.variables), 0))
    values = ", ".join(str(row).replace("None", "NULL") for row in rows)
    con.execute(f"INSERT INTO {name} VALUES {values}")


def fetch_sorted(con, call):
    return sorted(con.execute(f"FROM {call}").fetchall(), key=repr)


@pytest.mark.parametrize("seed", range(30))
def test_all_macros_match_oracle(con, seed):
    rng = random.Random(seed)
    s, t = generate_table(rng), generate_table(rng, zeros=rng.choice([0, 0.5]))
    create_denormalized_table(con, rng, "s", s, "n")
    create_denormalized_table(con, rng, "t", t, "m")
    arguments = "'s', 't', weight := 'n', right_weight := 'm'"

    variables = sample_subset(rng, s.variables, least=0)
    assert_query_matches(
        con, f"marginal('s', {list(variables)}, weight := 'n')", s.marginal(*variables)
    )
    if variables:
        projected = con.execute(
            f"FROM projection('s', {list(variables)}, weight := 'n')"
        ).fetchall()
        assert len(projected) == len(set(projected))
        assert set(projected) == set(s.marginal(*variables).p)

    shared = [v for v in s.variables if v in t.variables]
    new = [v for v in t.variables if v not in shared]
    pairs = [
        (x, y) for x in s.p for y in t.p if s.project_row(x, shared) == t.project_row(y, shared)
    ]
    joined = con.execute(f"FROM natural_join({arguments})").fetchall()
    assert len(joined) == len(pairs)
    assert set(joined) == {x + t.project_row(y, new) for x, y in pairs}

    unmatched = {x: p for x, p in s.p.items() if x not in dict(pairs)}
    assert_query_matches(con, f"unmatched({arguments})", type(s)(s.variables, unmatched))
    assert fetch_sorted(con, f"(SELECT composable({arguments}))") == [(not unmatched,)]
    try:
        expected = s >> t
    except UndefinedError:
        with pytest.raises(
            duckdb.Error, match=f"not composable: t has no match for {len(unmatched)} "
        ):
            con.execute(f"FROM compose({arguments})").fetchall()
    else:
        assert_query_matches(con, f"compose({arguments})", expected)


@pytest.mark.parametrize(
    "query",
    [
        "SELECT count(*) FROM {}",
        "FROM {} LIMIT 1",
        "FROM {} WHERE a = 1",
        "SELECT max(b) FROM {}",
        "SELECT EXISTS (FROM {})",
    ],
)
def test_undefined_composition_raises_under_any_query(con, query):
    con.execute("CREATE TEMP TABLE s AS SELECT range AS a, 1 AS p FROM range(5000)")
    con.execute("CREATE TEMP TABLE t AS SELECT range AS a, 'x' AS b, 1 AS p FROM range(4999)")
    with pytest.raises(duckdb.Error, match="not composable"):
        con.execute(query.format("compose('s', 't')")).fetchall()


@pytest.mark.parametrize("weight", ["-1", "NULL", "'NaN'", "'Infinity'", "'-Infinity'", "'many'"])
def test_invalid_weight_raises_under_count(con, weight):
    create_table(con, "good", "a INTEGER, p DOUBLE", "(1, 1)")
    sql_type = "VARCHAR" if weight == "'many'" else "DOUBLE"
    create_table(con, "bad", f"a INTEGER, p {sql_type}", "(1, '2')", f"(2, {weight})")
    for call in CALLS + SET_CALLS:
        with pytest.raises(duckdb.Error, match=r"relcomp: .*weight column p"):
            con.execute(f"SELECT count(*) FROM {call.format('bad')}").fetchall()


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ("SELECT 1 AS a, 0 AS p", "bad has no row of positive weight"),
        ("SELECT 1 AS a, 1 AS p WHERE false", "bad has no row of positive weight"),
        ("SELECT 1 AS a, 1e308 AS p FROM range(2)", "bad have no finite sum"),
        ("SELECT 1 AS a, 1 AS n", "bad has no usable weight column p"),
    ],
)
@pytest.mark.parametrize("relation_type", ["TABLE", "VIEW"])
def test_invalid_distribution_raises(con, select, message, relation_type):
    create_table(con, "good", "a INTEGER, p DOUBLE", "(1, 1)")
    con.execute(f"CREATE TEMP {relation_type} bad AS {select}")
    for call in CALLS:
        with pytest.raises(duckdb.Error, match=message):
            con.execute(f"SELECT count(*) FROM {call.format('bad')}").fetchall()


@pytest.mark.parametrize("macro", ["marginal", "projection"])
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("['a', 'typo']", "typo"),
        ("['p']", "p #"),
        ("['user']", "user"),
        ("['a', 'A']", "each of them once"),
        ("['a', NULL]", "each of them once"),
        ("NULL", "each of them once"),
    ],
)
def test_invalid_variable_list_raises(con, macro, variables, message):
    create_table(con, "t", "a INTEGER, p DOUBLE", "(1, 1)")
    with pytest.raises(duckdb.Error, match=message):
        con.execute(f"SELECT count(*) FROM {macro}('t', {variables})").fetchall()


def test_variable_named_p_is_rejected_only_on_conflict(con):
    create_table(con, "t", "a INTEGER, P INTEGER, n INTEGER", "(1, 5, 2)")
    assert fetch_sorted(con, "marginal('t', ['a'], weight := 'n')") == [(1, 1.0)]
    assert fetch_sorted(con, "projection('t', ['p'], weight := 'n')") == [(5,)]
    for call in ("marginal('t', ['p']", "compose('t', 't'", "unmatched('t', 't'"):
        with pytest.raises(duckdb.Error, match="clashes"):
            fetch_sorted(con, f"{call}, weight := 'n')")


@pytest.mark.parametrize(
    ("left", "right", "matching"),
    [
        ("1", ["'1'", "'01'", "'1.0'", "'x'"], [0]),
        ("'01'", ["1"], []),
        ("'7'", ["7e0", "7.5e0"], [0]),
        ("7::TINYINT", ["7.00", "7.50", "70.00"], [0]),
        ("0.5::FLOAT", ["0.50", "5.00"], [0]),
        ("0", ["'-0.0'::DOUBLE"], [0]),
        ("9007199254740993", ["9007199254740992e0"], []),
        ("100000000000000000000", ["1e20"], [0]),
        ("true", ["1", "0"], []),
        ("true", ["'True'", "'t'"], [0]),
        ("NULL::INTEGER", ["'NaN'::DOUBLE", "NULL", "0"], [0, 1]),
        ("NULL::VARCHAR", ["''", "'NULL'"], []),
        ("DATE '2020-01-02'", ["TIMESTAMP '2020-01-02'", "TIMESTAMP '2020-01-02 03:00:00'"], [0]),
        ("'b'::ENUM('b', 'a')", ["'a'::ENUM('a', 'b')", "'b'::ENUM('a', 'b')"], [1]),
        ("'a' COLLATE NOACCENT", ["'á' COLLATE NOACCENT", "'a' COLLATE NOACCENT"], [1]),
    ],
)
def test_labels_match_across_types_by_canonical_string(con, left, right, matching):
    rows = ", ".join(f"({label}, {i}, 1)" for i, label in enumerate(right))
    con.execute(f"CREATE TEMP TABLE s AS SELECT {left} AS k, 1 AS p")
    con.execute(f"CREATE TEMP TABLE t AS FROM (VALUES {rows}) AS v(k, i, p)")
    assert fetch_sorted(con, "(SELECT composable('s', 't'))") == [(bool(matching),)]
    assert [i for _, i in fetch_sorted(con, "natural_join('s', 't')")] == matching
    if matching:
        ((label, _),) = fetch_sorted(con, "s")
        assert fetch_sorted(con, "compose('s', 't')") == [
            (label, i, 1 / len(matching)) for i in matching
        ]
    with rc.connect(con) as db:
        assert bool((db.table("s") >> db.table("t")).validate()) == bool(matching)


@pytest.mark.parametrize(
    ("collation", "first", "other"),
    [
        ("NOCASE", "Aa", "aa"),
        ("NOACCENT", "a", "á"),
        ("NFC", "a\u0301", "á"),
        ("da", "a\u0301", "á"),
        ("et", "a\u0301", "á"),
        ("ja", "a\u0301", "á"),
        ("NOCASE.NOACCENT", "A", "á"),
    ],
)
def test_collation_does_not_merge_labels(con, collation, first, other):
    create_table(
        con, "t", f"a VARCHAR COLLATE {collation}, p INT", f"('{first}', 1)", f"('{other}', 3)"
    )
    for call in ("marginal('t', ['a'])", "compose('t', 't')", "compose('t', 't', keep := ['a'])"):
        assert fetch_sorted(con, call) == [(first, 0.25), (other, 0.75)]


def test_missing_integer_keys_differ_from_zero_in_any_column_order(con):
    keys = list(product([None, 0, -(2**63)], repeat=3))
    rows = [str((*key, index, 1)).replace("None", "NULL") for index, key in enumerate(keys)]
    create_table(con, "s", "a BIGINT, b BIGINT, c BIGINT, left_index INT, p INT", *rows)
    con.execute("CREATE TEMP TABLE t AS SELECT c, left_index AS right_index, a, b, p FROM s")
    assert fetch_sorted(con, "compose('s', 't')") == sorted(
        ((*key, index, index, 1 / len(keys)) for index, key in enumerate(keys)), key=repr
    )


def test_arbitrary_variable_names_are_supported(con):
    names = ["weight", "label", "s", "t", "c", "v", "total", "margin", "q", "bytes", "a #", "a"]
    names += ["a_1", "a key", "a @_1", 'say "hi"', "it's", "{0}", "two\nlines", "é.*", r"\1"]
    left, right = names[:-3], names[3:]
    for table, columns in (("s", left), ('"my table"', right)):
        values = ", ".join(f"{names.index(name)} AS {quote_identifier(name)}" for name in columns)
        con.execute(f"CREATE TEMP TABLE {table} AS SELECT {values}, 2 AS p")
    composed = con.sql("FROM compose('s', 'my table')").to_arrow_table()
    assert composed.to_pylist() == [{**{name: i for i, name in enumerate(names)}, "p": 1.0}]
    assert composed.column_names == [*names, "p"]
    query = "WITH m AS (FROM compose('s', 'my table')) FROM marginal('m', ?)"
    assert con.sql(query, params=[names[::-1]]).columns == [*names[::-1], "p"]
    con.execute("""CREATE TEMP VIEW "it's {0}" AS FROM s""")
    marginal = con.sql("FROM compose(['it''s {0}', 'my table'], keep := ?)", params=[names[::-1]])
    assert marginal.to_arrow_table().equals(composed.select([*names[::-1], "p"]))


def test_records_and_relations_need_no_weight(con):
    create_table(con, "r", "a INTEGER, b VARCHAR", "(1, 'x')", "(1, 'x')", "(1, 'y')", "(2, NULL)")
    create_table(con, "u", "b VARCHAR, c INTEGER", "('x', 5)", "(NULL, 6)")
    assert fetch_sorted(con, "marginal('r', ['a'], weight := NULL)") == [(1, 0.75), (2, 0.25)]
    chained = "(WITH j AS (FROM natural_join('r', 'u')) FROM projection('j', ['c', 'a']))"
    assert fetch_sorted(con, chained) == [(5, 1), (6, 2)]
    with pytest.raises(duckdb.Error, match="no usable weight column n"):
        fetch_sorted(con, "projection('r', ['a'], weight := 'n')")
    with pytest.raises(duckdb.Error, match="at least one variable"):
        fetch_sorted(con, "projection('r', [])")


def test_compositions_chain_and_nest_through_ctes(con):
    rng = random.Random(1)
    f, g, h = (generate_table(rng, tuple(variables), zeros=0) for variables in ("AB", "BC", "CAE"))
    for name, exact in zip("fgh", (f, g, h), strict=True):
        create_denormalized_table(con, rng, name, exact, "p")
    assert_query_matches(
        con, "(WITH x AS (FROM compose('f', 'g')) FROM compose('x', 'h'))", f >> g >> h
    )
    assert_query_matches(
        con, "(WITH x AS (FROM compose('g', 'h')) FROM compose('f', 'x'))", f >> (g >> h)
    )
    con.execute("CREATE TEMP VIEW v AS FROM compose('f', 'g')")
    assert_query_matches(con, "marginal('v', ['C'])", (f >> g).marginal("C"))
    assert fetch_sorted(con, "unmatched('v', 'h')") == []
    assert_query_matches(con, "(WITH x AS (FROM v) FROM compose('x', 'h'))", f >> g >> h)


@pytest.mark.parametrize("seed", range(24))
def test_compose_list_and_keep_match_oracle(con, seed):
    rng = random.Random(seed)
    exacts = [generate_table(rng, zeros=rng.choice([0, 0, 0.4])) for _ in range(2 + seed % 4)]
    names, weights = [f"t{i}" for i in range(len(exacts))], [rng.choice("nm") for _ in exacts]
    for name, exact, weight in zip(names, exacts, weights, strict=True):
        create_denormalized_table(con, rng, name, exact, weight)
    keep = sample_subset(rng, sorted({v for exact in exacts for v in exact.variables}), least=0)
    call = f"compose({names}, weight := {weights}, keep := {list(keep) if seed % 3 else 'NULL'})"
    try:
        expected = reduce(rshift, exacts)
    except UndefinedError:
        with pytest.raises(duckdb.Error, match="not composable"):
            con.execute(f"SELECT count(*) FROM {call}").fetchall()
    else:
        assert_query_matches(con, call, expected.marginal(*keep) if seed % 3 else expected)


def test_keep_does_not_materialize_joint(con):
    """The joint has 10¹⁸ rows."""
    for i in range(6):
        rows = f"range % 2 AS v{i}, range // 2 % 2 AS v{i + 1}, range // 4 AS own{i}, 1 AS p"
        con.execute(f"CREATE TEMP TABLE t{i} AS SELECT {rows} FROM range(4000)")
    answer = fetch_sorted(con, f"compose({[f't{i}' for i in range(6)]}, keep := ['v6', 'v0'])")
    assert answer == [(a, b, pytest.approx(0.25)) for a in (0, 1) for b in (0, 1)]


@pytest.mark.parametrize(
    "call",
    [
        "marginal('joint', ['c'])",
        "compose('joint', 't')",
        "compose('t', 'joint')",
        "compose(['t', 'joint', 't'], keep := ['c'])",
        "unmatched('joint', 't')",
    ],
)
def test_totals_check_does_not_materialize_view(con, call):
    create_table(con, "s", "a VARCHAR, b VARCHAR, p INTEGER", "('x', 'y', 1)", "('z', 'y', 2)")
    create_table(con, "t", "b VARCHAR, c VARCHAR, p INTEGER", "('y', 'x', 1)", "('y', 'z', 2)")
    con.execute("CREATE TEMP VIEW joint AS SELECT *, 1 AS p FROM natural_join('s', 't')")
    ((_, plan),) = con.execute(f"EXPLAIN (FORMAT JSON) FROM {call}").fetchall()
    materialized_names = re.findall(r'"CTE Name": "(\w+)"', plan)
    assert materialized_names
    assert not [name for name in materialized_names if re.fullmatch(r"relcomp_[st]\d*", name)]


def test_keep_validates_unneeded_steps(con):
    create_table(con, "s", "a INTEGER, b INTEGER, p INTEGER", "(1, 1, 1)", "(1, 2, 1)")
    create_table(con, "t", "b INTEGER, c INTEGER, p INTEGER", "(1, 1, 1)")
    with pytest.raises(duckdb.Error, match="s ▷ s and t are not composable"):
        fetch_sorted(con, "compose(['s', 's', 't'], keep := ['a'])")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("'t'", "two or more"),
        ("['t', NULL]", "two or more"),
        ("list_resize(['t'], 51, 't')", "over 50 tables"),
        ("['t', 't'], weight := ['p']", "one column for each"),
        ("'t', 't', weight := ['p', 'p'], right_weight := 'p'", "no right_weight"),
        ("'t', 't', keep := ['typo']", "typo"),
        ("'t', 't', keep := ['a', 'A']", "each of them once"),
        ("'t', 't', keep := ['a', NULL]", "each of them once"),
    ],
)
def test_invalid_compose_arguments_raise(con, arguments, message):
    create_table(con, "t", "a INTEGER, p DOUBLE", "(1, 1)")
    with pytest.raises(duckdb.Error, match=message):
        fetch_sorted(con, f"compose({arguments})")


@pytest.mark.parametrize(
    "call", ["marginal('v', ['a']", "compose('v', 'u'", "compose(['u', 'v', 'u'], keep := ['a']"]
)
def test_volatile_view_is_evaluated_once(con, call):
    """Only the check for totals evaluates it again, so the result comes from one set of rows."""
    create_table(con, "u", "p INTEGER", "(1)")
    con.execute("CREATE TEMP SEQUENCE calls")
    con.execute(
        "CREATE TEMP VIEW v AS SELECT 'x' || range AS a, nextval('calls') AS p FROM range(9)"
    )
    fetch_sorted(con, f"{call}, totals := 'keep')")
    assert fetch_sorted(con, "(SELECT currval('calls'))") == [(9,)]


WEIGHTED_CALLS = [
    "marginal('s', ['y']",
    "compose('s', 't'",
    "compose('t', 's'",
    "unmatched('s', 't'",
]
WEIGHTED_CALLS += ["compose('s', 't', keep := ['y']", "compose(['t', 't', 's']"]


@pytest.mark.parametrize("call", WEIGHTED_CALLS)
@pytest.mark.parametrize(
    ("label", "weight"), [("Total", 3), (" TOTAL ", 2), ("Insgesamt", 3), ("All ages", 3)]
)
def test_total_is_rejected_unless_kept(con, call, label, weight):
    rows = [("'a'", 1), ("'b'", 2), (f"'{label}'", weight)]
    values = ", ".join(f"({x}, 7, {p})" for x, p in rows)
    con.execute(f"CREATE OR REPLACE TABLE s AS FROM (VALUES {values}) v(x, y, p)")
    con.execute("CREATE OR REPLACE TABLE t AS SELECT 7 AS y, 1 AS p")
    con.execute(f"FROM {call}, totals := 'keep')").fetchall()
    with pytest.raises(duckdb.Error, match=f"s has a total.*'{label}' in the column x\\. "):
        con.execute(f"SELECT count(*) FROM {call})").fetchall()


@pytest.mark.parametrize("sql_type", ["VARCHAR", "ENUM('a', 'b', 'All ages')"])
@pytest.mark.parametrize("source", ["TABLE", "VIEW"])
def test_total_share_is_computed_over_all_rows(con, sql_type, source):
    """The weights are text, and there are far more rows than the 50 heaviest."""
    for weight, is_total in (("3", True), ("10", False)):
        con.execute(f"""CREATE OR REPLACE TEMP {source} long AS
            SELECT x::{sql_type} AS x, range AS y, n
            FROM range(500), (VALUES ('a', '1'), ('b', '2'), ('All ages', '{weight}')) v(x, n)""")
        with pytest.raises(duckdb.Error, match="has a total") if is_total else nullcontext():
            fetch_sorted(con, "marginal('long', ['y'], weight := 'N')")


def test_total_in_composed_view_is_rejected(con):
    create_table(con, "s", "x VARCHAR, p INT", "('a', 1)", "('b', 2)", "('All ages', 3)")
    con.execute("CREATE TEMP TABLE t AS SELECT range AS y, 1 + range AS p FROM range(100)")
    con.execute("CREATE TEMP VIEW v AS FROM compose('s', 't', totals := 'keep')")
    for call in ("marginal('v', ['y'])", "unmatched('t', 'v')"):
        with pytest.raises(duckdb.Error, match="v has a total"):
            con.execute(f"SELECT count(*) FROM {call}").fetchall()


def test_invalid_totals_option_raises(con):
    create_table(con, "t", "a INTEGER, p DOUBLE", "(1, 1)")
    with pytest.raises(duckdb.Error, match="totals is 'error' or 'keep'"):
        fetch_sorted(con, "marginal('t', ['a'], totals := 'drop')")


@pytest.mark.parametrize(
    ("values", "weight"),
    [
        ("('Total', 1, 1), ('Shell', 1, 5)", "'p'"),
        ("('Total', 1, 1), ('Total', 2, 5)", "'p'"),
        ("('Total Recall', 1, 9), ('Up', 1, 5)", "'p'"),
        ("('Totally', 1, 5), ('Hardly', 1, 5)", "'p'"),
        ("('Total', 1, 1), ('Partial', 1, 1)", "NULL"),
    ],
)
def test_category_with_total_like_name_is_accepted(con, values, weight):
    con.execute(f"CREATE OR REPLACE TABLE s AS FROM (VALUES {values}) v(x, y, p)")
    shares = con.execute(f"SELECT p FROM marginal('s', ['x'], weight := {weight})").fetchall()
    assert sum(p for (p,) in shares) == pytest.approx(1)
