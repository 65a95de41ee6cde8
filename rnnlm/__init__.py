"""Recurrent language models: train them, and put them to work."""

__version__ = "0.1.0"
