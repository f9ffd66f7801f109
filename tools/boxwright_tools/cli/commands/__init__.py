"""One module for each subcommand, named after it and defining it as `command`."""
