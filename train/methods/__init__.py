"""MAGNUM, MM-gFun and ConFu. `registry.py` lists them."""
