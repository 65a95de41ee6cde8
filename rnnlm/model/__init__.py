"""The layer graph, its layers and the model file."""
