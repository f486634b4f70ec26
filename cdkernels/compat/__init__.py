"""The authors' names and arguments, for code that was written against theirs."""
