"""Starting, watching and checking the real `tritonserver`."""
