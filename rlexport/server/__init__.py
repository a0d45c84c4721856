"""Serving artifacts over HTTP and WebSockets."""
