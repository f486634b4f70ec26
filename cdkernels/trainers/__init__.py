"""Internal. The trainers behind the command line. They use only the package's public names."""
