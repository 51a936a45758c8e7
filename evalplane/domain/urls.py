"""Helpers for URLs and HTTP proxies."""

from urllib.parse import urlsplit

OPENAI_URL = "https://api.openai.com/v1"


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


def proxy_for(url: str) -> str | None:
    """The proxy that the standard environment variables name for `url`. They may omit the proxy's scheme."""
    from urllib.request import getproxies, proxy_bypass  # Slow to import.

    parts = urlsplit(url)
    proxy = None if is_loopback(url) or proxy_bypass(parts.netloc) else getproxies().get(parts.scheme)
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"
