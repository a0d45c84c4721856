"""From files to plain data. Nothing that is read here is ever imported or called."""
