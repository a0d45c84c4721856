"""Playing episodes, in this process or on workers."""
