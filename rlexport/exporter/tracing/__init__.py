"""Turning the user's code into parts of the IR, and checking them against that code."""
