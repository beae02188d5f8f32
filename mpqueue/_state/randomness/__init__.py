"""Random streams for workers, and for seeded jobs."""
