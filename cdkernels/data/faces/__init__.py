"""Boxes, landmarks and the classes of expression sets."""
