"""RLlib's older stack: Policy classes around ModelV2 networks."""
