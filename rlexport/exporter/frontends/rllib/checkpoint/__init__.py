"""Reading the facts that a checkpoint's files record, with no guesses."""
