"""Finds the models in the folders of TensorFlow Serving and Triton, and what their configuration files ask for."""
