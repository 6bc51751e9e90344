"""Table input and output.

Rows move in one direction, as whole columns. `formats` reads a file or a data frame in blocks,
`row_cursor` cuts the blocks into a `RowBatch` of raw cells, and `row_parsing` converts each column
to its type. `table_writer` writes the predictions.
"""
