"""One query for many *cases*, each of which is a record with its own evidence.

| Module | Job |
|---|---|
| `case_encoding` | Encode the records in the model's domains. |
| `case_query`, `factor_relevance`, `case_feasibility` | Select the factors that each case needs. |
| `case_strategy` | Choose between SQL and arrays. |
| `batch_elimination`, `case_batch` | Eliminate variables in SQL. |
| `evidence_restriction`, `support_merging`, `case_classes` | Build the tables of those steps. |
| `circuit_plan`, `arithmetic_circuit` | Plan and build a circuit that eliminates them in arrays. |
| `dense_gates`, `sparse_gates`, `circuit_messages` | Compute the steps of that circuit. |
| `circuit_evaluation` | Run those steps on partitions of the cases. |
| `case_posteriors`, `prediction` | Assemble the results. |
"""
