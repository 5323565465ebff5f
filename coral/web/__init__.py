"""The dashboard and the JSON API. Both are projections of `coral.api`, served on loopback behind a token."""
