"""What runs inside containers, and the formats that it shares with the host. Standard library only.

Modules that every container loads avoid `typing`, `dataclasses` and `pathlib`: importing them would
double the time that a container's Python takes to start.
"""
