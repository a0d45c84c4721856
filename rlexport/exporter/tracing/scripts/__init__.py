"""What runs beside the user's code: Python 3.7 or later, with NumPy and the user's framework, and no rlexport."""
