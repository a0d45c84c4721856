"""RLlib's newer stack: RLModules between ConnectorV2 pipelines."""
