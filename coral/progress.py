"""How slow preparations report to whoever is waiting."""


class Progress:
    """Says nothing. The command line has versions that do."""

    def step(self, title: str) -> None:
        """A step that takes a while has begun."""

    def detail(self, line: str) -> None:
        """The current step's latest output. It may come from a sandbox."""

    def note(self, text: str) -> None:
        """Something that the operator should know."""
