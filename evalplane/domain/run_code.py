"""The request and response of SandboxFusion's `run_code` API, with its field names."""

import binascii
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field

from evalplane.domain.base import Frozen
from evalplane.domain.runtimes import LanguageName, check_file_name


def _check_base64(text: str) -> str:
    try:
        binascii.a2b_base64(text)
    except ValueError:
        raise ValueError("should be base64") from None
    return text


_Path = Annotated[str, AfterValidator(check_file_name)]
_Seconds = Annotated[float, Field(gt=0, le=86_400)]


class RunCodeRequest(Frozen):
    model_config = ConfigDict(extra="ignore")

    code: str
    language: LanguageName
    stdin: str | None = None
    compile_timeout: Annotated[float, Field(ge=0, le=86_400)] = 10.0
    run_timeout: _Seconds = 10.0
    memory_limit_MB: Annotated[int, Field(le=1 << 26)] = -1
    files: Annotated[dict[_Path, Annotated[str, AfterValidator(_check_base64)] | None], Field(max_length=1000)] = {}
    fetch_files: Annotated[list[_Path], Field(max_length=1000)] = []


class CommandResult(Frozen):
    status: Literal["Finished", "TimeLimitExceeded"]
    execution_time: float
    return_code: int | None
    stdout: str = ""
    stderr: str = ""


class RunCodeResponse(Frozen):
    status: Literal["Success", "Failed"]
    message: str = ""
    compile_result: CommandResult | None = None
    run_result: CommandResult | None
    executor_pod_name: None = None
    files: dict[str, str] = {}
