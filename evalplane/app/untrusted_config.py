"""Which settings are taken from an untrusted config. It is an allowlist, so a new setting is left out by default."""

import os
from collections.abc import Mapping
from typing import Any

from evalplane.app.notices import notify
from evalplane.domain.errors import BadInput
from evalplane.domain.limits import Limits
from evalplane.domain.models import Endpoint
from evalplane.domain.runs import Manifest, RunSpec
from evalplane.domain.text import shorten, size_text
from evalplane.domain.urls import OPENAI_URL, is_loopback

# The fields that identify the run, and its spending caps. The paths are opened only to compare digests.
_KEPT = {
    *("taskset", "options", "solver", "model", "answers_from", "sanitize", "tasks", "num_tasks", "repeats", "k"),
    *("labels", "cache", "generation", "budget", "dataset", "samples"),
}
_PACE = {"api", "stream", "timeout", "max_retries", "requests_per_second", "tokens_per_minute"}
_MAX_AT_ONCE = 64
_CEILINGS = {"memory": 16 << 30, "processes": 256, "disk": 1 << 30, "output": 1 << 30}
_FLAGS = {"processes": "--process-limit"}


def vetted_spec(spec: RunSpec, manifest: Manifest) -> RunSpec:
    """Keeps only the allowed settings: no address, key variable, Python, cluster or sandbox."""
    at_once = min(spec.concurrency, _MAX_AT_ONCE) if spec.model and spec.concurrency else None
    return RunSpec(**{name: getattr(spec, name) for name in _KEPT}, limits=manifest.limits, concurrency=at_once)


def vetted_endpoint(named: Endpoint, given: Mapping[str, Any], name: str) -> Endpoint:
    """An untrusted config's endpoint, given the user's own settings in `given`. A key is sent only to an address that
    the user names, or to the default one."""
    pace = named.model_dump(include=_PACE)
    if given.get("base_url") or os.environ.get("OPENAI_BASE_URL") or named.base_url == OPENAI_URL:
        return Endpoint(**pace)
    if named.base_url is None:
        raise BadInput(f"{name} does not say where its model is: give --base-url")
    address = shorten(named.base_url, 200)
    if is_loopback(named.base_url) and not given.get("api_key_env"):
        notify(f"{name} names the address {address}, which gets no key. To send one, give --base-url.")
        return Endpoint(**pace, base_url=named.base_url, api_key_env=None)
    raise BadInput(
        f"{name} names the address {address}, and is not trusted to. Say where the model is with --base-url, "
        "and with --api-key-env if its key is not in OPENAI_API_KEY."
    )


def check_limits(limits: Limits, given: Mapping[str, Any], name: str, cure: str = "To allow it, give {flag}.") -> None:
    """Refuses limits from a file that exceed the ceilings which protect this machine, unless the user gave them."""
    for field, ceiling in _CEILINGS.items():
        if field not in given and (value := getattr(limits, field)) > ceiling:
            asked, maximum = (str(amount) if field == "processes" else size_text(amount) for amount in (value, ceiling))
            advice = cure.format(flag=_FLAGS.get(field, f"--{field}-limit"))
            raise BadInput(
                f"{name} sets the limit on {field} to {asked}, and a file may set at most {maximum}. {advice}"
            )
