"""The page of `mmedge evaluate --html`. `page.py` lists its sections."""
