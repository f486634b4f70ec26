"""One package for each method. None of them imports another."""
