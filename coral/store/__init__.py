"""Bare Git repositories that the host owns. Nothing here knows of agents."""
