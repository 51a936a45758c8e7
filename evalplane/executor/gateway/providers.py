"""What an endpoint's address says: who serves it, which API suits it, and the URL of each route."""

import re
from urllib.parse import quote, urlsplit

from evalplane.domain.models import Api

ROUTES: dict[Api, str] = {"chat": "chat/completions", "responses": "responses", "messages": "messages"}

OPENAI, AZURE, ANTHROPIC, GEMINI, VERTEX = "openai", "azure.ai.openai", "anthropic", "gcp.gemini", "gcp.vertex_ai"
OLLAMA = "ollama"

# The names are those of OpenTelemetry's GenAI conventions, where they have one.
_PROVIDERS = {
    r"(.+\.)?api\.openai\.com": OPENAI,
    r".+\.(openai|cognitiveservices)\.azure\.(com|us)": AZURE,
    r".+\.ai\.azure\.com": "azure.ai.inference",
    r"api\.anthropic\.com": ANTHROPIC,
    r"generativelanguage\.googleapis\.com": GEMINI,
    r"(.+-)?aiplatform\.googleapis\.com": VERTEX,
    r"bedrock.+\.(amazonaws\.com|api\.aws)": "aws.bedrock",
    r"api\.deepseek\.com": "deepseek",
    r"api\.groq\.com": "groq",
    r"(api|codestral)\.mistral\.ai": "mistral_ai",
    r"api\.x\.ai": "x_ai",
    r"api\.cohere\.(ai|com)": "cohere",
    r"api\.perplexity\.ai": "perplexity",
    r"openrouter\.ai": "openrouter",
    r"api\.together\.(xyz|ai)": "together",
    r"api\.fireworks\.ai": "fireworks",
    r"api\.moonshot\.(ai|cn)": "moonshot_ai",
}
_OLLAMA_PORT = 11434
_ROUTES_THAT_NAME_AN_API: dict[str, Api] = {"responses": "responses", "messages": "messages"}


class Address:
    def __init__(self, base_url: str) -> None:
        self._parts = parts = urlsplit(base_url)
        self.host = parts.hostname or ""
        self.port = parts.port or (443 if parts.scheme == "https" else 80)
        self.has_api_version = bool(parts.query)  # An `Endpoint` allows no other query.
        parent, _, last = parts.path.rpartition("/")
        self.named_api = _ROUTES_THAT_NAME_AN_API.get(last)
        self.path = parent if self.named_api else parts.path
        self.provider = next((name for hosts, name in _PROVIDERS.items() if re.fullmatch(hosts, self.host)), None)
        if self.provider is None and self.has_api_version:
            self.provider = AZURE
        elif self.provider is None and self.port == _OLLAMA_PORT:
            self.provider = OLLAMA

    def url(self, route: str, model: str) -> str:
        path = self.path
        if self.has_api_version:
            # Azure serves completions under a deployment, and every other route above the deployments.
            path = path or "/openai"
            if not route.endswith("completions"):
                path = re.sub(r"/deployments/[^/]+$", "", path)
            elif path.endswith("/openai"):
                path += f"/deployments/{quote(model, safe='')}"
        return self._parts._replace(path=f"{path}/{route}").geturl()

    def server_url(self, route: str) -> str:
        """For a server's own routes, which lie beside /v1."""
        return self._parts._replace(path=f"{self.path.removesuffix('/v1')}/{route}").geturl()
