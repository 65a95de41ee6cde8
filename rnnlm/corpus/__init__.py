"""From users' text to batches of ids."""
