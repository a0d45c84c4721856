"""What runs beside the real RLlib: Python 3.7, any Ray, and none of rlexport's rules for releases."""
