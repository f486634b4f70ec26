"""Internal. The pictures that runs and commands draw."""
