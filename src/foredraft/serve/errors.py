"""Errors as OpenAI's API gives them."""


class ApiError(Exception):
    """An error for the client: an HTTP status, and a body in OpenAI's format."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        error = {"message": message, "type": _error_type(status), "param": param, "code": code}
        self.body = {"error": error}


def _error_type(status: int) -> str:
    if status == 401:
        return "authentication_error"
    if status == 429:
        return "rate_limit_error"
    return "server_error" if status >= 500 else "invalid_request_error"
