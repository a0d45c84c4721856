"""From plain data and a release's rules to a description that no longer knows of Ray."""
