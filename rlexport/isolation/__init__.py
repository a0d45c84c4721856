"""Running code in another process, which may be under the user's own Python."""
