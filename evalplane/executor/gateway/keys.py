"""The API key. It is read from the environment where it is used, and goes only into a header."""

import os

from evalplane.domain.errors import BadInput
from evalplane.domain.models import Endpoint
from evalplane.domain.text import MIN_SECRET_LENGTH

_MIN_PLAIN_SECRET_LENGTH = 20


class Key:
    def __init__(self, endpoint: Endpoint) -> None:
        name = endpoint.api_key_env
        self._value = os.environ.get(name, "").strip() if name else ""
        if not self._value and name not in (None, Endpoint().api_key_env):
            raise BadInput("the variable that --api-key-env names is not set. It takes a variable's name, not a key.")
        if not (self._value.isascii() and self._value.isprintable()):
            raise BadInput(f"{name} holds a character that a key cannot have")
        self.headers = {"Authorization": f"Bearer {self._value}"} if self._value else {}
        self.anthropic_headers = {"x-api-key": self._value} if self._value else {}
        # With an api-version, Azure takes only an Entra token, which is a JWT, as a bearer token.
        is_azure_key = self._value and not self._value.startswith("eyJ")
        self.azure_headers = {"api-key": self._value} if is_azure_key else self.headers

    def redact(self, text: str) -> str:
        """Servers repeat a key in their error messages."""
        return text.replace(self._value, "[key]") if len(self._value) >= MIN_SECRET_LENGTH else text

    def redact_answer(self, text: str) -> str:
        """Redacts the key unless it looks like a dummy, such as "placeholder", which a program may well contain."""
        is_mixed = any(map(str.isdigit, self._value)) and not self._value.isdigit()
        return self.redact(text) if is_mixed or len(self._value) >= _MIN_PLAIN_SECRET_LENGTH else text
