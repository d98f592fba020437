"""What a dataset holds and what is wrong with it, for the terminal, as JSON or as a page. Imports no torch."""
