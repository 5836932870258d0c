"""COCO scoring of detections, models and runs."""
