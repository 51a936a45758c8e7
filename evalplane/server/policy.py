"""What a token may ask for. A submitter chooses among what the operator configured; an admin is not bound by it."""

from collections.abc import Callable, Mapping

from evalplane.control_plane.store.submissions import Load
from evalplane.domain.agents import RoleConfig
from evalplane.domain.boxes import TierName
from evalplane.domain.errors import BadInput, Forbidden
from evalplane.domain.limits import Limits
from evalplane.domain.models import Endpoint
from evalplane.domain.runs import Priority, RunSpec
from evalplane.domain.service import RunChanges, RunRequest, RunStatus, TasksetDefinition, Token
from evalplane.domain.sources import PREFIX
from evalplane.domain.text import shorten
from evalplane.grading.registry import load_taskset, taskset_names
from evalplane.server.config import Admission, AllowedEndpoint, ServerConfig

# These limits are shared by all runs on an endpoint, so one submitter must not set them for the others.
_OPERATORS_FIELDS = {"api_key_env", "concurrency", "requests_per_second", "tokens_per_minute"}
# Offered only if the operator lists it, since Harbor tasks build images, size their own boxes and open the network.
_ONLY_WHEN_NAMED = ("harbor",)


class Policy:
    def __init__(self, config: ServerConfig, token: Token) -> None:
        self._config, self._token, self._is_admin = config, token, token.may("admin")

    @property
    def tasksets(self) -> list[str]:
        if self._is_admin:
            return taskset_names()
        named = self._config.tasksets
        return [name for name in taskset_names() if name not in _ONLY_WHEN_NAMED] if named is None else sorted(named)

    def settle(self, request: RunRequest, registered: Mapping[str, TasksetDefinition] = {}) -> RunRequest:
        """Checks the request against the policy, and returns it with its sandbox and endpoints filled in, and with the
        definition in place of a registered taskset's name."""
        definition, given_limits = registered.get(request.taskset), request.limits
        if self._is_admin:
            load_taskset(definition.taskset if definition else request.taskset)
        elif wished := next((what for what, is_wished in _for_admins(request).items() if is_wished), None):
            raise Forbidden(f"{wished} is for admins on this server")
        elif not definition and request.taskset not in self.tasksets:
            offered = ", ".join([*self.tasksets, *registered]) or "none"
            raise Forbidden(f"this server has no taskset {shorten(request.taskset)!r} for you. It offers: {offered}.")
        request = _defined(request, definition) if definition else request
        self._check_priority(request.priority)
        request = request.model_copy(update={"sandbox": self.sandbox(request.sandbox)})
        if not self._is_admin:
            usual = load_taskset(request.taskset).resolve_limits(definition.limits if definition else Limits())
            self._check_limits(given_limits, usual)
        endpoint = self._endpoint(request.endpoint) if request.uses_endpoint else request.endpoint
        return request.model_copy(update={"endpoint": endpoint, "roles": self._roles(request.roles)})

    def sandbox(self, wanted: TierName | None) -> TierName:
        """Picks an offered tier, even for admins: only the operator may let model code run on the workers' hosts."""
        offered = self._config.sandboxes
        if wanted and wanted not in offered:
            raise Forbidden(f"this server does not offer the {wanted} sandbox. It offers: {', '.join(offered)}.")
        return wanted or offered[0]

    def changed(self, spec: RunSpec, changes: RunChanges) -> RunSpec:
        update: dict[str, object] = {"concurrency": changes.concurrency or spec.concurrency}
        if changes.priority:
            update["priority"] = self._check_priority(changes.priority)
        if changes.budget:
            update["budget"] = spec.budget.model_copy(update=changes.budget.model_dump(exclude_unset=True))
        if changes.generation:
            update["generation"] = spec.generation.model_copy(update=changes.generation.model_dump(exclude_unset=True))
        if changes.model:
            update["model"] = changes.model
        wanted = self._renewed(
            spec.endpoint, changes.endpoint.model_dump(exclude_unset=True) if changes.endpoint else {}
        )
        update["endpoint"] = self._endpoint(wanted) if spec.uses_endpoint else wanted
        update["roles"] = self._roles(spec.roles, lambda saved: self._renewed(saved, {}))
        return spec.model_copy(update=update)

    def check_may_change(self, run: RunStatus) -> None:
        if not self._is_admin and run.owner != self._token.owner:
            raise Forbidden(
                f"run {run.id} belongs to {run.owner or 'a command'}. Only its owner or an admin changes it."
            )

    def _roles(
        self, roles: Mapping[str, RoleConfig], renew: Callable[[Endpoint], Endpoint] = lambda given: given
    ) -> dict[str, RoleConfig]:
        return {
            name: role.model_copy(update={"endpoint": self._endpoint(renew(role.endpoint))}) if role.endpoint else role
            for name, role in roles.items()
        }

    def _renewed(self, saved: Endpoint, given: Mapping[str, object]) -> Endpoint:
        return type(saved)(**{**saved.model_dump(exclude=self._void_fields(saved, given)), **given})

    def _void_fields(self, saved: Endpoint, given: Mapping[str, object]) -> set[str]:
        """Returns the saved endpoint fields to discard.

        An API key must not follow a run to another address, and the operator's settings are taken from the current
        configuration.
        """
        if given.keys() & {"name", "base_url"}:
            return {"name", "base_url", *_OPERATORS_FIELDS}
        has_own_url = any(endpoint.name == saved.name and endpoint.url for endpoint in self._config.endpoints)
        return _OPERATORS_FIELDS | ({"base_url"} if has_own_url else set()) if saved.name else set()

    def check_rewards(self, tasksets: set[str], limits: Limits) -> None:
        if not self._is_admin:
            self._check_limits(limits)
        offered = {*self.tasksets, *(dataset.name for dataset in self._config.rewards.datasets)} if tasksets else set()
        unknown = tasksets - offered
        if unknown:
            names = ", ".join(sorted(offered)) or "none"
            raise Forbidden(f"this server has no taskset {shorten(min(unknown))!r} for you. It offers: {names}.")

    def _check_limits(self, given: Limits, *usual: Limits) -> None:
        """Rejects limits above the server's maximums. A taskset's own limits (`usual`) are always allowed."""
        for name in sorted(given.given):
            maximum = max(getattr(limits, name) for limits in (self._config.max_limits, *usual))
            if getattr(given, name) > maximum:
                raise Forbidden(f"limits.{name} may be up to {maximum:,} on this server")

    def _check_priority(self, priority: Priority) -> Priority:
        if priority == "high" and not self._token.may(self._config.admission.high_priority):
            raise Forbidden(f"priority {priority} is for admins on this server")
        return priority

    def _endpoint(self, wanted: Endpoint) -> Endpoint:
        allowed = self._allowed(wanted)
        if not allowed:
            # A key is sent only if the request names it.
            key = wanted.api_key_env if "api_key_env" in wanted.model_fields_set else None
            return wanted.model_copy(update={"api_key_env": key})
        operators = allowed.model_dump(include=_OPERATORS_FIELDS)
        own = wanted.model_dump(include=_OPERATORS_FIELDS, exclude_defaults=True, exclude_none=True)
        differing = sorted(name for name in own if own[name] != operators[name])
        if differing and not self._is_admin:
            raise Forbidden(f"the operator sets {', '.join(differing)} for the endpoint {allowed.name}")
        address = {"name": None if differing else allowed.name, "base_url": wanted.base_url or allowed.url}
        return wanted.model_copy(update=operators | own | address)

    def _allowed(self, wanted: Endpoint) -> AllowedEndpoint | None:
        """Returns the configured endpoint that matches, or None if an admin gave a URL that is not configured."""
        endpoints, url = self._config.endpoints, wanted.base_url
        fitting = [
            endpoint
            for endpoint in endpoints
            if wanted.name in (None, endpoint.name) and (endpoint.covers(url) if url else endpoint.url)
        ]
        if fitting and (url or len(fitting) == 1):
            return fitting[0]
        if self._is_admin and url:
            return None
        offered = (
            ", ".join(f"{endpoint.name} ({endpoint.url or endpoint.url_pattern})" for endpoint in endpoints) or "none"
        )
        if url or (wanted.name and wanted.name not in (endpoint.name for endpoint in endpoints)):
            raise Forbidden(f"that is not one of this server's endpoints. It has: {offered}.")
        raise BadInput(f"say where the model is, with --endpoint NAME or --base-url URL. This server has: {offered}.")


def _defined(request: RunRequest, definition: TasksetDefinition) -> RunRequest:
    """The admin's Python runs outside any box, so it never gets a submitter's data or options."""
    fixed = [name for name in ("dataset", "source", "options") if getattr(request, name)]
    fixed += [f"role {name}" for name in request.roles if name in definition.roles]
    if fixed:
        raise Forbidden(f"{request.taskset} is a registered taskset, so a run cannot set its {fixed[0]}")
    limits = definition.limits.model_dump(exclude_unset=True) | request.limits.model_dump(exclude_unset=True)
    own = {name: getattr(definition, name) for name in ("taskset", "options", "dataset", "source")}
    return request.model_copy(update={**own, "limits": Limits(**limits), "roles": request.roles | definition.roles})


def _for_admins(request: RunRequest) -> dict[str, object]:
    return {
        "a taskset's own Python": request.source or request.taskset.startswith(PREFIX),
        "passing the server's variables": request.pass_env,
        "having the server fetch a git URL": request.options.get("git"),
        "reading the server's git repositories": request.options.get("repo"),
    }


def objection(bounds: Admission, load: Load) -> str | None:
    """Returns why the queue can take no more, or None if it has room."""
    for count, maximum, whose, what in (
        (load.own_runs, bounds.runs_per_owner, "you have", "runs"),
        (load.own_trials, bounds.trials_per_owner, "you have", "trials"),
        (load.runs, bounds.runs, "the server has", "runs"),
        (load.trials, bounds.trials, "the server has", "trials"),
    ):
        if count >= maximum:
            return f"the queue is full: {whose} {count:,} open {what}, and the bound is {maximum:,}"
    return None
