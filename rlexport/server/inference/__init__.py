"""Answering a request for actions, whichever transport carried it."""
