"""The public contract for tasksets. Built-in tasksets import nothing else of evalplane.

`evalplane.grading.contest` adds what contest problems share, and `evalplane.grading.agents` what agents' tasks share.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from evalplane.domain.agents import SOLVER, AgentInput, AgentLimits, McpServer, ToolError
from evalplane.domain.base import Frozen, canonical_json, json_digest, sha256
from evalplane.domain.boxes import (
    HELD_FOLDER_FD,
    MIB,
    Box,
    BoxFileError,
    BoxOutOfMemory,
    BoxSpec,
    Build,
    Egress,
    ExecResult,
    Layer,
    Process,
    VolumeMount,
)
from evalplane.domain.config_files import explain_error, read_model
from evalplane.domain.datasets import MEAN_OF_GROUPS, Cache, Dataset, Description, Download, Sample
from evalplane.domain.errors import BadInput, BoxLost, InfraFault, RequestRejected, StopRun
from evalplane.domain.explanation import Attribution
from evalplane.domain.failures import Status
from evalplane.domain.limits import Limits
from evalplane.domain.models import Flag, Generation, ModelSpec, Preset
from evalplane.domain.pass_rates import pass_at_k
from evalplane.domain.programs import (
    INLINE_BYTES,
    Cases,
    Failure,
    Outcome,
    Program,
    ProgramResult,
    ResultView,
    Returned,
    Script,
    pack_inputs,
    returned_from_tuple,
)
from evalplane.domain.reasoning import split_reasoning
from evalplane.domain.report import Note, Report
from evalplane.domain.rewards import GradingJob, Tests
from evalplane.domain.runs import BuiltInSolver, Run, SolverSpec
from evalplane.domain.runtimes import Language, LanguageName, Runtime
from evalplane.domain.text import BOM, counted, printable, shorten, size_text
from evalplane.domain.traces import Trace
from evalplane.domain.trials import Answer, StoredFile, SuiteResult, Task, TestOutcome, TrialRecord, Verdict
from evalplane.domain.user_files import Checksums, Row, parse_rows, read_rows, read_text, stream_rows
from evalplane.domain.values import preview
from evalplane.grading.agents.judges import Criterion, Rubric
from evalplane.grading.builds import BUILDS_VERSION
from evalplane.grading.context import Context, CountingGrader, Grader, GraderNeeds, Solver
from evalplane.grading.extraction.choice import Target
from evalplane.grading.extraction.other_languages import extract_block
from evalplane.grading.extraction.program import extract_program
from evalplane.grading.hooks import metric, reward, stop, tool
from evalplane.grading.indexes import cache_file, cached_index
from evalplane.grading.pass_counts import count_passed
from evalplane.grading.prompts import SCRIPT_REQUEST, Prompt, first_messages, image
from evalplane.grading.python_names import global_names
from evalplane.grading.python_strings import PythonStrings
from evalplane.grading.samples import (
    SampleEntry,
    check_sample_length,
    parse_sample_row,
    parse_samples,
    read_samples,
    samples_jsonl,
    with_extra,
)
from evalplane.grading.tasks import TaskData
from evalplane.grading.taskset import Options, TaskNeeds, Taskset
from evalplane.grading.trial import Trial
from evalplane.grading.unittest_module import UnittestModule
from evalplane.grading.upstream_results import UpstreamResult, result_field, results_by_task

if TYPE_CHECKING:
    from evalplane.domain.dataset_rows.problems import read_published_row
    from evalplane.grading.asserts.grader import names_called_by
    from evalplane.grading.jobs import JOBS_DIGEST, check_tests
else:
    _IMPORTED_ON_USE = {
        "JOBS_DIGEST": "evalplane.grading.jobs",
        "check_tests": "evalplane.grading.jobs",
        "names_called_by": "evalplane.grading.asserts.grader",
        "read_published_row": "evalplane.domain.dataset_rows.problems",
    }

    def __getattr__(name: str) -> object:
        """These load graders and readers that most tasksets do not need."""
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_IMPORTED_ON_USE[name]), name)


__all__ = [
    "BOM",
    "BUILDS_VERSION",
    "HELD_FOLDER_FD",
    "INLINE_BYTES",
    "JOBS_DIGEST",
    "MEAN_OF_GROUPS",
    "MIB",
    "SCRIPT_REQUEST",
    "SOLVER",
    "AgentInput",
    "AgentLimits",
    "Answer",
    "Attribution",
    "BadInput",
    "Box",
    "BoxFileError",
    "BoxLost",
    "BoxOutOfMemory",
    "BoxSpec",
    "Build",
    "BuiltInSolver",
    "Cache",
    "Cases",
    "Checksums",
    "Context",
    "CountingGrader",
    "Criterion",
    "Dataset",
    "Description",
    "Download",
    "Egress",
    "ExecResult",
    "Failure",
    "Flag",
    "Frozen",
    "Generation",
    "Grader",
    "GraderNeeds",
    "GradingJob",
    "InfraFault",
    "Language",
    "LanguageName",
    "Layer",
    "Limits",
    "McpServer",
    "ModelSpec",
    "Note",
    "Options",
    "Outcome",
    "Preset",
    "Process",
    "Program",
    "ProgramResult",
    "Prompt",
    "PythonStrings",
    "Report",
    "RequestRejected",
    "ResultView",
    "Returned",
    "Row",
    "Rubric",
    "Run",
    "Runtime",
    "Sample",
    "SampleEntry",
    "Script",
    "Solver",
    "SolverSpec",
    "Status",
    "StopRun",
    "StoredFile",
    "SuiteResult",
    "Target",
    "Task",
    "TaskData",
    "TaskNeeds",
    "Taskset",
    "TestOutcome",
    "Tests",
    "ToolError",
    "Trace",
    "Trial",
    "TrialRecord",
    "UnittestModule",
    "UpstreamResult",
    "Verdict",
    "VolumeMount",
    "cache_file",
    "cached_index",
    "canonical_json",
    "check_sample_length",
    "check_tests",
    "count_passed",
    "counted",
    "explain_error",
    "extract_block",
    "extract_program",
    "first_messages",
    "global_names",
    "image",
    "json_digest",
    "metric",
    "names_called_by",
    "pack_inputs",
    "parse_rows",
    "parse_sample_row",
    "parse_samples",
    "pass_at_k",
    "preview",
    "printable",
    "read_model",
    "read_published_row",
    "read_rows",
    "read_samples",
    "read_text",
    "result_field",
    "results_by_task",
    "returned_from_tuple",
    "reward",
    "samples_jsonl",
    "sha256",
    "shorten",
    "size_text",
    "split_reasoning",
    "stop",
    "stream_rows",
    "tool",
    "with_extra",
]
