"""Local and remote paths, archives and atomic writes."""
