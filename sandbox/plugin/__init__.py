"""What runs a plugin's runtime in its sandbox. The host and it exchange JSON lines behind a mark."""
