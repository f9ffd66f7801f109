"""From files, streams and webcams to each frame's detections. The server decodes with these modules too."""
