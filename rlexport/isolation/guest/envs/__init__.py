"""The environment's side of an evaluation."""
