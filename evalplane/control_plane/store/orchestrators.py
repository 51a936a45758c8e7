"""Records which server drives each Ray cluster, and the status of the cluster's pools."""

import json
from collections.abc import Mapping

from evalplane.control_plane.store.database import Connection, transaction
from evalplane.domain.service import PoolStatus

_HOLD = """
INSERT INTO orchestrators VALUES (%(cluster)s, %(holder)s, now() + make_interval(secs => %(seconds)s), %(pools)s)
ON CONFLICT (cluster) DO UPDATE SET holder = excluded.holder, lease_until = excluded.lease_until, pools = excluded.pools
WHERE orchestrators.holder = excluded.holder OR orchestrators.lease_until < now()
    AND pg_postmaster_start_time() + make_interval(secs => %(seconds)s) < now()
"""


@transaction
def hold(connection: Connection, cluster: str, holder: str, seconds: float, pools: Mapping[str, PoolStatus]) -> bool:
    """Takes or renews the lease. After a restart of the database, its holder first gets a chance to renew."""
    text = json.dumps({name: pool.model_dump() for name, pool in pools.items()})
    parameters = {"cluster": cluster, "holder": holder, "seconds": seconds, "pools": text}
    return bool(connection.execute(_HOLD, parameters).rowcount)


@transaction
def release(connection: Connection, holder: str) -> None:
    query = "DELETE FROM orchestrators WHERE holder = %s OR lease_until < now() - interval '1 hour'"
    connection.execute(query, (holder,))


@transaction
def pools(connection: Connection) -> dict[str, PoolStatus]:
    """Returns each pool's status, summed over all clusters."""
    parts: dict[str, list[PoolStatus]] = {}
    for row in connection.execute("SELECT pools FROM orchestrators WHERE lease_until > now()"):
        for name, fields in json.loads(row.pools).items():
            parts.setdefault(name, []).append(PoolStatus.model_validate(fields, extra="ignore"))
    return {
        name: PoolStatus(
            ready=sum(part.ready for part in all_of),
            wanted=sum(part.wanted for part in all_of),
            problem=all_of[0].problem if all(part.problem for part in all_of) else None,
        )
        for name, all_of in parts.items()
    }
