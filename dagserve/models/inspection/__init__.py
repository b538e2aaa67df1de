"""Explaining a model file without running it."""
