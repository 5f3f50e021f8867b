"""The fields of the engine's configuration, by the package that reads them."""

from dataclasses import dataclass
from typing import Literal

from relcomp.config.costs import ARRAY_COSTS, DUCKDB_COSTS, SPARK_COSTS, Costs


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EngineConfig:
    """Costs, limits and thresholds. They choose how a result is computed, or reject its size."""

    duckdb_costs: Costs = DUCKDB_COSTS
    spark_costs: Costs = SPARK_COSTS
    array_costs: Costs = ARRAY_COSTS
    # Overrides the choice by cost between SQL and arrays, wherever both can do the work.
    forced_strategy: Literal["sql", "arrays"] | None = None
    # Overrides the choice by cost between the two SQL plans for grouped quantiles.
    forced_quantile_strategy: Literal["sort", "radix_search"] | None = None

    # --- optimizer ---
    # The most randomized greedy searches for an elimination order.
    max_elimination_passes: int = 24
    # A variable in more tables is not scored until its neighbours are eliminated.
    max_scored_degree: int = 48
    # Small clusters are merged only if the result has at most this many inputs.
    max_merged_inputs: int = 8
    # A smaller join is not reordered around a hub table.
    min_hub_join_rows: int = 10_000

    # --- labels ---
    # Evidence of more labels becomes runs of codes instead of an IN list.
    max_listed_codes: int = 256
    # More strings than this are sorted and matched through integer keys.
    max_arrow_only_strings: int = 20_000

    # --- sql ---
    # A longer join is split, as DuckDB's search for a join order slows sharply.
    max_join_tables: int = 8
    # A filter on more runs of codes becomes a join with a table of the codes.
    max_filter_runs: int = 8
    # A result with more coded columns reads its labels from one row of lists.
    max_label_joins: int = 32
    # Joins of smaller tables get no hints, as plain SQL is as fast.
    min_hinted_rows: int = 50_000
    # A sum over a large key is split into ranges of this many codes, which DuckDB joins and groups
    # through arrays.
    key_range_size: int = 500_000
    # The arrays of all ranges of a statement are in memory at once.
    max_statement_key_ranges: int = 6
    # A join side is skewed if its fanout is this many times the other side's.
    min_key_skew: int = 10
    # A step whose weights could exceed e to this power, or its reciprocal, stores logarithms.
    max_log_weight: float = 650.0

    # --- engine ---
    # The step cache evicts its least recently used entries beyond this count.
    max_cache_entries: int = 2_048
    # `sql()` splits a plan into several statements beyond this many steps.
    max_script_statement_steps: int = 200
    # Work that ends within this time shows no progress bar.
    progress_delay_seconds: float = 1.0
    # The interval at which a progress bar's elapsed time is redrawn.
    progress_refresh_seconds: float = 0.5
    # A result that may have more rows is written and fetched in parallel.
    parallel_result_rows: int = 200_000
    # The hash table of a key with this many values outgrows the CPU cache.
    min_clustered_keys: int = 200_000
    # A union of more steps is materialized in batches of this size.
    max_union_inputs: int = 32
    # Array work on fewer rows runs in the calling thread.
    min_threaded_rows: int = 50_000

    # --- arrays ---
    # A dense array may have this many cells per row of its table, plus `dense_base_cells`.
    dense_cells_per_row: float = 4
    dense_base_cells: int = 65_536
    # A cluster of at least this many rows keeps its factors as vectors, and caches its marginals.
    min_factored_rows: int = 8_000
    # Such a cluster is sorted for a pair of axes after this many sums between them.
    scans_per_sort: int = 12
    # A batch of replicates has about this many values, so that its arrays stay in the CPU's cache.
    propagation_batch_values: int = 1_000_000
    # A full cluster is contracted as a dense grid if its variables have this many labels on
    # geometric average, and it has this many times the cells of each separator.
    min_grid_label_count: int = 16
    # Two dense tables with more cells in their product are multiplied as matrices.
    max_einsum_cells: int = 2_048
    # Arrays of at least this many rows are multiplied in threads and summed with SciPy.
    # SciPy gathers, multiplies and sums in one pass, but takes 0.1 s to import.
    min_sparse_kernel_rows: int = 250_000
    # A lookup with a lower share of positive cells filters the rows before they are multiplied.
    max_selective_density: float = 0.1
    # The bits of an integer that hold a row's codes in a batched join.
    packed_word_bits: int = 63

    # --- model ---
    # A table with at most this many cells is computed whole, whatever its structure.
    max_enumerated_cells: int = 100_000
    # A derived operand with at most this many cells is summed into one table.
    max_collapsed_cells: int = 4_096
    # A larger result is divided by a precomputed total, so that it can be streamed.
    max_buffered_rows: float = 2e6
    # The validity test counts the rows of a table with more cells, to see if it is full.
    min_counted_cells: int = 1_000
    # The validity test counts a larger support before it lists it.
    max_listed_configurations: int = 100_000

    # --- inference ---
    # The cases are split for a circuit gate that needs more multiplications than this.
    max_gate_products: int = 1_500_000
    # The cases are also split once the unread results have this many times `max_gate_products`
    # entries.
    max_buffered_gates: int = 8
    # A dense gate whose cases share no work runs on blocks of about this many cells.
    case_block_cells: int = 350_000
    # Running a gate on one more partition of the cases costs as much as this many cells.
    gate_overhead_cells: float = 100_000
    # The cost of one cell of a dense cluster for one class of cases.
    dense_cell_cost: float = 0.1
    # The most cases in one batch, which holds a few values in Python per case and factor.
    max_batch_cases: int = 500_000
    # A step over cases that joins more rows waits until the smaller steps have actual sizes.
    max_first_pass_rows: int = 500_000
    # The most rows that a step over several cases joins.
    max_case_step_rows: int = 3_000_000
    # The memory to allow for each row that a step over cases joins.
    case_step_row_bytes: int = 500
    # The most tables in one join over cases.
    max_case_join_inputs: int = 16
    # A semijoin over cases is applied if it retains at most this share of the rows.
    max_semijoin_selectivity: float = 0.7
    # With fewer classes of cases, equal supports are not merged.
    min_support_merge_classes: int = 200
    # The bits of a support's bitset in each double, which represents them exactly.
    support_word_bits: int = 52
    # A prepared result of up to this many rows copies its labels from a cache.
    max_cached_label_rows: int = 1_000
    # Whether a sequence of dense tables is queried by variable elimination in arrays.
    use_dense_tables: bool = True
    # A model is prepared once its SQL queries have cost this fraction of the preparation.
    preparation_cost_fraction: float = 1 / 4
    # Calibration drops zero rows and cells if a lower share than this is positive.
    max_pruned_density: float = 0.7

    # --- learning ---
    # Structure learning queries each marginal separately if the joint can have more rows.
    max_learning_joint_rows: float = 2e6
    # Structural EM enumerates a record's completions down to this share of the total weight, and
    # samples among the lighter ones.
    min_completion_weight: float = 2**-17
    # A smoothed table may have this many cells per observed row before it is factorised.
    smoothing_cells_per_row: int = 4
    # A smoothed table with at most this many cells is always dense.
    smoothing_dense_cells: int = 2**14

    # --- fusion ---
    # Donor pools are summed in advance if the result is at most this multiple of its largest input.
    max_backoff_growth: int = 4
    # matching_variables rejects a candidate set whose dense tables have more cells.
    max_matching_cells: int = 10**7

    # --- sampling ---
    # A balanced population allocates records to about this many configurations per statement.
    population_batch_rows: int = 2_000_000
    # A sampling stage with more outcomes uses a guide table instead of a linear search.
    max_linear_search_outcomes: int = 24
    # Record indices beyond this count come from a cross join of two stored tables.
    max_stored_record_indices: int = 2**21
    # A sample in arrays draws this many records at a time in each thread.
    sample_block_rows: int = 2**17
    # A sample with more variables packs finished codes into integers.
    max_unpacked_sample_columns: int = 200

    # --- bounding ---
    # Bounds are outer ones if the clusters of the junction tree have more rows,
    max_bounds_rows: float = 2e6
    # or if the estimated cost of the programs, in rows for each cell, exceeds this.
    max_bounds_work: float = 2e9
    # Independent parts of a program are solved together until they have this many columns.
    min_bounds_block_columns: int = 500

    # --- fitting ---
    # The iteration limit of each linear program that diagnoses infeasible targets.
    max_interior_point_iterations: int = 200
    # Survey weights are evaluated in blocks of this many values, which fit in the CPU cache.
    packed_block_values: int = 65_536
    # A thread's batch of replicates has this many weights, or `min_batch_replicates` columns.
    replicate_batch_values: int = 2**18
    min_batch_replicates: int = 8
    # Hessian products are computed in blocks of this many rows, which fit in the CPU cache.
    hessian_block_rows: int = 16_384
    # The coefficients of this many rows of a cluster are cached between Newton steps.
    hessian_cached_rows: int = 500_000
    # A Hessian factorisation may take this many multiplications beyond its per-row budget.
    hessian_base_flops: float = 1e9
    # A lookup by cell index is this many times faster than a join on labels; 0 makes every fit use
    # a junction tree.
    fit_lookup_speedup: int = 3

    # --- io ---
    # A text file is parsed in blocks of this size, each of which has its own dictionaries.
    csv_block_bytes: int = 4 * 2**20
    # A compressed file or a workbook may expand to this many bytes, or this multiple of its size.
    min_expansion_limit: int = 500_000_000
    max_expansion_ratio: int = 200
    # The most cells in a batch of an exported result.
    export_batch_cells: int = 8_000_000
    # A table that DuckDB can scan is loaded faster in SQL from this row count on.
    min_scanned_rows: int = 5_000_000
    # No file or stream of more rows is read into memory, however high the memory limit is.
    max_arrow_load_rows: int = 20_000_000
    # An integer column that is loaded in SQL leaves its labels in the database if it has more.
    # With fewer, it shares its domain with an equal column that was loaded through Arrow.
    max_fetched_integer_labels: int = 5_000_000
    # The rows from which loading in SQL estimates how often a sparse table's rows repeat.
    repeat_sample_rows: int = 200_000
    # Loading through Arrow is faster, but peaks at about this much memory for each value.
    arrow_bytes_per_value: float = 100
    # The size of each batch of a streamed source, unless the memory limit needs a smaller one.
    max_stream_batch_bytes: int = 16 * 2**20
    # A large source's dictionaries stay in the database if they exceed this size.
    max_dictionary_bytes: int = 2**30

    # --- networks ---
    # The limit on the cells of a Bayesian network's dense tables. As doubles they take 160 MB, and
    # their rows of codes several times that.
    max_network_cells: int = 20_000_000

    # --- persistence ---
    # A saved model's nodes of up to this many rows share one table.
    max_shared_table_rows: int = 20_000

    # --- backends ---
    # How long dropping or replacing a saved model waits for other connections' transactions.
    checkpoint_timeout_seconds: float = 2.0
    # A Spark DataFrame of more rows is not collected to the driver.
    max_driver_rows: int = 100_000
    # Each query of a search in a remote domain fetches this many labels.
    remote_search_fanout: int = 1_000
    # No Spark table above this size is collected to the driver, whose heap is 1 GB by default.
    max_driver_bytes: int = 128 * 2**20

    # --- display ---
    # A repr computes no step that can exceed this row count.
    preview_row_budget: float = 1e6
