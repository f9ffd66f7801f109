"""`detect` on videos and live sources: tracked, counted and drawn, in as many processes as they need."""
