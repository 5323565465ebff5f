"""What a harness of your own is made from. Its class runs on the host, and its program in the sandbox."""

from coral.harnesses.base import Harness, Install, Launch, Session, Step

__all__ = ["Harness", "Install", "Launch", "Session", "Step"]
