"""Plain S3 calls on one bucket. Keys are given without the team's prefix, so the data can move to another."""

import io
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import partial
from http import HTTPStatus
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import urlsplit
from xml.etree.ElementTree import ParseError

import urllib3
from minio import Minio
from minio.error import InvalidResponseError, S3Error, ServerError

from evalplane.domain.errors import BadInput, StopRun, Unavailable
from evalplane.domain.failures import OutageTimer, is_transient

if TYPE_CHECKING:
    from evalplane.control_plane.aws import AwsCredentials

T = TypeVar("T")

PAGE = 1000

_PART_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 20
# Transient errors with a status below 500, such as a body damaged in transit or a restart during a multipart upload.
_TRANSIENT_CODES = (
    "RequestTimeout",
    "IncompleteBody",
    "BadDigest",
    "XAmzContentSHA256Mismatch",
    "NoSuchUpload",
    "InvalidPart",
    "OperationAborted",
    "XMinioAdminBucketQuotaExceeded",
)
# Permanent refusals by a proxy in front of the store. A proxy's 404 or 5xx may only mean that the store is restarting.
_PROXY_REFUSALS = (401, 403, 405, 411, 413)
_EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired")


@dataclass(frozen=True)
class Bucket:
    """A bucket's address and keys. Without keys, each process finds its own credentials, as AWS's tools do."""

    endpoint: str
    name: str
    access_key: str = ""
    secret_key: str = field(default="", repr=False)
    region: str = "us-east-1"
    prefix: str = ""  # empty, or ends with a slash
    instance_role: bool = False

    @property
    def place(self) -> str:
        return f"{self.name}/{self.prefix}".rstrip("/")


class Entry(NamedTuple):
    key: str
    size: int


class Permit(NamedTuple):
    """The time window in which a delete is valid, on the store's clock and on this process's monotonic clock."""

    start: datetime
    seconds: int
    monotonic_end: float


class _ProxyRefusal(Exception):
    """A refusal without an S3 error document, which therefore comes from a proxy."""


class _Connections(urllib3.PoolManager):
    def urlopen(self, method: str, url: str, redirect: bool = True, **kw: Any) -> urllib3.BaseHTTPResponse:  # type: ignore[override]
        """Handles the errors that the MinIO client cannot parse: it reads only application/xml."""
        response = super().urlopen(method, url, redirect, **kw)
        content_type = response.headers.get("Content-Type", "").partition(";")[0]
        is_xml = content_type in ("text/xml", "application/xml") and response.headers.get("Content-Length") != "0"
        if response.status >= 400 and is_xml:
            response.headers["Content-Type"] = "application/xml"
        elif response.status in _PROXY_REFUSALS and method != "HEAD":
            response.drain_conn()
            raise _ProxyRefusal(f"HTTP {response.status} {HTTPStatus(response.status).phrase}, from a proxy")
        return response


class Objects:
    def __init__(self, bucket: Bucket, outage_timer: OutageTimer) -> None:
        self._bucket, self._outage_timer = bucket, outage_timer
        self.server = f"the S3 store at {bucket.endpoint}"
        url = urlsplit(bucket.endpoint)
        authorities = os.environ.get("AWS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE")
        self._http = _Connections(
            timeout=urllib3.Timeout(connect=5, read=30),
            retries=False,
            maxsize=16,
            ca_certs=authorities if url.scheme == "https" else None,
        )
        self._aws: AwsCredentials | None = None
        if not bucket.access_key:
            from evalplane.control_plane import aws  # Slow to import.

            self._aws = aws.AwsCredentials(bucket.region, instance_role=bucket.instance_role)
        try:
            self.client = Minio(
                endpoint=url.netloc,
                access_key=bucket.access_key,
                secret_key=bucket.secret_key,
                credentials=self._aws,
                secure=url.scheme == "https",
                region=bucket.region,
                http_client=self._http,
            )
        except ValueError as error:
            raise BadInput(f"the S3 settings are not usable: {error}") from None

    def ensure_bucket(self, folder: str) -> None:
        """Creates the bucket if it is missing.

        The check lists `folder`, since credentials that are limited to a prefix may not HEAD the bucket.
        """
        if self._call("list", partial(self._list, folder, "", 1), harmless="NoSuchBucket") is None:
            make = partial(self.client.make_bucket, bucket_name=self._bucket.name, location=self._bucket.region)
            self._call("create the missing bucket", make, harmless="BucketAlreadyOwnedByYou")

    def write(self, key: str, data: bytes) -> None:
        """The store checks the request's length and digest, so the object is whole or absent."""
        self._call("write", lambda: self._put(key, io.BytesIO(data), len(data), 1 << 30))

    def write_file(self, key: str, path: Path) -> None:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size

            def upload() -> None:
                file.seek(0)
                self._put(key, file, size, max(_PART_BYTES, size // 9000))
                # The call that joins the parts can fail after it has answered 200.
                if self._list(key, "", 1) != [Entry(key, size)]:
                    raise Unavailable(f"it did not keep all of {key}")

            self._call("write", upload)

    def exists(self, key: str) -> bool:
        return any(entry.key == key for entry in self._call("list", partial(self._list, key, "", 1)) or ())

    def read(self, key: str) -> bytes | None:
        content = io.BytesIO()
        return content.getvalue() if self.read_into(key, content) else None

    def read_into(self, key: str, file: IO[bytes]) -> bool:
        """Downloads the object into `file`. Returns False if there is no such object."""

        def download() -> bool:
            with _on_this_machine():
                file.seek(0)
                file.truncate()
            try:
                response = self.client.get_object(bucket_name=self._bucket.name, object_name=self._full(key))
            except S3Error as error:
                # For a missing key, AWS answers AccessDenied to a caller that may not list the whole bucket.
                if error.code == "AccessDenied" and not self._list(key, "", 1):
                    return False
                raise
            try:
                for chunk in response.stream(_CHUNK_BYTES):
                    with _on_this_machine():
                        file.write(chunk)
                        file.flush()
            except BaseException:
                response.close()
                raise
            finally:
                response.release_conn()
            return True

        return bool(self._call("read", download, harmless="NoSuchKey"))

    def pages(self, folder: str) -> Iterator[list[Entry]]:
        after = ""
        while page := self._call("list", partial(self._list, folder, after, PAGE)):
            yield page
            if len(page) < PAGE:
                return
            after = page[-1].key

    def remove(self, key: str) -> None:
        request = partial(self.client.remove_object, bucket_name=self._bucket.name, object_name=self._full(key))
        self._call("remove", request, harmless="NoSuchKey")

    def permit(self, seconds: int) -> Permit:
        """Returns a permit that starts now by the store's clock. The request is not retried."""
        end = time.monotonic() + seconds - 1  # The Date header is truncated to whole seconds.
        with self._translated("list"):
            date = self._http.request("HEAD", self._bucket.endpoint, redirect=False).headers.get("Date")
        return Permit(parsedate_to_datetime(date) if date else datetime.now(UTC), seconds, end)

    def remove_within(self, permit: Permit, key: str) -> None:
        """Deletes by a presigned request that expires with the permit, so the store refuses a late one. No retries."""
        with self._translated("remove"):
            url = self.client.get_presigned_url(
                method="DELETE",
                bucket_name=self._bucket.name,
                object_name=self._full(key),
                expires=timedelta(seconds=permit.seconds),
                request_date=permit.start,
            )
            response = self._http.request("DELETE", url, redirect=False)
            if response.status not in (200, 204, 404):
                if is_transient(response.status) or time.monotonic() >= permit.monotonic_end:
                    raise Unavailable(f"the removal of {key} was late, or failed with status {response.status}")
                raise S3Error.fromxml(response)

    def close(self) -> None:
        self._http.clear()

    def _full(self, key: str) -> str:
        return self._bucket.prefix + key

    def _put(self, key: str, content: io.BufferedIOBase, size: int, part_size: int) -> None:
        self.client.put_object(
            bucket_name=self._bucket.name,
            object_name=self._full(key),
            data=content,  # type: ignore[arg-type]
            length=size,
            part_size=part_size,
        )

    def _list(self, start: str, after: str, count: int) -> list[Entry]:
        listed = self.client.list_objects(
            bucket_name=self._bucket.name,
            prefix=self._full(start),
            recursive=True,
            start_after=after and self._full(after),
        )
        prefix = self._bucket.prefix
        return [Entry(str(item.object_name).removeprefix(prefix), item.size or 0) for item in islice(listed, count)]

    def _call(self, verb: str, request: Callable[[], T], harmless: str = "") -> T | None:
        def attempt() -> T | None:
            with self._translated(verb, harmless):
                return request()
            return None

        return self._outage_timer.retry(self.server, attempt)

    @contextmanager
    def _translated(self, verb: str, harmless: str = "") -> Iterator[None]:
        try:
            yield
        except S3Error as error:
            if error.code == harmless:
                return
            cause = f"{error.code}: {error.message}"
            if self._aws and error.code in _EXPIRED_CODES:
                self._aws.forget()
            elif not (is_transient(error.response.status) or error.code in _TRANSIENT_CODES):
                raise self._refusal(verb, cause) from error
            raise Unavailable(cause) from error
        except _ProxyRefusal as error:
            raise self._refusal(verb, str(error)) from error
        except (urllib3.exceptions.HTTPError, OSError, ServerError, InvalidResponseError, ParseError) as error:
            self._http.clear()  # The pool's other connections are likely dead too, and each would cost a timeout.
            raise Unavailable(" ".join(str(error).split())) from error

    def _refusal(self, verb: str, cause: str) -> StopRun:
        return StopRun(f"{self.server} refuses bucket {self._bucket.place} (asked to {verb}): {cause}")


@contextmanager
def _on_this_machine() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StopRun(f"a stored file cannot be written to the temporary folder (TMPDIR): {error.strerror}") from error
