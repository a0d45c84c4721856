"""Showing that an artifact acts as RLlib does."""
