"""Migrates the database's schema: at startup if the role is allowed to, and otherwise by `evalplane migrate`."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import psycopg
from psycopg import sql

from evalplane import __version__, migrations
from evalplane.control_plane.store.database import Connection, Database, transaction
from evalplane.domain.errors import BadInput, StopRun

if TYPE_CHECKING:
    import sqlalchemy

MIGRATIONS = Path(migrations.__file__).parent

_LOCK = int.from_bytes(b"evalplan")
_OLDEST_POSTGRESQL = 14  # for string_to_table
_VERSION_TABLE = "SELECT has_table_privilege(to_regclass('alembic_version'), 'SELECT')"

_SERVICE_ROLES = """
SELECT DISTINCT pg_get_userbyid(grantee) FROM pg_class, aclexplode(relacl)
WHERE oid = to_regclass('runs') AND privilege_type = 'INSERT' AND grantee NOT IN (0, relowner) ORDER BY 1
"""

# GRANT only warns when the caller does not own the object, so its effect has to be checked.
_TOOK_EFFECT = """
SELECT pg_has_role(relowner, 'USAGE') AND has_schema_privilege(%s, relnamespace, 'USAGE')
FROM pg_class WHERE oid = 'runs'::regclass
"""


class Migration(NamedTuple):
    before: str | None
    after: str
    service_roles: list[str]


def revisions() -> list[str]:
    return [script.name.partition("_")[0] for script in _scripts()]


def migrate(database: Database) -> None:
    if current_revision(database) != revisions()[-1]:
        upgrade(database, [])


def upgrade(database: Database, new_roles: Sequence[str]) -> Migration:
    """Migrates in one transaction. Existing service roles get their rights on the new tables too."""
    # SQLAlchemy and Alembic take half a second to import, and most starts have nothing to migrate.
    import sqlalchemy

    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://",
        creator=database.connect,
        poolclass=sqlalchemy.NullPool,
        isolation_level="READ COMMITTED",
    )

    def attempt() -> Migration:
        try:
            with engine.begin() as connection:
                return _upgrade(connection, new_roles)
        except sqlalchemy.exc.DBAPIError as error:
            raise error.orig or error from None

    try:
        return database.retry(attempt)
    except psycopg.Error as error:
        raise StopRun(f"the database could not be migrated: {error}") from error


def tables() -> list[str]:
    """Returns the tables that the migrations create. The schema may also hold a team's own tables."""
    return sorted({name for script in _scripts() for name in re.findall(r"CREATE TABLE (\w+)", script.read_text())})


def _scripts() -> list[Path]:
    return sorted((MIGRATIONS / "versions").glob("[0-9]*.py"))


def _value(connection: Connection, query: str) -> Any:
    row = connection.execute(query).fetchone()
    return row[0] if row else None


def _refusal(connection: Connection, complaint: str) -> StopRun:
    role = _value(connection, "SELECT current_user")
    return StopRun(
        f"{complaint.format(role=role)}. Run `evalplane migrate --grant {shlex.quote(role)}` "
        "with an EVALPLANE_DATABASE_URL that names the database's owner."
    )


def _revision(connection: Connection) -> str | None:
    may_read = _value(connection, _VERSION_TABLE)
    if may_read is False:
        raise _refusal(connection, "role {role} has no rights in this database")
    revision: str | None = may_read and _value(connection, "SELECT version_num FROM alembic_version")
    return revision


current_revision = transaction(_revision)


def _upgrade(outer: "sqlalchemy.Connection", new_roles: Sequence[str]) -> Migration:
    connection = cast(Connection, outer.connection.driver_connection)
    connection.execute("SELECT pg_advisory_xact_lock(%s)", (_LOCK,))
    before, newest = _revision(connection), revisions()[-1]
    if before != newest:
        _check_upgradable(connection, before)
        _run_scripts(outer, connection, before)
    for role in {*new_roles, *(_service_roles(connection) if before != newest else [])}:
        _grant(connection, role)
    return Migration(before, newest, _service_roles(connection))


def _check_upgradable(connection: Connection, current: str | None) -> None:
    if current is not None and not (current.isdigit() and len(current) == 4):
        raise StopRun(
            f"another program keeps its migrations here (alembic_version holds {current}). "
            "Give evalplane a database or a schema of its own."
        )
    if current is not None and current not in (known := revisions()):
        raise StopRun(
            f"the database has schema {current}, which is newer than the {known[-1]} of evalplane {__version__}. "
            "Upgrade evalplane, or use another database."
        )
    major = int(_value(connection, "SHOW server_version_num")) // 10_000
    if major < _OLDEST_POSTGRESQL:
        raise StopRun(f"this is PostgreSQL {major}, and evalplane needs {_OLDEST_POSTGRESQL} or later")
    encoding = _value(connection, "SELECT getdatabaseencoding()")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise StopRun(f"the database's encoding is {encoding}, which cannot hold all text. Make one with UTF8.")


def _run_scripts(outer: "sqlalchemy.Connection", connection: Connection, current: str | None) -> None:
    from alembic import command
    from alembic.config import Config
    from sqlalchemy.exc import DBAPIError

    found = f"schema {current}" if current else "no tables yet"
    needs = f"evalplane {__version__} needs schema {revisions()[-1]}"
    refusal = _refusal(connection, f"the database has {found}, {needs}, and role {{role}} may not change that")
    config = Config(attributes={"connection": outer})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    try:
        command.upgrade(config, revisions()[-1])
    except DBAPIError as error:
        if isinstance(error.orig, psycopg.errors.InsufficientPrivilege | psycopg.errors.InvalidSchemaName):
            raise refusal from error
        raise


def _service_roles(connection: Connection) -> list[str]:
    return [row[0] for row in connection.execute(_SERVICE_ROLES)]


def _grant(connection: Connection, role: str) -> None:
    """Lets a service role read and write our rows, and nothing else."""
    if not connection.execute("SELECT FROM pg_roles WHERE rolname = %s", (role,)).rowcount:
        raise BadInput(f"--grant: PostgreSQL has no role {role!r}. Make it first, with CREATE ROLE ... LOGIN.")
    where = "SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = 'runs'::regclass"
    schema = _value(connection, where)
    connection.execute(
        sql.SQL(
            "GRANT USAGE ON SCHEMA {schema} TO {role}; GRANT SELECT ON alembic_version TO {role}; "
            "GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO {role}"
        ).format(
            schema=sql.SQL(schema), role=sql.Identifier(role), tables=sql.SQL(", ").join(map(sql.Identifier, tables()))
        )
    )
    if not connection.execute(_TOOK_EFFECT, (role,)).fetchall()[0][0]:
        raise BadInput(f"--grant: only the owner of the tables and of schema {schema} can give {role} its rights")
