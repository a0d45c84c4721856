"""The sources that convert."""
