"""Finds the signs, in a verifier's output, that it could not install its own tools.

An agent can print any of them. So a sign in the agent's box only leads to a control run, whose own output decides.
"""

import re

# The weak sign, which depends on no particular installer's message. It counts only if the reference fails too.
POSSIBLE_FAILURE = "a download may have failed, and the reference does no better than doing nothing"

_INSTALL = r"\b(?:install|uvx|npx|uv +(?:add|sync|run)|npm +ci)\b"
_FETCH = r"\b(?:curl|wget|git +clone|apk +add|npm|pnpm|yarn|cargo|go +(?:get|mod|test)|mvnw?|gradlew?)\b"
_DOWNLOAD = re.compile(rf"^[^#\n]*(?:{_INSTALL}|{_FETCH})", re.MULTILINE)
_NETWORK_ERROR = re.compile(
    r"could not resolve|failure in name resolution|name or service not known|no such host|unknown ?host"
    r"|network is unreachable|tunnel (?:connection )?failed|egress proxy",
    re.IGNORECASE,
)
_SILENCED_INSTALL = re.compile(rf"^[^#\n]*{_INSTALL}.*(?:2>|&>|>&)", re.MULTILINE)
# As pytest, unittest, Jest, Mocha, JUnit, Cargo, Go and TAP print them.
_RUNNER_OUTPUT = re.compile(
    r"test session starts|^[= ]*\d+ (?:passed|failed|errors?|passing|failing)\b|^Ran \d+ tests?\b|^Tests(?: run)?: +\d"
    r"|^test result: |^--- (?:PASS|FAIL)|^(?:not )?ok \d",
    re.MULTILINE,
)
_RUNNER_FAILURE = re.compile(
    r"^(?:[= ]*|Tests: +)[1-9]\d* (?:failed|errors?|failing)\b|^(?:FAILED|test result: FAILED|--- FAIL|not ok)\b",
    re.MULTILINE,
)
_MISSING_COMMAND = re.compile(
    r"^/tests/\S{1,200}: (?:line )?\d+: (\S{1,200}): (?:command )?not found"
    r"|^/tests/\S{1,200}: (?:line )?\d+: \S{0,200}/bin/([^\s/]{1,200}): (?:No such file|not found)"
    r"|^(?:timeout: failed to run command|(?:/usr/bin/)?env:) .?([\w.+-]{1,200}).?: No such file"
    r"|^\S{0,200}python[\d.]*: No module named ([\w.]{1,200})",
    re.MULTILINE,
)
_MISSING_PROGRAM = re.compile(
    r"No such file or directory: '([\w.+-]{1,200})'|: ([\w.+-]{1,200}): (?:command )?not found"
)
_MISSING_MODULE = re.compile(r"ModuleNotFoundError: No module named '(\w{1,200})")
_INSTALLER_ERRORS = {
    "apt": r"^E: (?:Unable to (?:locate package|fetch)|Failed to fetch|Package \S+ has no installation candidate)",
    "pip": r"^ERROR: (?:No matching distribution found|Could not install packages)|^error: externally-managed-env",
    "uv": r"^(?:error:|\W{0,4}\xd7) (?:Failed to (?:fetch|download)|No solution found|Request failed)",
    "npm": r"^npm (?:ERR!|error) (?:network|code (?:E40[34]|E50[0234]|ENOTFOUND|EAI_AGAIN|ECONN|ETIMEDOUT))",
    "conda": r"^(?:CondaHTTPError|PackagesNotFoundError)",
}
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


def tests_failed(output: str) -> bool:
    """Whether the output has a common test runner's report of failed tests."""
    return _RUNNER_FAILURE.search(_COLOURS.sub("", output)) is not None


def find_signs(output: str, script: str, instruction: str) -> frozenset[str]:
    """`script` is test.sh. What the instruction names may be missing because it was the agent's to provide."""
    output, script = _COLOURS.sub("", output), script.replace("\\\n", " ")
    installs = "\n".join(line for line in script.splitlines() if re.search(_INSTALL, line))
    failed = [name for name, error in _INSTALLER_ERRORS.items() if re.search(error, output, re.MULTILINE)]
    is_silenced = _SILENCED_INSTALL.search(script) is not None
    signs = set()
    for name in _MISSING_MODULE.findall(output):
        is_installed, is_asked_for = _names(installs, name), _names(instruction, name)
        if (is_installed and failed) or (not is_asked_for and (is_installed or failed or is_silenced)):
            signs.add(f"the module {name} is missing")
    is_offline = _NETWORK_ERROR.search(output) is not None
    if _RUNNER_OUTPUT.search(output):  # Many scripts install what the image already has, and go on if that fails.
        lacks_program = any(_names(installs, "".join(groups)) for groups in _MISSING_PROGRAM.findall(output))
        if not signs and (failed or is_offline or lacks_program):
            signs.add(POSSIBLE_FAILURE)
        return frozenset(signs)
    commands = {"".join(groups) for groups in _MISSING_COMMAND.findall(output)}
    signs |= {f"{name} is missing" for name in commands if _names(installs, name) or not _names(instruction, name)}
    signs |= {f"{name} failed" for name in failed}
    if "pytest: error: unrecognized arguments" in output:
        signs.add("a plugin of pytest is missing")
    if not signs and (is_offline or _DOWNLOAD.search(script)):
        signs.add(POSSIBLE_FAILURE)
    return frozenset(signs)


def _names(text: str, name: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.IGNORECASE) is not None
