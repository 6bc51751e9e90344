"""The search objective for any prediction task: a cascade of passes, bounded in its metric."""
