"""One reader for each table format. Each produces a header, then rows of Python values."""
