"""The kinds of row that can be imported. Each module turns its kind into entries."""
