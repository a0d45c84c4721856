"""Tune's trials and experiments: finding their checkpoints, configs and results."""
