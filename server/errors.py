"""Failures in OpenAI's form."""

import logging
from typing import Any

from starlette.responses import JSONResponse

from mobilize.chat.chat import ContextFullError
from mobilize.chat.conversation import RefusedError
from mobilize.chat.prompts import TemplateError
from mobilize.errors import BadInputError, CheckFailedError, PlatformError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
# The status and the code of each of a chat's errors. The first class that fits applies.
_OF_A_CHAT = {
    ContextFullError: (400, "context_length_exceeded"),
    TemplateError: (400, "template_refused"),
    BadInputError: (400, None),
    CheckFailedError: (422, "invalid_reply"),
    RefusedError: (500, "runtime_error"),
    PlatformError: (503, "device_unavailable"),
}

log = logging.getLogger(__name__)


class ApiError(Exception):
    """A failure with its HTTP status. `param` is the parameter of the request that is at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        for kind, (status, code) in _OF_A_CHAT.items():
            if isinstance(error, kind):
                return cls(status, str(error), code=code)
        log.debug("A request failed", exc_info=error)
        return cls(500, f"Unexpected {type(error).__name__}: {error}. Serve with --verbose to see where.")

    def document(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.document(), self.status, _HEADERS.get(self.status))
