"""Having the installed RLlib's sampler answer given episodes."""
