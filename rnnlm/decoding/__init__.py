"""Scoring, searching and sampling with a trained model."""
