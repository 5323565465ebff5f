"""Containers on a Docker engine. Only this package imports `docker`, and it knows nothing of tasks."""
