"""Building the user's model and tracing it."""
