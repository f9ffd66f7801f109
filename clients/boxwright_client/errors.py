"""Every error that Boxwright raises on purpose."""

# How a model that holds too much waiting work starts its refusal.
OVERLOADED = "the model is overloaded"


class BoxwrightError(Exception):
    """The root of the family. Its message names the cause and, where there is one, the fix."""


class InvalidInputError(BoxwrightError):
    """A picture, tensor or threshold that cannot be used. Sending it again will not help."""


class LoginRefusedError(InvalidInputError):
    """A camera has refused the user name or password in its address."""


class ModelNotFoundError(BoxwrightError):
    """The server has no such model, or has unloaded it."""


class ServerUnavailableError(BoxwrightError):
    """The server cannot be reached, is overloaded or is stopping. It may work later."""


class OverloadedError(ServerUnavailableError):
    """The model holds too much waiting work, and refused the request at once."""


class WrongPortError(ServerUnavailableError):
    """A gRPC client has reached an HTTP port, or the reverse."""


class RequestTimeoutError(BoxwrightError):
    """No answer came in time."""


class ServerError(BoxwrightError):
    """The server failed or refused for a reason that is not the picture's."""
