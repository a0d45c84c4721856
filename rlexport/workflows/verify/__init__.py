"""Checking an artifact against its probes and against RLlib."""
