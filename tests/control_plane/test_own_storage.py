"""A team's own database and bucket, with the fewest rights."""

import json
import os
import subprocess
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from evalplane import __version__
from evalplane.app.settings import load_settings
from evalplane.control_plane.bucket import Objects
from evalplane.control_plane.store import schema
from evalplane.domain.errors import BadInput, StopRun
from evalplane.domain.failures import OutageTimer
from testkit.storage_support import (
    execute,
    keys,
    minio_user,
    new_database,
    new_prefix,
    new_role,
    opened,
    pgbouncer,
    point_at,
    rclone_s3,
    run_scenario,
    with_login,
)
from testkit.support import DOUBLE, ROOT

NEWEST = schema.revisions()[-1]


@pytest.fixture
def owner(storage):
    """Of an empty database, and no superuser."""
    url = storage.address.database_url
    role = new_role(url)
    return with_login(role, name=urlsplit(new_database(url, f"OWNER {urlsplit(role).username}")).path[1:])


@pytest.fixture
def service(storage, owner):
    return with_login(new_role(storage.address.database_url), name=urlsplit(owner).path[1:])


@pytest.fixture
def as_role(cli, monkeypatch):
    def invoke(url, *arguments):
        monkeypatch.setenv("EVALPLANE_DATABASE_URL", url)
        return cli(*arguments)

    return invoke


def documented_policy(bucket):
    text = (ROOT / "docs/how-to/own-storage.md").read_text().split("```json\n")[1].split("```")[0]
    return json.loads(text.replace("BUCKET", bucket.name).replace("PREFIX/", bucket.prefix))


def test_a_service_role_through_pgbouncer_on_a_second_s3_server(as_role, here, owner, service, monkeypatch):
    role = urlsplit(service).username
    execute(owner, "CREATE TABLE payroll (); REVOKE ALL ON SCHEMA public FROM PUBLIC")
    execute(owner, f"ALTER DATABASE {urlsplit(owner).path[1:]} SET default_transaction_isolation = serializable")
    with pgbouncer(owner, service, pool_size=2) as (pooled_owner, pooled), rclone_s3() as bucket:
        point_at(monkeypatch, pooled, new_prefix(bucket))
        assert f"role {role} may not change that. Run `evalplane migrate --grant {role}`" in as_role(pooled, "runs").err
        migrated = as_role(pooled_owner, "migrate", "--grant", role, "--json").json
        assert migrated == {"before": None, "after": NEWEST, "service_roles": [role]}
        done = as_role(pooled, *here.slow_job(tasks=2, samples=6, seconds=0), "--json")
        assert done.code == 0, done.err
        report = done.json
        assert report["counts"] == {"passed": 8, "test_failure": 4}
        assert as_role(pooled, "delete", report["run_id"]).code == 0
        assert as_role(pooled, "gc").out.startswith("removed 1 task object")
    writable = "SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind = 'r' AND has_table_privilege(oid, 'DELETE')"
    assert sorted(name for (name,) in execute(service, writable)) == schema.tables()
    assert len(execute(owner, writable)) == len([*schema.tables(), "payroll", "alembic_version"])


def test_a_private_authority_is_trusted_only_when_it_is_named(programs, tmp_path, monkeypatch):
    request = "req -x509 -newkey ed25519 -nodes -keyout - -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    pem = subprocess.check_output([programs.postgres_bin() / "openssl", *request.split()], text=True)
    (tmp_path / "pem").write_text(pem)
    for name in (names := ("AWS_CA_BUNDLE", "SSL_CERT_FILE")):
        monkeypatch.delenv(name, raising=False)
    with rclone_s3(pem) as bucket:
        with pytest.raises(StopRun, match="CERTIFICATE_VERIFY_FAILED"):
            Objects(bucket, OutageTimer()).ensure_bucket("")
        for name in names:
            with monkeypatch.context() as patch:
                patch.setenv(name, str(tmp_path / "pem"))
                objects = Objects(bucket, OutageTimer())
                objects.ensure_bucket("")
                objects.write(name, b"private")
                assert objects.read(name) == b"private"


def test_an_upgrade_needs_the_owner_and_extends_a_service_roles_rights(as_role, owner, service, monkeypatch):
    role, scripts = urlsplit(service).username, schema._scripts()
    with monkeypatch.context() as older:
        older.setattr(schema, "_scripts", lambda: scripts[:1])
        assert as_role(owner, "migrate").out == "the database went from empty to schema 0001\n"
        assert f"role {role} has no rights in this database. Run `evalplane migrate" in as_role(service, "runs").err
        assert "PostgreSQL has no role 'x; --'" in as_role(owner, "migrate", "--grant", "x; --").err
        assert (
            as_role(owner, "migrate", "--grant", role).out
            == f"the database already has schema 0001\nservice roles: {role}\n"
        )
        assert "only the owner" in as_role(service, "migrate", "--grant", role).err
    for command in ("runs", "migrate"):
        assert (
            f"has schema 0001, evalplane {__version__} needs schema {NEWEST}, and role {role}"
            in as_role(service, command).err
        )
    assert as_role(owner, "migrate").code == 0
    assert execute(service, "SELECT * FROM holds") == []


def test_a_database_that_is_not_fit_is_left_alone(as_role, storage, owner):
    execute(owner, "CREATE TABLE alembic_version AS SELECT 'ae1027a6acf' AS version_num")
    assert "another program keeps its migrations here" in as_role(owner, "migrate").err
    execute(owner, "CREATE SCHEMA AUTHORIZATION CURRENT_ROLE; ALTER ROLE CURRENT_ROLE SET search_path = '$user'")
    assert as_role(owner, "migrate").code == 0
    latin = new_database(storage.address.database_url, "ENCODING LATIN1 TEMPLATE template0")
    assert "encoding is LATIN1" in as_role(latin, "migrate").err


def test_the_documented_policy_is_enough(cli, here, storage, owner, monkeypatch):
    place = new_prefix(storage.address.bucket)
    bucket = minio_user(place, documented_policy(place))
    point_at(monkeypatch, owner, bucket)
    assert cli("delete", cli(*here.job([DOUBLE]), "--json").json["run_id"]).code == 0
    assert cli("gc").out.startswith("removed 1 task object")
    with opened(owner, bucket) as own:
        assert ([key.rpartition("/")[0] for key in keys(own)], own.objects.read("v1/tasks/none")) == (
            ["v1/databases"],
            None,
        )
    for elsewhere in (replace(bucket, prefix="theirs/"), replace(bucket, name="missing")):
        with (
            pytest.raises(StopRun, match=r"refuses bucket .* \(asked to list\): AccessDenied"),
            opened(owner, elsewhere),
        ):
            pass


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("BUCKET", "s3://ours/evals", "A path in it goes in EVALPLANE_S3_PREFIX"),
        ("ENDPOINT", "https://me:hunter2@host", "with no bucket or password in it$"),
        ("PREFIX", "a/../b", "should look like team/evalplane"),
        ("PREFIX", "/a/b/", "needs EVALPLANE_S3_BUCKET"),
        ("ACCESS_KEY", "me", "set both or neither"),
    ],
)
def test_bad_settings(monkeypatch, name, value, complaint):
    for other in [other for other in os.environ if other.startswith("EVALPLANE_S3_")]:
        monkeypatch.delenv(other)
    monkeypatch.setenv(f"EVALPLANE_S3_{name}", value)
    with pytest.raises(BadInput, match=complaint):
        load_settings()


@pytest.mark.parametrize("scenario", ["aws_credentials", "full_disk"])
@pytest.mark.long
def test_in_a_namespace(tmp_path, programs, tier, scenario):
    done = run_scenario(scenario, tmp_path, programs)
    assert done.returncode == 0, done.stderr
