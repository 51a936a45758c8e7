"""Turns every error into problem details (RFC 9457)."""

from http import HTTPStatus

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from evalplane.domain.base import own_words
from evalplane.domain.errors import BadInput, Conflict, DamagedArtifact, EvalplaneError, Forbidden, NotFound
from evalplane.domain.service import Problem
from evalplane.domain.text import shorten
from evalplane.server.responses import json_text

MEDIA_TYPE = "application/problem+json"

_STATUSES = ((NotFound, 404), (Conflict, 409), (Forbidden, 403), (BadInput, 422), (DamagedArtifact, 410))
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "2"}, 503: {"Retry-After": "1"}}


class Refusal(EvalplaneError):
    """An error that is specific to HTTP, and so carries its own status code."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


def problem(status: int, detail: str) -> Response:
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail)
    return Response(json_text(body), status, _HEADERS.get(status), MEDIA_TYPE)


def problem_response(error: Exception) -> Response | None:
    """Returns None for an unexpected error, which is a fault of the server."""
    if isinstance(error, Refusal):
        return problem(error.status, str(error))
    if isinstance(error, EvalplaneError):
        return problem(next((status for kind, status in _STATUSES if isinstance(error, kind)), 503), str(error))
    if isinstance(error, RequestValidationError):
        return problem(422, "; ".join(_cause(detail["loc"], detail["msg"]) for detail in error.errors()[:5]))
    if isinstance(error, HTTPException):
        return problem(error.status_code, error.detail)
    return problem(400, "the request broke off") if isinstance(error, ClientDisconnect) else None


def _cause(place: tuple[int | str, ...], message: str) -> str:
    """Describes a validation error without the value, which could be a misplaced secret."""
    return f"{shorten('.'.join(map(str, place[1:] or place)))}: {own_words(message)}"
