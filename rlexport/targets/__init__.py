"""Writing a policy for runtimes that know nothing of rlexport."""
