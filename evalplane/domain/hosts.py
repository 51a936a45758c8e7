"""Hosts as a network policy names them, and as a client spells them. Each has one canonical form."""

import contextlib
import re
import socket
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
Host = str | Address
Pattern = str | IPv4Network | IPv6Network  # A name may start with "*.".

_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_ENDS_IN_A_NUMBER = re.compile(r"(.*\.)?([0-9]+|0x[0-9a-f]*)")
_MAX_NAME_LENGTH = 253


def parse_host(text: str) -> Host:
    """Parses a name or an address, including any form that the C library accepts, such as 0x7f.1. Raises ValueError."""
    if len(text) > _MAX_NAME_LENGTH + 1 or "%" in text:
        raise ValueError("it is no host")
    if ":" in text:
        address = IPv6Address(text[1:-1] if text.startswith("[") and text.endswith("]") else text)
        return address.ipv4_mapped or address
    name = (text if text.isascii() else text.encode("idna").decode()).lower().removesuffix(".")
    if not _NAME.fullmatch(name):
        raise ValueError("it is no host")
    if not _ENDS_IN_A_NUMBER.fullmatch(name):
        return name
    try:
        return IPv4Address(socket.inet_aton(name))
    except OSError:
        raise ValueError("it is no address") from None


def host_pattern(text: str) -> Pattern:
    """Parses a policy's host. Stricter than `parse_host`: 10.1 is more likely a typo than a way to write 10.0.0.1."""
    text = text.strip()
    with contextlib.suppress(ValueError):
        if "/" in text:
            network = ip_network(text, strict=False)
            if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
                return IPv4Network((mapped, network.prefixlen - 96))
            return network
        wildcard = "*." if text.startswith("*.") else ""
        host = parse_host(text.removeprefix(wildcard))
        if isinstance(host, str):
            return wildcard + host
        ip_address(text.strip("[]"))
        return ip_network(host)
    raise ValueError(
        f"{text[:300]!r} should be a name, *.suffix, an address or a range such as 203.0.113.0/24, "
        "with no scheme, port or path"
    )


def matches(pattern: Pattern, host: Host) -> bool:
    """`*.example.org` matches the names below example.org, and not that name itself."""
    if isinstance(pattern, str):
        return isinstance(host, str) and (host.endswith(pattern[1:]) if pattern[0] == "*" else host == pattern)
    return not isinstance(host, str) and host in pattern
