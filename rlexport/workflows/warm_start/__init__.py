"""The way back: from an artifact into an algorithm of today's RLlib."""
