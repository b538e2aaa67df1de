"""A model's files: which they are, where copies go, and sealing them."""
