"""The error that a user can put right."""


class InputError(ValueError):
    """A bad file or setting. The message names it, gives the cause and, where there is one, the remedy."""
