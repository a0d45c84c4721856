"""The Open Inference Protocol, version 2, over REST, with the binary tensor extension."""
