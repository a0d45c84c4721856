"""The HTTP and WebSocket transports."""
