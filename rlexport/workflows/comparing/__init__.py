"""Comparing two artifacts: their specs, their actions and their returns."""
