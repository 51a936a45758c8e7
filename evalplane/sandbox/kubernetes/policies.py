"""Reads a namespace's network policies. They are additive, so any allow rule overrides a deny-all policy."""

from collections.abc import Iterable, Mapping

from evalplane.sandbox.kubernetes.api import Object


def gap_in(policies: Iterable[Object], labels: Mapping[str, str]) -> str | None:
    """Describes what the policies leave open to a pod with these labels, or returns None if nothing is open."""
    closed: set[str] = set()
    for policy in policies:
        spec = policy["spec"]
        if _selects(spec.get("podSelector", {}), labels):
            for direction in spec["policyTypes"]:
                if spec.get(direction.lower()):
                    return f"the NetworkPolicy {policy['metadata']['name']} allows boxes some {direction.lower()}"
                closed.add(direction)
    missing = sorted({"Egress", "Ingress"} - closed)
    if missing:
        return f"no NetworkPolicy denies boxes their {' and '.join(missing).lower()}"
    return None


def _selects(selector: Object, labels: Mapping[str, str]) -> bool:
    def holds(rule: Object) -> bool:
        found = labels.get(rule["key"]) in rule["values"] if rule.get("values") else rule["key"] in labels
        return found == (rule["operator"] in ("In", "Exists"))

    has_labels = all(labels.get(name) == value for name, value in selector.get("matchLabels", {}).items())
    return has_labels and all(map(holds, selector.get("matchExpressions", [])))
