"""Decides which hosts a box may connect to. Nothing here touches the network."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_network
from typing import NamedTuple, Self
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies_environment

from evalplane.domain.boxes import Egress
from evalplane.domain.errors import StopRun
from evalplane.domain.hosts import Address, Host, Pattern, host_pattern, matches

# Non-public ranges that `is_global` accepts in some or all supported Pythons. The first is Azure's host agent.
_NOT_PUBLIC = [*map(ip_network, ("168.63.129.16", "192.0.0.0/24", "192.88.99.0/24", "2001::/23", "3fff::/20"))]
_IPV6_INTERNET, _NAT64 = IPv6Network("2000::/3"), IPv6Network("64:ff9b::/96")
_WITH_PORT = re.compile(r"([^:]*|\[.*\]):([0-9]{1,5})")
_LOCAL_SUFFIXES = (".localhost", ".local", ".localdomain", ".internal", ".svc", ".lan", ".home.arpa")


class RuleDecision(NamedTuple):
    allowed: bool
    reason: str


def _carried(address: Address) -> Address:
    """Returns the IPv4 address embedded in a NAT64, IPv4-mapped or 6to4 address, or else the address itself."""
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return IPv4Address(int(address) & 0xFFFF_FFFF)
        return address.ipv4_mapped or address.sixtofour or address
    return address


def is_public(address: Address) -> bool:
    address = _carried(address)
    if isinstance(address, IPv6Address) and address not in _IPV6_INTERNET:
        return False
    return address.is_global and not address.is_multicast and not any(address in network for network in _NOT_PUBLIC)


def _entry(text: str) -> tuple[Pattern, int | None]:
    found = _WITH_PORT.fullmatch(text)
    if found:
        if not 0 < int(found[2]) < 1 << 16:
            raise ValueError(f"{text!r} has no valid port")
        return host_pattern(found[1]), int(found[2])
    return host_pattern(text), None


def _is_listed(entries: Sequence[tuple[Pattern, int | None]], host: Host, port: int) -> bool:
    return any(matches(pattern, host) and only in (None, port) for pattern, only in entries)


@dataclass(frozen=True)
class OperatorRules:
    """Network rules set by the operator of a worker's machine. A run cannot change them."""

    private: Sequence[tuple[Pattern, int | None]] = ()  # non-public hosts that boxes may reach, with an optional port
    upstreams: Mapping[str, SplitResult] = field(default_factory=dict)  # the host's own proxies, by scheme
    direct: Sequence[tuple[Pattern, int | None]] = ()  # hosts that bypass those proxies (NO_PROXY)
    trusts_upstream: bool = False  # whether those proxies are trusted to refuse names that resolve to private addresses

    @classmethod
    def from_environment(cls) -> Self:
        try:
            private = [*map(_entry, os.environ.get("EVALPLANE_EGRESS_PRIVATE", "").replace(",", " ").split())]
        except ValueError as error:
            raise StopRun(f"EVALPLANE_EGRESS_PRIVATE: {error}") from None
        trust = os.environ.get("EVALPLANE_EGRESS_TRUST_PROXY", "").lower()
        if trust not in ("", "0", "false", "1", "true"):
            raise StopRun("EVALPLANE_EGRESS_TRUST_PROXY should be true or false")
        proxies = getproxies_environment()
        exempt = proxies.get("no", "").replace(",", " ").split()
        upstreams = {
            scheme: urlsplit(url if "://" in url else f"http://{url}")
            for scheme in ("http", "https")
            if (url := proxies.get(scheme) or proxies.get("all")) and "*" not in exempt
        }
        return cls(
            private,
            upstreams,
            [exemption for text in exempt for exemption in _exemptions(text)],
            trust in ("1", "true"),
        )

    def upstream_for(self, scheme: str, host: Host, port: int) -> SplitResult | None:
        is_loopback = host == "localhost" if isinstance(host, str) else host.is_loopback
        return None if is_loopback or _is_listed(self.direct, host, port) else self.upstreams.get(scheme)


def _exemptions(text: str) -> list[tuple[Pattern, int | None]]:
    """Parses one NO_PROXY entry. A name also covers its subdomains, and an invalid entry is skipped."""
    try:
        pattern, port = _entry(text.lstrip("*."))
    except ValueError:
        return []
    return [(pattern, port), (f"*.{pattern}", port)] if isinstance(pattern, str) else [(pattern, port)]


class EgressRules:
    def __init__(self, egress: Egress, operator: OperatorRules) -> None:
        self._mode, self._operator = egress.mode, operator
        self._patterns = [*map(host_pattern, egress.hosts)]

    def _listing(self, host: Host) -> Pattern | None:
        forms = [host] if isinstance(host, str) else [host, _carried(host)]
        return next((pattern for pattern in self._patterns for form in forms if matches(pattern, form)), None)

    def refusal_by_name(self, host: Host) -> RuleDecision | None:
        """Checks the host before the DNS look-up, since a look-up could itself leak data."""
        if self._mode == "none":
            return RuleDecision(False, "the box has no network")
        listing = self._listing(host)
        if self._mode == "block" and listing:
            return RuleDecision(False, f"the block list has {listing}")
        may_match_later = isinstance(host, str) and not all(isinstance(pattern, str) for pattern in self._patterns)
        if self._mode == "allow" and not listing and not may_match_later:
            return RuleDecision(False, "it is not on the allow list")
        return None

    def may_leave_unresolved(self, host: Host) -> bool:
        """Whether an upstream proxy may be given the name. That proxy resolves it again, and may get another answer."""
        return isinstance(host, str) and (
            self._operator.trusts_upstream or (self._mode == "allow" and host in self._patterns)
        )

    def decide(
        self, host: Host, port: int, addresses: Sequence[Address], is_own: Callable[[Address], bool]
    ) -> RuleDecision:
        """Allows a host only if all of its addresses pass. Without addresses, the name alone decides."""
        refusal = self.refusal_by_name(host)
        if refusal:
            return refusal
        listings = [self._listing(address) for address in addresses]
        if self._mode == "block" and any(listings):
            return RuleDecision(False, f"the block list has {next(filter(None, listings))}")
        listing = self._listing(host) or (listings[0] if listings and all(listings) else None)
        if self._mode == "allow" and not listing:
            return RuleDecision(False, "it is not on the allow list")
        if not _is_listed(self._operator.private, host, port):
            if not addresses and ("." not in str(host) or str(host).endswith(_LOCAL_SUFFIXES)):
                return RuleDecision(False, "it is a local name")
            for address in addresses:
                is_closed = not is_public(address) or is_own(_carried(address))
                if is_closed and not _is_listed(self._operator.private, address, port):
                    return RuleDecision(False, "it leads to a private address, or one of the worker's")
        if self._mode == "allow":
            return RuleDecision(True, f"the allow list has {listing}")
        return RuleDecision(True, "the network is open" if self._mode == "open" else "it is not on the block list")
