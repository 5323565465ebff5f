"""A run's append-only, hash-chained events, and the tables that they reduce to."""
