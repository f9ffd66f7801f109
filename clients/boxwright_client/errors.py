"""Every error that Boxwright raises on purpose."""


class BoxwrightError(Exception):
    """The root of the family. Its message names the cause and, where there is one, the fix."""


class InvalidInputError(BoxwrightError):
    """A picture, tensor or threshold that cannot be used. Sending it again will not help."""
