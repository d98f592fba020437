"""The `diffpolicy` command. It parses arguments, calls the library and prints."""
