"""The pictures of `eval --plots`."""
