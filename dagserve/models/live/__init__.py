"""Models that change while they serve: versions, reloading and sources at a URL."""
