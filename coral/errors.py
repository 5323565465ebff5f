class CoralError(Exception):
    """A fault that the user can act on. The message is shown as it is, with no traceback."""


class Refused(CoralError):
    """A request that was declined. Its message crosses to the caller, who may be an agent."""
