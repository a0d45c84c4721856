"""Tracing the NumPy code around a network: connectors, preprocessors and wrappers."""
