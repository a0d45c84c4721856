"""RLlib checkpoints, from Ray 0.7 on."""
