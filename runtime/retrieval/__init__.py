"""Search by embedding: galleries and nearest neighbors."""
