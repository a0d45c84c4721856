"""All code that runs under the user's Python, which may be 3.7 with only NumPy.

It imports nothing else of rlexport. Its imports are relative, since that Python knows it by another name.
"""
