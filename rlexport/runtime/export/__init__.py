"""Taking a policy to runtimes that know nothing of rlexport."""
