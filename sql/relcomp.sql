-- relcomp's macros: compositional probability models over your own tables, in DuckDB 1.5 or later.
--
--   marginal('t', ['a', 'b'])     the distribution of these variables
--   compose('s', 't')             s, extended by t's other variables given the shared ones
--   compose(['s', 't', 'u'], keep := ['a', 'c'])
--                                 a marginal of several tables composed, without building them
--   composable('s', 't')          whether that is defined (a scalar)
--   unmatched('s', 't')           the rows of s that prevent it
--   projection('t', ['a', 'b'])   the distinct configurations of these variables
--   natural_join('s', 't')        the configurations that agree on the shared variables
--
-- 's' and 't' name tables, views or CTEs. One column holds the weights: p, or `weight := 'n'`,
-- with `right_weight := 'm'` if t's differs. `weight := NULL` counts each row once. The other
-- columns are the variables. Repeated rows add up, zero rows are dropped, and NULL is a label.
-- A table with a row such as Total is rejected, unless you pass `totals := 'keep'`.
--
-- The macros named relcomp_* are internal. In them each variable's column ends in ' #', so that
-- user and internal names cannot conflict. Checks are filters, because count(*) prunes columns.


-- Labels. typeof is a constant, so only one branch of each CASE is executed. But all are bound for
-- every column, which dominates a small call's time. Of several overloads, only one is bound.

-- NaN is the missing label too.
CREATE OR REPLACE MACRO relcomp_normalize_label(label) AS CASE
  WHEN typeof(label) IN ('FLOAT', 'DOUBLE') AND isnan(TRY_CAST(label AS DOUBLE)) THEN NULL
  ELSE label
END;

-- The string by which labels match across types: 7, 7.0 and '7' do, while '07' and true do not.
CREATE OR REPLACE MACRO relcomp_to_canonical_string(label) AS CASE
  WHEN typeof(label) IN ('FLOAT', 'DOUBLE') AND TRY_CAST(label AS DOUBLE) % 1 = 0
    THEN printf('%.0f', TRY_CAST(label AS DOUBLE) + 0)
  WHEN typeof(label) LIKE 'DECIMAL%'
    THEN regexp_replace(label::VARCHAR, '(\.\d*[1-9])0*$|\.0*$', '\1')
  WHEN typeof(label) = 'BOOLEAN' THEN replace(replace(label::VARCHAR, 't', 'T'), 'f', 'F')
  WHEN typeof(label) LIKE 'TIMESTAMP%' THEN regexp_replace(label::VARCHAR, ' 00:00:00$', '')
  ELSE label::VARCHAR
END;

-- An integer becomes a string only when joined with another type, since integers join faster.
CREATE OR REPLACE MACRO relcomp_to_comparable
  (label BIGINT) AS label,
  (label VARCHAR) AS label,
  (label) AS relcomp_to_canonical_string(label);

-- The join key: an integer, or bytes, which no cast or collation affects. The missing label
-- becomes 0, or a byte that no text holds.
CREATE OR REPLACE MACRO relcomp_to_join_key
  (label BIGINT) AS coalesce(label, 0),
  (label) AS coalesce(encode(label), '\xFF'::BLOB);

-- A text without its collation.
CREATE OR REPLACE MACRO relcomp_remove_collation
  (label VARCHAR) AS (CASE WHEN typeof(label) = 'VARCHAR' THEN label END) COLLATE "C",
  (label) AS NULL;


-- One table.

-- The rows of `source` that have positive weight. `name` identifies it in error messages.
-- If `is_relation`, the table may lack the column p, and is then a set of rows.
-- "relcomp one" is a variable with a single label, so that no list of variables is ever empty.
-- "relcomp p" is the weight where the table has no such column.
CREATE OR REPLACE MACRO relcomp_read_rows(source, name, weight, is_relation) AS TABLE
  FROM (
    SELECT
      relcomp_normalize_label(
        COLUMNS(lambda c: lower(c) IS DISTINCT FROM lower(weight) AND c <> 'relcomp p')
      ) AS '\0 #',
      coalesce(UNPACK(coalesce(
        TRY_CAST(COLUMNS(lambda c: lower(c) IN (lower(weight), 'relcomp p')) AS DOUBLE),
        'NaN'::DOUBLE
      ))) AS p
    FROM (
      SELECT *, 1 AS "relcomp one",
        CASE WHEN weight IS NULL OR (is_relation AND weight = 'p') THEN 1
          ELSE '-Infinity'::DOUBLE END AS "relcomp p"
      FROM query_table(source)
    )
  )
  WHERE CASE
    WHEN p >= 0 AND p < 'Infinity'::DOUBLE THEN p > 0
    WHEN p = '-Infinity'::DOUBLE THEN error(format(
      'relcomp: {} has no usable weight column {}. Name it with weight := or right_weight :=, '
      || 'or count each row once with weight := NULL.', name, weight))
    ELSE error(format(
      'relcomp: the weight column {} of {} holds {}. A weight is a finite number, 0 or more.',
      weight, name,
      CASE WHEN isnan(p) THEN 'a missing value or one that is no number' ELSE p::VARCHAR END))
  END;

-- The macros do not check that a total equals its parts, so they know fewer names than Python does.
CREATE OR REPLACE MACRO relcomp_total_word_pattern() AS
  '(?:(?:grand|sub)[ -]?)?tota(?:ls?|al|le|lt|ux)|(?:ins)?gesamt|zusammen|ogółem|razem'
  '|yhteensä|celkem|összesen|i alt|итого|всего|合計|合计|总计|総数';

CREATE OR REPLACE MACRO relcomp_generic_name_pattern() AS
  '\(?all\)?|alle|tous|todos|ensemble|overall|summ?e?|_t|tot|both(?: sexes)?|persons';

-- Whether a label is named like a total: exactly ('Total', 'Insgesamt') or loosely ('All ages').
-- A word ends at any character outside `letters`. A smaller class compiles faster.
CREATE OR REPLACE MACRO relcomp_is_total_name(label, is_exact, letters) AS regexp_matches(
  lower(trim(label)),
  format(
    CASE
      WHEN is_exact THEN '^(?:{0})(?: stated| responses)?\s*(?:$|[-–:,(*])'
      ELSE '(?:^|[^{1}])(?:{0})(?:$|[^{1}])|^all |^(?:{2})$'
    END,
    relcomp_total_word_pattern(), letters, relcomp_generic_name_pattern()
  )
);

-- Raises if a label is a total: it has an exact name and the heaviest row, or a loose name and half
-- of the weight. Totals are among the heaviest rows, so the table is scanned again only if such a
-- name occurs there. DuckDB selects up to 50 heaviest rows from the weight column alone, provided
-- that no filter lies between the sort and the table.
-- Of the columns named "relcomp w", the first is the weight if there is one. A cell is [variable,
-- label]. A CTE that is not read is not bound, and a pattern that varies is compiled only if used.
CREATE OR REPLACE MACRO relcomp_check_no_total(source, name, weight, totals) AS (
  WITH
    relcomp_raw AS NOT MATERIALIZED (
      SELECT *,
        TRY_CAST(COLUMNS(lambda c: lower(c) IN (lower(weight), 'relcomp p')) AS DOUBLE)
          AS "relcomp w"
      FROM (SELECT *, 0 AS "relcomp p" FROM query_table(source)) AS "relcomp row"
      WHERE typeof("relcomp row") LIKE '%VARCHAR%' OR typeof("relcomp row") LIKE '%ENUM%'
    ),
    relcomp_error AS (
      SELECT count(error(format(
        'relcomp: {} has a total, which would count the other rows twice: ''{}'' in the column {}. '
        'Filter it out in a view, or pass totals := ''keep'' if it is a category.',
        name, cell[2], cell[1]
      ))) = 0
      FROM (
        SELECT cell, sum(label_p) / sum(p) AS share, max(label_p) = max(p) AS is_heaviest
        FROM (
          SELECT "relcomp cell" AS cell, "relcomp w" AS p,
            CASE WHEN list_contains(
              [UNPACK([alias(COLUMNS(* EXCLUDE ("relcomp cell"))),
                COLUMNS(* EXCLUDE ("relcomp cell"))::VARCHAR])],
              "relcomp cell"
            ) THEN "relcomp w" END AS label_p
          FROM relcomp_raw, (
            SELECT DISTINCT cell AS "relcomp cell"
            FROM (
              SELECT unnest([UNPACK([alias(COLUMNS(*)), COLUMNS(*)::VARCHAR])]) AS cell
              FROM (FROM relcomp_raw ORDER BY "relcomp w" DESC LIMIT 50)
            )
            WHERE relcomp_is_total_name(cell[2], false, 'a-z')
          )
        )
        GROUP BY cell
      )
      WHERE (abs(share - 0.5) < 0.005 OR (share < 1 AND is_heaviest))
        AND relcomp_is_total_name(cell[2], abs(share - 0.5) >= 0.005, 'a-zß-ɏͰ-ӿ぀-鿿')
    ),
    relcomp_keep AS (SELECT true)
  FROM query_table(CASE
    WHEN totals = 'keep' OR (totals = 'error' AND weight IS NULL) THEN 'relcomp_keep'
    WHEN totals = 'error' THEN 'relcomp_error'
    ELSE error('relcomp: totals is ''error'' or ''keep''. To drop them, filter them in a view.')
  END)
);

-- Sums equal configurations. The second grouping key of a text separates 'Aa' from 'aa' even under
-- a collation. Without one it is a duplicate, which DuckDB removes. A constant is not a key.
CREATE OR REPLACE MACRO relcomp_sum_duplicates(weighted) AS TABLE
  SELECT COLUMNS(' #$'), p FROM (
    SELECT * REPLACE (1 AS "relcomp one #", sum(p) AS p),
      relcomp_remove_collation(COLUMNS('(?s)^(.*) #$')) AS '\1 bytes'
    FROM query_table(weighted)
    GROUP BY ALL
    HAVING sum(p) > 0
  );

CREATE OR REPLACE MACRO relcomp_read_table(source, name, weight, is_relation) AS TABLE
  WITH relcomp_weighted AS (FROM relcomp_read_rows(source, name, weight, is_relation))
  FROM relcomp_sum_duplicates('relcomp_weighted');

-- Like relcomp_read_table, but grouped by `variables` only.
CREATE OR REPLACE MACRO relcomp_read_marginal(source, name, variables, weight, is_relation) AS TABLE
  WITH relcomp_selected AS (
    SELECT p, COLUMNS([coalesce(v, 'relcomp one') || ' #' FOR v IN list_append(variables, NULL)])
    FROM relcomp_read_rows(source, name, weight, is_relation)
  )
  FROM relcomp_sum_duplicates('relcomp_selected');

-- A select list that restores the names of `variables`, in their order.
CREATE OR REPLACE MACRO relcomp_build_select_list(variables) AS CASE
  WHEN list_unique([lower(v) FOR v IN variables::VARCHAR[]]) = len(variables)
    THEN [format('"{0} #" AS "{0}"', replace(v, '"', '""')) FOR v IN variables::VARCHAR[]]
  ELSE error('relcomp: name the variables in a list, and each of them once.')
END;

CREATE OR REPLACE MACRO relcomp_restore_names(weighted) AS TABLE
  SELECT COLUMNS('(?s)^(.*?)(?: #)?$') AS '\1'
  FROM (SELECT * EXCLUDE ("relcomp one #") FROM query_table(weighted));

CREATE OR REPLACE MACRO relcomp_check_not_p(name) AS CASE
  WHEN lower(name) = 'p #'
    THEN error('relcomp: the variable p clashes with the result''s column p. Rename it in a view.')
  ELSE true
END;

CREATE OR REPLACE MACRO relcomp_check_total_weight(total, name) AS CASE
  WHEN total < 'Infinity'::DOUBLE THEN true
  WHEN total IS NULL THEN error(format('relcomp: {} has no row of positive weight.', name))
  ELSE error(format('relcomp: the weights of {} have no finite sum.', name))
END;


-- Two tables. A macro cannot list their columns, but in a subquery the second column of one name
-- gets the suffix _1. That shows which variables are shared, and which are new.

CREATE OR REPLACE MACRO relcomp_resolve_right_weight(weight, right_weight) AS
  CASE WHEN right_weight = '' THEN weight ELSE right_weight END;

CREATE OR REPLACE MACRO relcomp_check_pair_no_total(
  s_rows, t_rows, s, t, weight, right_weight, totals
) AS
  relcomp_check_no_total(s_rows, s, weight, totals)
  AND relcomp_check_no_total(t_rows, t, relcomp_resolve_right_weight(weight, right_weight), totals);

-- The rows of `source`, with a column "x key" for each variable x that `other` shares. The union
-- adds no row. It gives each key a type that holds the labels of both tables, and puts the keys in
-- the left table's order. "relcomp nulls key" distinguishes a missing label from 0, and gives
-- tables without a shared variable a column to join on.
CREATE OR REPLACE MACRO relcomp_add_join_keys(source, other, is_left) AS TABLE
  WITH
    relcomp_own AS (
      SELECT COLUMNS(' #$'), relcomp_to_comparable(COLUMNS('(?s)^(.*) @_1$')) AS '\1 =', p
      FROM (
        FROM (SELECT COLUMNS('(?s)^(.*) #$') AS '\1 @' FROM query_table(other) LIMIT 0)
        RIGHT JOIN (SELECT COLUMNS('(?s)^(.*) #$') AS '\1 @', * FROM query_table(source)) ON true
      )
    ),
    relcomp_other AS (
      SELECT relcomp_to_comparable(COLUMNS('(?s)^(.*) @_1$')) AS '\1 ='
      FROM (
        FROM (SELECT COLUMNS('(?s)^(.*) #$') AS '\1 @' FROM query_table(source) LIMIT 0),
          (SELECT COLUMNS('(?s)^(.*) #$') AS '\1 @' FROM query_table(other) LIMIT 0)
      )
    )
  SELECT * EXCLUDE ("relcomp one key") FROM (
    SELECT COLUMNS(' #$'), relcomp_to_join_key(COLUMNS('(?s)^(.*) =$')) AS '\1 key',
      hash(UNPACK(COLUMNS(' =$') IS NOT DISTINCT FROM NULL)) AS "relcomp nulls key", p
    FROM query_table(CASE
      WHEN is_left THEN ['relcomp_own', 'relcomp_other'] ELSE ['relcomp_other', 'relcomp_own']
    END, true)
  );

-- The natural join: the left table's variables, the right one's others, and the weights' product.
CREATE OR REPLACE MACRO relcomp_join_on_keys(keyed_left, keyed_right) AS TABLE
  SELECT COLUMNS(' #$'), p FROM (
    SELECT COLUMNS('(?s)^(.*) [#>]$') AS '\1 #', p * q AS p
    FROM query_table(keyed_left)
    NATURAL JOIN (
      SELECT COLUMNS('(?s)^(.*) #$') AS '\1 >', COLUMNS(' key$'), p AS q
      FROM query_table(keyed_right)
    )
  );

-- The bytes of a text key; or NULL for an integer key.
CREATE OR REPLACE MACRO relcomp_get_key_bytes
  (key BLOB) AS key,
  (key) AS NULL::BLOB;

-- A text without case and spaces. On printable ASCII, replace is twice as fast as the pattern.
CREATE OR REPLACE MACRO relcomp_fold_text(text) AS CASE
  WHEN regexp_matches(text, '[^ -~]') THEN regexp_replace(lower(text), '[\s\pZ]', '', 'g')
  ELSE replace(lower(text), ' ', '')
END;

-- The text of a key's bytes; or NULL for the missing label.
CREATE OR REPLACE MACRO relcomp_decode_key(key) AS decode(nullif(key, '\xFF'::BLOB));

-- Raises if a label of t that s lacks equals one of s except for case or spaces. If every row of s
-- has a match, t has both spellings. So the rows of s are read only if one has no match, or if two
-- labels of t are equal when folded.
CREATE OR REPLACE MACRO relcomp_check_no_near_match(pairs, margins, summary, s, t) AS (
  SELECT count(error(format(
    'relcomp: in the column {}, {} has the label ''{}'', but {} has ''{}'', which differs only by '
    'case or spaces. Spell them alike. If they do differ, filter that label out in a view.',
    variable[:-5], t, decode(unknown), s, decode(known)
  ))) = 0
  FROM (
    SELECT variable,
      min(label) FILTER (NOT is_left) AS unknown, min(label) FILTER (is_left) AS known
    FROM (
      SELECT variable, label, relcomp_decode_key(label) AS text, bool_or(is_left) AS is_left
      FROM (
        SELECT is_left,
          unnest([UNPACK(alias(COLUMNS(' key$')))]) AS variable,
          unnest([UNPACK(relcomp_get_key_bytes(COLUMNS(' key$')))]) AS label
        FROM (
          SELECT COLUMNS(' key$'), true AS is_left FROM query_table(pairs)
          UNION ALL BY NAME
          SELECT COLUMNS(' key$'), false AS is_left FROM query_table(margins)
        ) AS "relcomp row"
        WHERE typeof("relcomp row") LIKE '%BLOB%' AND EXISTS (
          SELECT 1 FROM query_table(summary) WHERE unmatched_count > 0
          UNION ALL
          SELECT 1
          FROM (
            SELECT relcomp_decode_key(label) AS text
            FROM (
              SELECT DISTINCT unnest([UNPACK(relcomp_get_key_bytes(COLUMNS(' key$')))]) AS label
              FROM query_table(margins)
            )
          )
          GROUP BY hash(relcomp_fold_text(text))
          HAVING count(text) > 1
        )
      )
      GROUP BY variable, label
    )
    GROUP BY variable, relcomp_fold_text(text)
    HAVING unknown IS NOT NULL AND known IS NOT NULL
  )
);

-- The left rows, normalised. `margin` is the weight of the matching right rows, or NULL if there
-- are none. Such a row raises unless `on_unmatched` is 'keep'; 'count' puts their number in the
-- message. Every row depends on the checks, including `precondition`, so LIMIT cannot skip them.
CREATE OR REPLACE MACRO relcomp_match_margins(
  keyed_left, keyed_right, s, t, precondition, on_unmatched
) AS TABLE
  WITH
    relcomp_margin AS MATERIALIZED (
      SELECT COLUMNS(' key$'), sum(p) AS margin
      FROM query_table(keyed_right)
      WHERE relcomp_check_not_p(alias(COLUMNS('(?i)^(p|relcomp one) #$')))
      GROUP BY ALL
    ),
    relcomp_pairs AS MATERIALIZED (FROM query_table(keyed_left) NATURAL LEFT JOIN relcomp_margin),
    relcomp_summary AS MATERIALIZED (
      SELECT sum(p) AS total, count(*) - count(margin) AS unmatched_count
      FROM relcomp_pairs
      WHERE relcomp_check_not_p(alias(COLUMNS('(?i)^(p|relcomp one) #$')))
    )
  SELECT COLUMNS(' (#|key)$'), p / total AS p, margin
  FROM (
    SELECT total
    FROM relcomp_summary
    WHERE CASE
      WHEN NOT (
        precondition AND relcomp_check_total_weight(total, s)
        AND (SELECT relcomp_check_total_weight(max(margin), t) FROM relcomp_margin)
        AND relcomp_check_no_near_match('relcomp_pairs', 'relcomp_margin', 'relcomp_summary', s, t)
      ) THEN false
      WHEN unmatched_count = 0 OR on_unmatched = 'keep' THEN true
      ELSE error(format(
        'relcomp: {0} and {1} are not composable: {1} has no match for {2} of the rows of {0}. '
        'unmatched lists them.',
        s, t, CASE WHEN on_unmatched = 'count' THEN unmatched_count::VARCHAR ELSE 'some' END
      ))
    END
  )
  LEFT JOIN relcomp_pairs ON true;

-- relcomp_match_margins on the two source tables.
CREATE OR REPLACE MACRO relcomp_match_tables(s_rows, t_rows, s, t, weight, right_weight, totals)
AS TABLE
  WITH
    relcomp_f AS NOT MATERIALIZED (FROM relcomp_read_table(s_rows, s, weight, false)),
    relcomp_g AS NOT MATERIALIZED (
      FROM relcomp_read_rows(t_rows, t, relcomp_resolve_right_weight(weight, right_weight), false)
    ),
    relcomp_left AS (FROM relcomp_add_join_keys('relcomp_f', 'relcomp_g', true)),
    relcomp_right AS (FROM relcomp_add_join_keys('relcomp_g', 'relcomp_f', false))
  FROM relcomp_match_margins('relcomp_left', 'relcomp_right', s, t,
    relcomp_check_pair_no_total(s_rows, t_rows, s, t, weight, right_weight, totals), 'keep'
  );


-- The composition of two tables without repeated rows: s and t, or their marginals.
CREATE OR REPLACE MACRO relcomp_compose_pair(s_rows, t_rows, s, t, precondition, on_unmatched)
AS TABLE
  WITH
    relcomp_left AS (FROM relcomp_add_join_keys(s_rows, t_rows, true)),
    relcomp_right AS MATERIALIZED (FROM relcomp_add_join_keys(t_rows, s_rows, false)),
    relcomp_scaled AS (
      SELECT COLUMNS(' (#|key)$'), p / margin AS p
      FROM relcomp_match_margins('relcomp_left', 'relcomp_right', s, t, precondition, on_unmatched)
    )
  FROM relcomp_join_on_keys('relcomp_scaled', 'relcomp_right');


-- Several tables. Each step drops the variables that nothing after it needs.

-- An empty table with the variables of both tables.
CREATE OR REPLACE MACRO relcomp_union_variables(first_table, second_table) AS TABLE
  SELECT COLUMNS(' #$')
  FROM (FROM query_table(first_table) AS a, query_table(second_table) AS b)
  LIMIT 0;

-- The marginal of `source` on the variables that it shares with either of the other tables.
CREATE OR REPLACE MACRO relcomp_marginalize_to_shared(source, first_table, second_table) AS TABLE
  WITH relcomp_selected AS (
    SELECT COLUMNS('(?s)^(.*) @_1$') AS '\1 #', p
    FROM (
      FROM (
        SELECT COLUMNS('(?s)^(.*) #$') AS '\1 @'
        FROM relcomp_union_variables(first_table, second_table)
      )
      RIGHT JOIN (SELECT COLUMNS('(?s)^(.*) #$') AS '\1 @', p FROM query_table(source)) ON true
    )
  )
  FROM relcomp_sum_duplicates('relcomp_selected');

-- One step. The table `later_variables` has the variables that are needed after it.
CREATE OR REPLACE MACRO relcomp_compose_step(later_variables, s_rows, t_rows, s, t, precondition)
AS TABLE
  WITH
    relcomp_f AS (FROM relcomp_marginalize_to_shared(s_rows, t_rows, later_variables)),
    relcomp_g AS (FROM relcomp_marginalize_to_shared(t_rows, s_rows, later_variables))
  FROM relcomp_compose_pair('relcomp_f', 'relcomp_g', s, t, precondition, 'raise');

CREATE OR REPLACE MACRO relcomp_quote_literal(text) AS
  coalesce('''' || replace(text::VARCHAR, '''', '''''') || '''', 'NULL');

-- The text of the query. For table 2, relcomp_rows2 has the rows, relcomp_step2 is composed up to
-- it, and relcomp_after2 has the variables that are needed after it.
CREATE OR REPLACE MACRO relcomp_build_chain_sql(names, weights, totals, keep) AS list_extract([
  concat(
    array_to_string([
      format('WITH relcomp_t{} AS NOT MATERIALIZED (FROM query_table({})) FROM (',
        t['i'], t['name'])
      FOR t IN tables
    ], ''),
    'WITH ',
    array_to_string([
      format('relcomp_rows{0} AS NOT MATERIALIZED (
        FROM relcomp_read_rows(''relcomp_t{0}'', {1}, {2}, false)),',
        t['i'], t['name'], t['weight'])
      FOR t IN tables
    ], ''),
    format('relcomp_after{} AS MATERIALIZED (SELECT COLUMNS('' #$'') FROM ({}) LIMIT 0),',
      len(tables),
      CASE
        WHEN keep IS NULL
          THEN 'FROM ' || array_to_string(['relcomp_rows' || t['i'] FOR t IN tables], ', ')
        ELSE 'SELECT ' || array_to_string([
          format('true AS "{} #"', replace(v, '"', '""'))
          FOR v IN list_append(keep::VARCHAR[], 'relcomp one')
        ], ', ')
      END
    ),
    array_to_string([
      format('relcomp_after{0} AS MATERIALIZED (
        FROM relcomp_union_variables(''relcomp_rows{1}'', ''relcomp_after{1}'')),', i - 1, i)
      FOR i IN range(len(tables), 2, -1)
    ], ''),
    'relcomp_step1 AS NOT MATERIALIZED (FROM relcomp_rows1),',
    array_to_string([
      format('relcomp_step{0} AS (FROM relcomp_compose_step(
        ''relcomp_after{0}'', ''relcomp_step{1}'', ''relcomp_rows{0}'', {2}, {3}, {4})),',
        t['i'], t['i'] - 1, relcomp_quote_literal(array_to_string(names[:t['i'] - 1], ' ▷ ')),
        t['name'], concat(CASE WHEN t['i'] = 2 THEN tables[1]['check'] || ' AND ' END, t['check'])
      )
      FOR t IN tables[2:]
    ], ''),
    CASE
      WHEN keep IS NULL THEN format('relcomp_result AS (FROM relcomp_step{})
        FROM relcomp_restore_names(''relcomp_result'')', len(tables))
      ELSE format('relcomp_result AS (
          FROM relcomp_marginalize_to_shared(
            ''relcomp_step{0}'', ''relcomp_after{0}'', ''relcomp_after{0}'')
        ) SELECT {1} FROM relcomp_result',
        len(tables), array_to_string(relcomp_build_select_list(keep) || ['p'], ', '))
    END,
    repeat(') LIMIT ALL', len(tables))
  )
  FOR tables IN [CASE
    WHEN len(names) < 2 OR list_count(names) < len(names) OR names IS NULL
      THEN error('relcomp: compose takes two tables, or a list of two or more.')
    WHEN len(names) > 50 THEN error(
      'relcomp: DuckDB takes too long to plan a composition of over 50 tables. Compose the first '
      || '50 into a table, keeping what the others share, and go on from that.')
    WHEN len(weights) <> len(names)
      THEN error('relcomp: a list of weights has one column for each table, and no right_weight.')
    ELSE list_transform(names, lambda name, i: {
      'i': i,
      'name': relcomp_quote_literal(name),
      'weight': relcomp_quote_literal(weights[i]),
      'check': format('relcomp_check_no_total(''relcomp_t{}'', {}, {}, {})',
        i, relcomp_quote_literal(name), relcomp_quote_literal(weights[i]),
        relcomp_quote_literal(totals))
    })
  END]
], 1);

-- One text or a list of them, as a list.
CREATE OR REPLACE MACRO relcomp_to_list(texts) AS
  CASE WHEN typeof(texts) LIKE '%[]' THEN texts::VARCHAR[] ELSE [texts::VARCHAR] END;


-- The public macros. Each opens its input tables itself, because DuckDB 2 rejects nested expansion
-- of a macro, and an input view may use the same internal macros. The check for totals also reads
-- the inputs. NOT MATERIALIZED makes DuckDB compute a composed view again instead of buffering it.
-- With LIMIT ALL, DuckDB rescans a CTE that only reads tables, and materializes one with a macro.
-- `install_macros` recognizes these macros by the CTE relcomp_t, so each must have it.

CREATE OR REPLACE MACRO marginal(t, variables, weight := 'p', totals := 'error') AS TABLE
  WITH relcomp_t AS NOT MATERIALIZED (FROM query_table(t))
  FROM (
    WITH
      relcomp_sums AS MATERIALIZED (
        FROM relcomp_read_marginal('relcomp_t', t, variables, weight, false)
      ),
      relcomp_result AS (
        SELECT COLUMNS(' #$'), p / total AS p
        FROM (
          SELECT sum(p) AS total FROM relcomp_sums
          HAVING relcomp_check_total_weight(sum(p), t)
            AND relcomp_check_no_total('relcomp_t', t, weight, totals)
        )
        LEFT JOIN relcomp_sums ON true
        WHERE relcomp_check_not_p(alias(COLUMNS('(?i)^(p|relcomp one) #$')))
      )
    FROM query(format(
      'SELECT {} FROM relcomp_result',
      list_aggr(relcomp_build_select_list(variables) || ['p'], 'string_agg')
    ))
  )
  LIMIT ALL;

CREATE OR REPLACE MACRO projection(t, variables, weight := 'p') AS TABLE
  WITH
    relcomp_t AS (FROM query_table(t)),
    relcomp_result AS (FROM relcomp_read_marginal('relcomp_t', t, variables, weight, true))
  FROM query(CASE
    WHEN len(variables) = 0 THEN error('relcomp: a projection needs at least one variable.')
    ELSE format(
      'SELECT {} FROM relcomp_result', list_aggr(relcomp_build_select_list(variables), 'string_agg')
    )
  END);

CREATE OR REPLACE MACRO natural_join(s, t, weight := 'p', right_weight := '') AS TABLE
  WITH
    relcomp_s AS NOT MATERIALIZED (FROM query_table(s)),
    relcomp_t AS NOT MATERIALIZED (FROM query_table(t)),
    relcomp_f AS NOT MATERIALIZED (FROM relcomp_read_table('relcomp_s', s, weight, true)),
    relcomp_g AS NOT MATERIALIZED (
      FROM relcomp_read_table(
        'relcomp_t', t, relcomp_resolve_right_weight(weight, right_weight), true
      )
    ),
    relcomp_left AS MATERIALIZED (FROM relcomp_add_join_keys('relcomp_f', 'relcomp_g', true)),
    relcomp_right AS MATERIALIZED (FROM relcomp_add_join_keys('relcomp_g', 'relcomp_f', false))
  SELECT COLUMNS('(?s)^(.*) #$') AS '\1'
  FROM (
    SELECT * EXCLUDE ("relcomp one #") FROM relcomp_join_on_keys('relcomp_left', 'relcomp_right')
  );

-- Only the CTE that is read is bound, so a plain pair of tables skips building the query's text.
CREATE OR REPLACE MACRO compose(
  s, t := NULL, weight := 'p', right_weight := '', totals := 'error', keep := NULL
) AS TABLE
  WITH
    relcomp_pair AS (
      WITH relcomp_s AS NOT MATERIALIZED (FROM query_table(s)) FROM (
        WITH relcomp_t AS NOT MATERIALIZED (FROM query_table(t)) FROM (
          WITH
            relcomp_f AS (FROM relcomp_read_table('relcomp_s', s, weight, false)),
            relcomp_g AS (
              FROM relcomp_read_table(
                'relcomp_t', t, relcomp_resolve_right_weight(weight, right_weight), false
              )
            ),
            relcomp_result AS (
              FROM relcomp_compose_pair('relcomp_f', 'relcomp_g', s, t,
                relcomp_check_pair_no_total(
                  'relcomp_s', 'relcomp_t', s, t, weight, right_weight, totals
                ),
                'count'
              )
            )
          FROM relcomp_restore_names('relcomp_result')
        ) LIMIT ALL
      ) LIMIT ALL
    ),
    relcomp_chain AS (
      FROM query(list_extract([
        relcomp_build_chain_sql(
          names,
          CASE
            WHEN typeof(weight) LIKE '%[]' AND right_weight = '' THEN weight::VARCHAR[]
            WHEN typeof(weight) LIKE '%[]' THEN []
            ELSE [weight::VARCHAR]
              || [relcomp_resolve_right_weight(weight::VARCHAR, right_weight) FOR name IN names[2:]]
          END,
          totals,
          keep
        )
        FOR names IN [relcomp_to_list(s) || CASE WHEN t IS NULL THEN [] ELSE relcomp_to_list(t) END]
      ], 1))
    )
  FROM query_table(CASE
    WHEN keep IS NOT NULL OR t IS NULL OR concat(typeof(s), typeof(t), typeof(weight)) LIKE '%[]%'
      THEN 'relcomp_chain'
    ELSE 'relcomp_pair'
  END);

CREATE OR REPLACE MACRO composable(s, t, weight := 'p', right_weight := '', totals := 'error') AS (
  WITH
    relcomp_s AS NOT MATERIALIZED (FROM query_table(s)),
    relcomp_t AS NOT MATERIALIZED (FROM query_table(t))
  SELECT count(margin) = count(*)
  FROM relcomp_match_tables('relcomp_s', 'relcomp_t', s, t, weight, right_weight, totals)
  LIMIT ALL
);

CREATE OR REPLACE MACRO unmatched(s, t, weight := 'p', right_weight := '', totals := 'error')
AS TABLE
  WITH
    relcomp_s AS NOT MATERIALIZED (FROM query_table(s)),
    relcomp_t AS NOT MATERIALIZED (FROM query_table(t)),
    relcomp_result AS (
      SELECT COLUMNS(' #$'), p
      FROM relcomp_match_tables('relcomp_s', 'relcomp_t', s, t, weight, right_weight, totals)
      WHERE margin IS NULL
    )
  FROM relcomp_restore_names('relcomp_result')
  LIMIT ALL;
