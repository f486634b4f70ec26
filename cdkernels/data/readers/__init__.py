"""One reader for each kind of data set, and `layouts`, which chooses among them."""
