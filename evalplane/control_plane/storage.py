"""The database and the bucket, together."""

from dataclasses import dataclass, field
from functools import cached_property

from evalplane.control_plane.artifacts import DATABASES, Artifacts, Ref, scope_prefix
from evalplane.control_plane.bucket import Bucket, Objects
from evalplane.control_plane.store import holds, runs
from evalplane.control_plane.store.database import Database
from evalplane.control_plane.store.schema import migrate
from evalplane.domain.errors import StopRun
from evalplane.domain.failures import OutageTimer

OUTAGE_SECONDS = 60.0


@dataclass(frozen=True)
class StorageAddress:
    """The settings that a worker in another process needs to connect to storage."""

    database_url: str = field(repr=False)
    bucket: Bucket


class Storage:
    def __init__(self, address: StorageAddress) -> None:
        self.address = address
        self.patience = OutageTimer(OUTAGE_SECONDS)
        self.database = Database(address.database_url, self.patience)
        self.objects = Objects(address.bucket, self.patience)
        self.artifacts = Artifacts(self.objects)
        self._is_signed = False

    def prepare(self, patience: float) -> None:
        """Checks that the database and bucket answer within `patience` seconds, and sets up the schema and bucket."""
        self.patience.seconds = patience
        migrate(self.database)
        artifact = runs.any_task_artifact(self.database)
        if artifact:
            self._check_pairing(Ref.parse(artifact).pack)
        else:
            self.objects.ensure_bucket(scope_prefix(DATABASES))
        self.patience.seconds = OUTAGE_SECONDS

    @cached_property
    def signature(self) -> str:
        """The key of the marker object which records that this database uses the bucket."""
        return scope_prefix(DATABASES) + holds.database_id(self.database)

    def sign_bucket(self) -> None:
        """Writes the marker object, which stops another database's gc from running on this bucket."""
        if not self._is_signed:
            if not self.objects.exists(self.signature):
                self.objects.write(self.signature, b"An evalplane database points to objects beside this folder.\n")
            self._is_signed = True

    def close(self) -> None:
        self.database.close()
        self.objects.close()

    def _check_pairing(self, pack: str) -> None:
        """Rejects a wrong bucket or prefix, which would mark every run that is read as damaged for the whole team."""
        # Schema 0001 wrote no marker object.
        if not (self.objects.exists(self.signature) or self.objects.exists(pack)):
            raise StopRun(
                f"the runs of this database have their objects elsewhere than in {self.address.bucket.place} on "
                f"{self.objects.server}. Check EVALPLANE_S3_BUCKET and EVALPLANE_S3_PREFIX, copy the objects there, "
                "or use another database."
            )
