"""Tokens, for admins."""

from typing import Annotated

from fastapi import Response

from evalplane.control_plane.store import tokens
from evalplane.domain.service import NewToken, Page, Token, TokenRequest, token_id_in
from evalplane.server import guard
from evalplane.server.guard import TheService, needs
from evalplane.server.messages import as_json, as_page
from evalplane.server.routes import parameters
from evalplane.server.routes.parameters import Limit

router = guard.router("tokens")


@router.post("/tokens", status_code=201, response_model=NewToken, openapi_extra=needs("admin"))
def create_token(service: TheService, body: TokenRequest) -> Response:
    return as_json(tokens.create(service.database, body.role, body.owner), 201)


@router.get("/tokens", response_model=Page[Token], openapi_extra=needs("admin"))
def list_tokens(
    service: TheService, after: Annotated[str | None, parameters.after("[0-9a-f]{12}")] = None, limit: Limit = 100
) -> Response:
    return as_page(tokens.listed(service.database, after or "", limit + 1), limit, lambda token: token.id)


@router.delete("/tokens/{token_id}", response_model=Token, openapi_extra=needs("admin"))
def revoke_token(service: TheService, token_id: str) -> Response:
    """It takes effect at once. The owner's runs go on."""
    return as_json(tokens.revoke(service.database, token_id_in(token_id)))
