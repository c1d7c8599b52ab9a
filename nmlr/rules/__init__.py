"""Decision rules, one to a file."""
