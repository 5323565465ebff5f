"""Carries model calls from sandboxes to the operator's upstreams: screened, keyed, metered and capped."""
