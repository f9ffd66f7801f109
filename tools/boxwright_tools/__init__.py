"""The `boxwright` command, and the packages that do its work."""
