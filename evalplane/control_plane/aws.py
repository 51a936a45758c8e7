"""Finds a bucket's endpoint and credentials as AWS's own tools do, in the environment of this process."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import botocore  # type: ignore[import-untyped]
import botocore.config  # type: ignore[import-untyped]
import botocore.exceptions  # type: ignore[import-untyped]
import botocore.session  # type: ignore[import-untyped]
from minio.credentials.credentials import Credentials
from minio.credentials.providers import Provider

from evalplane.domain.errors import StopRun, Unavailable
from evalplane.domain.failures import is_transient

_ASK_A_METADATA_ADDRESS = ("container-role", "iam-role")
_TRANSIENT_CODES = ("Throttling", "IDPCommunicationError", "ExpiredTokenException")  # The token file is renewed.
_NO_CREDENTIALS = (
    "the bucket has no credentials. Set EVALPLANE_S3_ACCESS_KEY and EVALPLANE_S3_SECRET_KEY, or AWS's variables for "
    "keys, a profile or web identity. For the role of an instance, task or pod, set EVALPLANE_S3_INSTANCE_ROLE=1."
)


def locate(endpoint: str | None, region: str | None) -> tuple[str, str]:
    """Returns the endpoint and region, filling in whichever is missing without a network request."""
    with _translated():
        session = _session(region)
        unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED)
        found = session.create_client("s3", endpoint_url=endpoint, config=unsigned).meta
        return found.endpoint_url, session.get_config_variable("region")


class AwsCredentials(Provider):
    """Credentials from AWS's provider chain. Temporary credentials are renewed before they expire."""

    def __init__(self, region: str, *, instance_role: bool) -> None:
        self._region, self._instance_role = region, instance_role
        self._source: Any = None
        self._lock = threading.Lock()

    def retrieve(self) -> Credentials:
        with _translated():
            with self._lock:
                source = self._source = self._source or self._find_source()
            keys = source.get_frozen_credentials()
        return Credentials(keys.access_key, keys.secret_key, keys.token)

    def forget(self) -> None:
        """Drops the cached credentials after an unexpected expiry: another program may have updated the profile."""
        self._source = None

    def _find_source(self) -> Any:
        session = _session(self._region)
        if not self._instance_role:
            for name in _ASK_A_METADATA_ADDRESS:
                session.get_component("credential_provider").remove(name)
        source = session.get_credentials()
        if source:
            return source
        raise (
            Unavailable("the metadata service gave no credentials") if self._instance_role else StopRun(_NO_CREDENTIALS)
        )


def _session(region: str | None) -> Any:
    session = botocore.session.Session()
    region = region or os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
    session.set_config_variable("region", region)
    session.set_config_variable("defaults_mode", "standard")  # "auto" asks the metadata address for the region.
    once = botocore.config.Config(connect_timeout=5, read_timeout=20, retries={"total_max_attempts": 1})
    session.set_default_client_config(once)
    return session


@contextmanager
def _translated() -> Iterator[None]:
    errors = botocore.exceptions
    try:
        yield
    except (errors.ConnectionError, errors.HTTPClientError) as error:
        raise Unavailable(f"no credentials: {error}") from error
    except (errors.ClientError, errors.BotoCoreError, OSError, RuntimeError, ValueError) as error:
        reply = getattr(error, "response", None) or {}
        status, code = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), reply.get("Error", {}).get("Code")
        if is_transient(status) or code in _TRANSIENT_CODES or "metadata" in str(error):
            raise Unavailable(f"no credentials: {error}") from error
        raise StopRun(f"the AWS settings are not usable: {error}") from error
