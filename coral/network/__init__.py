"""The only way out of a sandbox: an allow-list proxy on the host."""
