"""Internal. The networks that the trainers build."""
