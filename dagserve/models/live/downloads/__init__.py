"""Models at a URL, and their copies in the cache."""
