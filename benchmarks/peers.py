"""What a skilled user would write in pandas, Polars or DuckDB.

Plain peers work on the text labels, and experts on categoricals or integer codes. All compute
each conditional once, filter on the evidence first, leave out the tables that cannot matter, and
pass messages in a given order instead of building the joint.
"""

from functools import reduce
from itertools import count

import duckdb
import numpy as np
import pandas as pd
import polars as pl


class Peer:
    """A factor is a pair: the library's table, and its variables."""

    def __init__(self, frames, expert):
        self.expert = expert
        self.labels = {}
        self.scopes = [[column for column in frame if column != "p"] for frame in frames]
        self.tables = self.load_tables(frames)
        self.shared = [
            [v for v in scope if any(v in earlier for earlier in self.scopes[:i])]
            for i, scope in enumerate(self.scopes)
        ]

    def encode_frames(self, frames):
        """Return frames of integer codes, with one dictionary for each variable."""
        coded = [{"p": frame["p"].to_numpy()} for frame in frames]
        for variable in dict.fromkeys(v for scope in self.scopes for v in scope):
            table_indices = [i for i, scope in enumerate(self.scopes) if variable in scope]
            codes, self.labels[variable] = pd.factorize(
                pd.concat([frames[i][variable] for i in table_indices])
            )
            ends = np.cumsum([len(frames[i]) for i in table_indices])[:-1]
            for i, part in zip(table_indices, np.split(codes.astype(np.int32), ends), strict=True):
                coded[i][variable] = part
        return [pd.DataFrame(columns, copy=False) for columns in coded]

    def get_code(self, variable, label):
        return self.labels[variable].get_loc(label) if self.labels else label

    def decode_frame(self, frame):
        for variable in frame.columns.intersection(list(self.labels)):
            categories = self.labels[variable]
            frame[variable] = pd.Categorical.from_codes(frame[variable], categories, validate=False)
        return frame

    def is_valid(self):
        """Test each separator against the first table that contains it, or for completeness."""
        for table, shared in zip(self.tables[1:], self.shared[1:], strict=True):
            parent = next(i for i, scope in enumerate(self.scopes) if set(shared) <= set(scope))
            if self.tables[parent] is not table:
                if self.has_unmatched_rows(self.tables[parent], table, shared):
                    return False
            elif self.count_distinct(table, shared) < np.prod(
                [self.count_distinct(table, [v]) for v in shared]
            ):
                return False
        return True

    def normalize_tables(self, materialize=True):
        pairs = zip(self.tables, self.scopes, self.shared, strict=True)
        self.tables = [self.compute_conditional(*arguments, materialize) for arguments in pairs]

    def compute_joint(self):
        self.normalize_tables(materialize=False)
        variables = list(dict.fromkeys(v for scope in self.scopes for v in scope))
        return self.fetch_result(
            self.multiply_factors(list(zip(self.tables, self.scopes, strict=True)), variables)
        )

    def run_query(self, target, evidence, order):
        needed, factors = {*target, *evidence}, []
        for table, scope, shared in reversed(
            list(zip(self.tables, self.scopes, self.shared, strict=True))
        ):
            if needed & (set(scope) - set(shared)):
                needed |= set(shared)
                for variable in evidence.keys() & set(scope):
                    table = self.filter_rows(
                        table, variable, self.get_code(variable, evidence[variable])
                    )
                factors.append((table, [v for v in scope if v not in evidence]))
        linked = set(target)
        for _ in factors:
            linked |= {v for _, scope in factors if linked & set(scope) for v in scope}
        factors = [factor for factor in factors if linked & set(factor[1])]
        for variable in (v for v in order if v not in target):
            if bucket := [factor for factor in factors if variable in factor[1]]:
                factors = [factor for factor in factors if variable not in factor[1]]
                later = {*target, *(v for _, scope in factors for v in scope)}
                output_variables = list(
                    dict.fromkeys(v for _, scope in bucket for v in scope if v in later)
                )
                factors.append(
                    (self.multiply_factors(bucket, output_variables, summed=True), output_variables)
                )
        answer = self.fetch_result(self.multiply_factors(factors, target))
        return answer.assign(p=answer["p"] / answer["p"].sum())


class Pandas(Peer):
    def load_tables(self, frames):
        return self.encode_frames(frames) if self.expert else frames

    def count_distinct(self, table, variables):
        return len(table[variables].drop_duplicates())

    def has_unmatched_rows(self, left, right, shared):
        if self.expert and len(shared) == 1:
            return not left[shared[0]].isin(right[shared[0]]).all()
        keys = left[shared].drop_duplicates()
        return len(keys.merge(right[shared].drop_duplicates())) < len(keys)

    def compute_conditional(self, table, scope, given, materialize):
        sums = table.groupby(given, sort=False)["p"].transform("sum") if given else table["p"].sum()
        return table.assign(p=table["p"] / sums)

    def filter_rows(self, table, variable, label):
        return table[table[variable] == label].drop(columns=variable)

    def multiply_factors(self, factors, output_variables, summed=False):
        def multiply_tables(left, right):
            joined = left.merge(right.rename(columns={"p": "q"}))
            joined["p"] *= joined.pop("q")
            return joined

        joined = reduce(multiply_tables, [table for table, _ in factors])
        return (
            joined.groupby(output_variables, sort=False, as_index=False)["p"].sum()
            if summed
            else joined
        )

    def fetch_result(self, table):
        return self.decode_frame(table.copy(deep=False))


class Polars(Peer):
    def load_tables(self, frames):
        tables = [pl.from_pandas(frame).lazy() for frame in frames]
        if not self.expert or pd.api.types.is_integer_dtype(frames[0][self.scopes[0][0]]):
            return tables
        dtypes = {v: pl.Categorical(pl.Categories.random()) for s in self.scopes for v in s}
        casts = [
            t.cast({v: dtypes[v] for v in s}) for t, s in zip(tables, self.scopes, strict=True)
        ]
        return [table.lazy() for table in pl.collect_all(casts)]

    def count_distinct(self, table, variables):
        return table.select(variables).unique().collect().height

    def has_unmatched_rows(self, left, right, shared):
        return left.select(shared).join(right.select(shared), shared, "anti").collect().height > 0

    def compute_conditional(self, table, scope, given, materialize):
        sums = pl.col("p").sum().over(given) if given else pl.col("p").sum()
        table = table.with_columns(pl.col("p") / sums)
        return table.collect().lazy() if materialize else table

    def filter_rows(self, table, variable, label):
        return table.filter(pl.col(variable) == label).drop(variable)

    def multiply_factors(self, factors, output_variables, summed=False):
        joined, seen = factors[0]
        for table, scope in factors[1:]:
            joined = joined.join(table.rename({"p": "q"}), [v for v in scope if v in seen])
            joined = joined.with_columns(pl.col("p") * pl.col("q")).drop("q")
            seen = [*seen, *scope]
        return joined.group_by(output_variables).agg(pl.col("p").sum()) if summed else joined

    def fetch_result(self, table):
        return table.collect().to_pandas()


class DuckDB(Peer):
    """A table is its name or a subquery, so each question is one statement."""

    def load_tables(self, frames):
        self.connection = duckdb.connect()
        self.numbers = count()
        self.connection.execute("SET preserve_insertion_order = false")
        if self.expert:
            self.connection.execute("SET perfect_ht_threshold = 20")
            frames = self.encode_frames(frames)
        tables = []
        for frame in frames:
            # DuckDB reads pandas' text far faster through Arrow.
            source = frame if self.expert else pl.from_pandas(frame).to_arrow()
            self.connection.register("source", source)
            tables.append(self.materialize_table("source"))
        return tables

    def materialize_table(self, table):
        name = f"t{next(self.numbers)}"
        self.connection.execute(f"CREATE TABLE {name} AS FROM {table}")
        return name

    def fetch_scalar(self, sql):
        return self.connection.execute(sql).fetchall()[0][0]

    def count_distinct(self, table, variables):
        return self.fetch_scalar(
            f"SELECT count(*) FROM (SELECT DISTINCT {', '.join(variables)} FROM {table})"
        )

    def has_unmatched_rows(self, left, right, shared):
        return (
            self.fetch_scalar(
                f"SELECT count(*) FROM {left} ANTI JOIN {right} USING ({', '.join(shared)})"
            )
            > 0
        )

    def compute_conditional(self, table, scope, given, materialize):
        sums = f"(SELECT {', '.join([*given, 'sum(p) AS s'])} FROM {table} GROUP BY ALL)"
        link = f"JOIN {sums} USING ({', '.join(given)})" if given else f"CROSS JOIN {sums}"
        query = f"(SELECT {', '.join(scope)}, p / s AS p FROM {table} {link})"
        return self.materialize_table(query) if materialize else query

    def filter_rows(self, table, variable, label):
        return f"(SELECT * EXCLUDE {variable} FROM {table} WHERE {variable} = {label!r})"

    def multiply_factors(self, factors, output_variables, summed=False):
        tables, seen = f"{factors[0][0]} AS f0", factors[0][1]
        for i, (table, scope) in enumerate(factors[1:], start=1):
            tables += f" JOIN {table} AS f{i} USING ({', '.join(v for v in scope if v in seen)})"
            seen = [*seen, *scope]
        p = " * ".join(f"f{i}.p" for i in range(len(factors)))
        if summed:
            return (
                f"(SELECT {', '.join(output_variables)}, sum({p}) AS p FROM {tables} GROUP BY ALL)"
            )
        return f"(SELECT {', '.join(output_variables)}, {p} AS p FROM {tables})"

    def fetch_result(self, table):
        return self.decode_frame(self.connection.sql(f"FROM {table}").to_arrow_table().to_pandas())


def build_peer_contenders(job):
    """Return {name: function} that run `job(load_peer)`, where `load_peer(frames)` is a Peer."""
    return {
        f"{'expert' if expert else 'plain'} {name}": lambda peer_class=peer_class, expert=expert: (
            job(lambda frames: peer_class(frames, expert))
        )
        for name, peer_class in (("pandas", Pandas), ("Polars", Polars), ("DuckDB", DuckDB))
        for expert in (False, True)
    }
