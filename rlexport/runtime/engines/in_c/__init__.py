"""A policy's graphs as C99, for one row at a time: the `c` engine runs that code, and `export --to c` writes it."""
