"""Following a Tune experiment, and publishing its best checkpoints."""
