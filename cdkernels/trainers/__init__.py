"""Internal. The training loop and the methods. They use the package's internal modules too."""
