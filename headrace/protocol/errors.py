"""Errors that a caller sees. Each has a stable `code` and an HTTP status."""

from typing import Any


class HeadraceError(Exception):
    """Base of Headrace's errors. `param` names the request field at fault, if one is."""

    status = 500
    code = "internal_error"

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code or self.code

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message, self.param, self.code)


class InvalidRequestError(HeadraceError):
    status = 400
    code = "invalid_request"


class PromptTooLongError(InvalidRequestError):
    code = "context_length_exceeded"

    def __init__(self, *arguments: Any, num_tokens: int = 0, limit: int = 0) -> None:
        super().__init__(*arguments)
        self.num_tokens, self.limit = num_tokens, limit


class AuthenticationError(HeadraceError):
    status = 401
    code = "invalid_api_key"


class ForbiddenError(AuthenticationError):
    """The route needs the admin key, and the cluster has none or was given an API key."""

    status = 403
    code = "admin_key_required"


class NotFoundError(HeadraceError):
    status = 404
    code = "not_found"


class TooLargeError(HeadraceError):
    status = 413
    code = "request_too_large"


class QueueFullError(HeadraceError):
    status = 429
    code = "queue_full"


class UnavailableError(HeadraceError):
    """The cluster is starting, or a part of it cannot be reached."""

    status = 503
    code = "unavailable"


class StreamError(HeadraceError):
    """A stream ended with an `error` event."""


class StartupError(HeadraceError):
    """A cluster or an engine cannot start with these settings."""

    code = "startup_failed"


def error_for_status(status: int) -> type[HeadraceError]:
    known = (InvalidRequestError, AuthenticationError, ForbiddenError, NotFoundError, TooLargeError)
    return next(
        (kind for kind in (*known, QueueFullError, UnavailableError) if kind.status == status), HeadraceError
    )
