"""Which engines and devices work on this machine."""


def working_pairs() -> list[tuple[str, str]]:
    """Each (engine, device) that works here."""
    return [("onnxruntime", "cpu")]
