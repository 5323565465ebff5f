class CoralError(Exception):
    """A fault that the user can act on. The message is shown as it is, with no traceback."""


class Refused(CoralError):
    """A request that was declined. Its message crosses to the caller, who may be an agent."""


class NotFound(Refused):
    """It names a harness, a tool or a tool call that is not there."""


class Busy(Refused):
    """The harness is at work, or there is no room for another."""


class NotGranted(Refused):
    """It asks for more than the operator has granted."""


class Unanswered(CoralError):
    """A harness's task ended with no answer, or its tool failed."""


class Halted(CoralError):
    """No agent of a run can go on."""
