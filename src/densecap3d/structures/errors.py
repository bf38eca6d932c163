"""The error that a user can put right."""


class InputError(ValueError):
    """A bad file or setting. The message names it, gives the cause and, where there is one, the remedy."""


def printable(text: object, keep: str = "\n") -> str:
    r"""Text that is safe in a terminal: escapes and other invisible characters are spelt out, but `keep`.

    >>> print(printable("room\x1b[2J.ply"))
    room\x1b[2J.ply
    """
    if (text := str(text)).isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else repr(char)[1:-1] for char in text)


def require_positive(settings: object, *names: str) -> None:
    """Refuse settings in which one of these attributes is 0 or less. None passes."""
    for name in names:
        if (value := getattr(settings, name)) is not None and not value > 0:
            raise InputError(f"{name} must be above 0, not {value}")


def require_shares(settings: object, *names: str) -> None:
    """Refuse settings in which one of these attributes is not from 0 to 1."""
    for name in names:
        if not 0 <= (value := getattr(settings, name)) <= 1:
            raise InputError(f"{name} must be from 0 to 1, not {value}")


def require_rates(settings: object, *names: str) -> None:
    """Refuse settings in which one of these attributes is not from 0 to below 1."""
    for name in names:
        if not 0 <= (value := getattr(settings, name)) < 1:
            raise InputError(f"{name} must be from 0 to below 1, not {value}")
