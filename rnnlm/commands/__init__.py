"""The commands other than `train` and `eval`. Each parses, calls one function and prints."""
