"""The search objective for shared embedding spaces: one variant per branch, bounded in Recall@1."""
