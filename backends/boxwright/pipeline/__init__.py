"""From decoded pictures to detections: their regions, tiles and second stage, on either device."""
