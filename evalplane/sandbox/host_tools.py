"""The host's files that a solver's or a grader's box can read, on the tiers without an image."""

import glob
from pathlib import Path

# /usr/local and /usr/src are left out, since people keep their own programs and settings there.
_PROGRAMS = "/usr/bin /usr/sbin /usr/lib* /usr/include /usr/share /bin /sbin /lib*"

# Distributions move a part of each toolchain out of /usr, and it cannot start without that part. Following every link
# would show /etc/environment and Maven's settings.xml too, which hold passwords. So each file is named.
_SETTINGS = """
    /etc/alternatives /etc/ld.so.cache /etc/ld.so.conf* /etc/mime.types /etc/os-release /etc/protocols /etc/services
    /etc/terminfo /etc/ssl/certs /etc/ssl/openssl.cnf /etc/fonts /etc/magic /etc/groff /etc/locale.alias
    /etc/debian_version /etc/python3*/sitecustomize.py
    /etc/java-*/security /etc/java-*/jvm*.cfg /etc/java-*/logging.properties /etc/java-*/jaxp*.properties
    /etc/java/java.conf /etc/java/*/*/conf/security /etc/java/*/*/conf/logging.properties /etc/java/*/*/lib
    /etc/crypto-policies/back-ends /etc/pki/java/cacerts /etc/pki/ca-trust/extracted
    /etc/maven/m2.conf /etc/maven/logging /etc/m2.conf /etc/groovy/groovy-starter.conf
    /etc/R/Renviron /etc/R/ldpaths /etc/R/Makeconf
    /etc/mono/config /etc/mono/*/machine.config
    /etc/dotnet/install_location* /etc/ocamlfind.conf /etc/fpc*.cfg /etc/clang /var/lib/ghc/package.conf.d
"""
# Only these are exposed, since other extensions keep licence keys and passwords in the same folder.
_PHP_EXTENSIONS = "bcmath ctype dom gmp iconv mbstring phar posix tokenizer xml xmlwriter"
_SETTINGS += " ".join(f"/etc/php/*/cli/conf.d/??-{name}.ini" for name in _PHP_EXTENSIONS.split())


def programs() -> list[Path]:
    return _matching(_PROGRAMS)


def settings() -> list[Path]:
    return _matching(_SETTINGS)


def _matching(patterns: str) -> list[Path]:
    return [Path(path) for pattern in patterns.split() for path in sorted(glob.glob(pattern))]
