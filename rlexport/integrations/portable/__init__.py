"""The environment's side of an evaluation. It may run under `--python`: only NumPy and Python 3.7 are sure.

Imports are relative, because that Python knows this package under another name.
"""
