"""The definitions of the shared flags. A flag that is not given is None, so that a saved config's value applies."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

# Where each flag's value goes in a RunSpec, if not under its own name.
KEYS = {
    "task": "tasks",
    "label": "labels",
    "release": "options.release",
    "start_date": "options.start_date",
    "end_date": "options.end_date",
    "difficulty": "options.difficulty",
    "platform": "options.platform",
    "float_tolerance": "options.float_tolerance",
    "skip_unknown": "options.skip_unknown",
    "checker": "options.checker",
    "judge": "options.judge",
    "timeout_multiplier": "options.timeout_multiplier",
    "role": "roles",
    "agent": "agent.name",
    "agent_command": "agent.command",
    "agent_setup": "agent.setup",
    "max_turns": "agent.max_turns",
    "max_agent_tokens": "agent.max_tokens",
    "max_agent_time": "agent.time",
    "time_limit": "limits.time",
    "time_factor": "limits.time_factor",
    "suite_time_limit": "limits.suite_time",
    "memory_limit": "limits.memory",
    "process_limit": "limits.processes",
    "disk_limit": "limits.disk",
    "output_limit": "limits.output",
    "preset": "generation.preset",
    "model_revision": "generation.revision",
    "system": "generation.system",
    "prompt_template": "generation.template",
    "temperature": "generation.temperature",
    "top_p": "generation.top_p",
    "max_tokens": "generation.max_tokens",
    "stop": "generation.stop",
    "seed": "generation.seed",
    "extra_body": "generation.extra_body",
    "endpoint": "endpoint.name",
    "base_url": "endpoint.base_url",
    "api": "endpoint.api",
    "api_key_env": "endpoint.api_key_env",
    "requests_per_second": "endpoint.requests_per_second",
    "tokens_per_minute": "endpoint.tokens_per_minute",
    "stream": "endpoint.stream",
    "request_timeout": "endpoint.timeout",
    "wait_for_endpoint": "endpoint.wait",
    "max_retries": "endpoint.max_retries",
    "max_total_tokens": "budget.tokens",
    "max_cost": "budget.cost",
    "max_time": "budget.time",
    "input_price": "budget.input_price",
    "output_price": "budget.output_price",
}
TIERS = "namespace, restricted, container, gvisor, kubernetes or unsafe"
SHORT_NAMES = {"num_tasks": "-n", "repeats": "-r", "k": "-k", "concurrency": "-c", "model": "-m"}


def with_implied_values(words: Sequence[str]) -> list[str]:
    """Gives a bare `--float-tolerance` its implied value, since Typer has no flags with optional values."""
    return [
        f"{word}=1e-6" if word == "--float-tolerance" and not re.match(r"[-+]?\.?\d[\d.,eE+-]*$", following) else word
        for word, following in pairwise([*words, ""])
    ]


def _option(metavar: str, text: str, *names: str, default: object = None) -> Any:
    return Option(*names, metavar=metavar, help=text if default is None else f"{text}  [default: {default}]")


RunName = Annotated[str, Argument(metavar="RUN", help="A run's id, the start of its id, its folder, or its bundle.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Offline = Annotated[bool, Option("--offline", help="Download nothing. See `evalplane fetch`.")]
Output = Annotated[Path | None, _option("DIR", "Write the run folder here.", "-o", "--output")]
Continue = Annotated[bool, Option("--continue", help="Resume the run in DIR if its config is the same.")]
Server = Annotated[
    str | None, Option("--server", metavar="URL", envvar="EVALPLANE_SERVER", help="Work with this server.")
]
Detach = Annotated[bool, Option("--detach", help="Leave the run to a server, print its id, and return.")]
IdempotencyKey = Annotated[str | None, _option("TEXT", "On a server, the same key and config give the same run.")]
Priority = Annotated[
    Literal["low", "normal", "high"] | None, Option(help="Its share of a server's boxes.  [default: normal]")
]
DryRun = Annotated[bool, Option("--dry-run", help="Check the input, write the config, run nothing.")]

Samples = Annotated[Path | None, _option("PATH", "JSONL, a folder, or LiveCodeBench's JSON.", "--samples")]
Solver = Annotated[Literal["reference", "nop"] | None, Option(help="Grade this instead of samples.")]
Dataset = Annotated[
    str | None, _option("PATH", "A dataset instead of the download; for harbor, a folder or URL@COMMIT.", "--dataset")
]
Sanitize = Annotated[bool | None, Option(help="Extract the code from raw replies.  [default: only with -m]")]
NumTasks = Annotated[int | None, _option("N", "Only the first N tasks.", "-n", "--num-tasks")]
Tasks = Annotated[list[str] | None, _option("ID", "Only this task. May be repeated.", "--task")]
Repeats = Annotated[int | None, _option("N", "Trials per task. Of samples, the first N.", "-r", "--repeats")]
K = Annotated[list[str] | None, _option("K[,K...]", "Report pass@K.", "-k", default="1,10,100")]
Labels = Annotated[list[str] | None, _option("KEY=VALUE", "A label of the run. May be repeated.", "--label")]
Concurrency = Annotated[
    int | None,
    _option("N", "Boxes at once; with -m, requests at once.", "-c", "--concurrency", default="the cores; 16"),
]
Boxes = Annotated[int | None, _option("N", "Boxes at once, also with -m.", "--boxes", default="the cores")]
Engine = Annotated[Literal["local", "ray"] | None, Option(help="Where workers run.  [default: local]")]
RayAddress = Annotated[str | None, _option("ADDRESS", "Run the workers on this Ray cluster.")]
Sandbox = Annotated[
    Literal["namespace", "restricted", "container", "gvisor", "kubernetes", "unsafe"] | None,
    Option(metavar="TIER", help=f"{TIERS}.  [default: the first that works, or as the run had]"),
]
Cache = Annotated[bool | None, Option(help="Take verdicts from earlier runs.  [default: cache]")]
Python = Annotated[Path | None, _option("PATH", "An interpreter or environment for the boxes.", "--python")]

Release = Annotated[str | None, _option("NAME", "Of LiveCodeBench: release_v5, v6, v4_v6...", default="release_v6")]
StartDate = Annotated[str | None, _option("YYYY-MM-DD", "Only contests from this day on.")]
EndDate = Annotated[str | None, _option("YYYY-MM-DD", "Only contests up to and on this day.")]
Difficulty = Annotated[list[str] | None, _option("NAME[,NAME...]", "Only easy, medium or hard problems.")]
Platform = Annotated[list[str] | None, _option("NAME[,NAME...]", "Only leetcode, atcoder or codeforces problems.")]
FloatTolerance = Annotated[
    float | None, _option("[X]", "A contest's tolerance for decimals, or 1e-6 without X; 0 is exact.")
]
SkipUnknown = Annotated[bool | None, Option("--skip-unknown", help="Leave out samples of contest problems not given.")]
Checker = Annotated[Path | None, _option("FILE", "For stdio: Python that defines check(input, expected, output).")]

TasksetOptions = Annotated[list[str] | None, _option("KEY=VALUE", "An option of the taskset.", "-O", "--option")]
Agent = Annotated[
    Literal["builtin", "command", "mini-swe-agent", "codex", "claude-code"] | None,
    Option(metavar="NAME", help="builtin, mini-swe-agent, codex or claude-code.  [default: builtin]"),
]
AgentCommand = Annotated[str | None, _option("COMMAND", "An outside agent, which runs in the box.")]
AgentSetup = Annotated[str | None, _option("COMMAND", "Installs it, with the network open.")]
MaxTurns = Annotated[int | None, _option("N", "An agent's model calls in one trial.", default=100)]
MaxAgentTokens = Annotated[int | None, _option("N", "An agent's tokens in one trial.")]
MaxAgentTime = Annotated[str | None, _option("TIME", "An agent's time in one trial.", default="the task's")]
Roles = Annotated[list[str] | None, _option("ROLE=MODEL[@URL]", "The model of a judge, a user or a player.", "--role")]
Judge = Annotated[Path | None, _option("FILE", "A rubric, by which the judge grades too.", "--judge")]
PassEnv = Annotated[list[str] | None, _option("NAME", "Let tasks read this variable. May be repeated.")]
TimeoutMultiplier = Annotated[float | None, _option("X", "For all of a Harbor task's time-outs.")]

TimeLimit = Annotated[float | None, _option("SECONDS", "The least time for a test.", default="1; 6 in contests")]
TimeFactor = Annotated[float | None, _option("X", "Or X times the reference's time.", default=4)]
SuiteTimeLimit = Annotated[float | None, _option("SECONDS", "For a whole suite.", default="60; contests: none")]
MemoryLimit = Annotated[str | None, _option("SIZE", "A program's memory.", default="4GiB")]
ProcessLimit = Annotated[int | None, _option("N", "Its processes and threads.", default=64)]
DiskLimit = Annotated[str | None, _option("SIZE", "Its scratch space.", default="64MiB")]
OutputLimit = Annotated[str | None, _option("SIZE", "What it may print.", default="64MiB")]

Model = Annotated[str | None, _option("NAME", "Ask this model for answers.", "-m", "--model")]
ModelRevision = Annotated[str | None, _option("TEXT", "Its checkpoint or version, for the manifest.")]
Preset = Annotated[Literal["chat", "base"] | None, Option(help="Chat, or plain completions.  [default: chat]")]
System = Annotated[str | None, _option("TEXT", "The system message; '' for none.")]
PromptTemplate = Annotated[Path | None, _option("FILE", "The prompt, with {prompt} where the task goes.")]
Temperature = Annotated[float | None, _option("X", "For sampling.", default="0; 0.8 with -r above 1; 0.2 in contests")]
TopP = Annotated[float | None, _option("X", "For sampling.", default="0.95 unless greedy")]
MaxTokens = Annotated[int | None, _option("N", "The length of one reply.", default="no limit, unless --preset base")]
Stop = Annotated[list[str] | None, _option("TEXT", "End a reply here. May be repeated.")]
Seed = Annotated[int | None, _option("N", "From which each trial's seed is made.", default=0)]
ExtraBody = Annotated[str | None, _option("JSON", "More fields for each request. null removes one.")]

Endpoint = Annotated[str | None, _option("NAME", "One of a server's endpoints.", "--endpoint")]
BaseUrl = Annotated[str | None, _option("URL", "The model's endpoint.", default="$OPENAI_BASE_URL")]
Api = Annotated[
    Literal["chat", "responses", "messages"] | None,
    Option("--api", metavar="NAME", help="chat, responses, or Anthropic's messages.  [default: by the URL]"),
]
ApiKeyEnv = Annotated[str | None, _option("NAME", "The variable that holds the key.", default="OPENAI_API_KEY")]
RequestsPerSecond = Annotated[float | None, _option("X", "A limit for the endpoint.", "--requests-per-second", "--rps")]
TokensPerMinute = Annotated[float | None, _option("N", "A limit for the endpoint.", "--tokens-per-minute", "--tpm")]
Stream = Annotated[bool | None, Option(help="Stream replies.  [default: stream]")]
RequestTimeout = Annotated[str | None, _option("TIME", "Retry a call that is silent this long.", default="10m")]
WaitForEndpoint = Annotated[
    str | None, _option("TIME", "Wait for one that is down or loading.", default="5m in mid-run")
]
MaxRetries = Annotated[int | None, _option("N", "For each trial.", default=8)]

MaxTotalTokens = Annotated[int | None, _option("N", "The run's budget in tokens.")]
MaxCost = Annotated[float | None, _option("X", "The run's budget in money. Needs prices.")]
MaxTime = Annotated[str | None, _option("TIME", "The run's budget in working time, such as 2h.")]
InputPrice = Annotated[float | None, _option("X", "The price of a million input tokens.")]
OutputPrice = Annotated[float | None, _option("X", "The price of a million output tokens.")]
