"""The whole path in one command: download, export, build, serve, detect and draw."""
