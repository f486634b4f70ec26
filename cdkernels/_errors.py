class InputError(ValueError):
    """A fault in the user's files or settings. The command line reports it in one line."""
