"""The policy IR, and its lowering to an artifact. It knows nothing of Ray."""
