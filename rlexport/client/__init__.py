"""A policy that runs on a server."""
