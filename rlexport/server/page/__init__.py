"""The page at /, on which to try a policy."""
