"""Nearest neighbours: exact, certified by error bounds, and approximate."""
