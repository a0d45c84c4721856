"""What users do with an artifact besides serving it."""
