"""From an artifact to actions."""
