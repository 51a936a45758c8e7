"""What a service role may do: read and write our rows, and nothing else."""

import re
from collections.abc import Iterable
from pathlib import Path

from psycopg import sql

from evalplane.control_plane.store.database import Connection
from evalplane.domain.errors import BadInput

_SERVICE_ROLES = """
SELECT DISTINCT pg_get_userbyid(grantee) FROM pg_class, aclexplode(relacl)
WHERE oid = to_regclass('runs') AND privilege_type = 'INSERT' AND grantee NOT IN (0, relowner) ORDER BY 1
"""

# GRANT only warns when the caller does not own the object, so its effect has to be checked.
_TOOK_EFFECT = """
SELECT pg_has_role(relowner, 'USAGE') AND has_schema_privilege(%s, relnamespace, 'USAGE')
FROM pg_class WHERE oid = 'runs'::regclass
"""


def tables_made_by(scripts: Iterable[Path]) -> list[str]:
    """Returns the tables that the migrations create. The schema may also hold a team's own tables."""
    return sorted({name for script in scripts for name in re.findall(r"CREATE TABLE (\w+)", script.read_text())})


def service_roles(connection: Connection) -> list[str]:
    return [row[0] for row in connection.execute(_SERVICE_ROLES)]


def grant(connection: Connection, role: str, tables: Iterable[str]) -> None:
    if not connection.execute("SELECT FROM pg_roles WHERE rolname = %s", (role,)).rowcount:
        raise BadInput(f"--grant: PostgreSQL has no role {role!r}. Make it first, with CREATE ROLE ... LOGIN.")
    where = "SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = 'runs'::regclass"
    schema = connection.execute(where).fetchall()[0][0]
    connection.execute(
        sql.SQL(
            "GRANT USAGE ON SCHEMA {schema} TO {role}; GRANT SELECT ON alembic_version TO {role}; "
            "GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO {role}"
        ).format(
            schema=sql.SQL(schema), role=sql.Identifier(role), tables=sql.SQL(", ").join(map(sql.Identifier, tables))
        )
    )
    if not connection.execute(_TOOK_EFFECT, (role,)).fetchall()[0][0]:
        raise BadInput(f"--grant: only the owner of the tables and of schema {schema} can give {role} its rights")
