"""Decoding pickles, torch files and msgpack without running anything. It knows nothing of RLlib."""
