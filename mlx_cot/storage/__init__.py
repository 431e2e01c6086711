"""Memory-mapped columns and the cache that holds them. Nothing here knows what the columns mean."""
