"""The protocol between the worker, the fork server and a job.

The worker and the server exchange frames on the box's standard streams. A job writes records, which the server forwards
unread inside RESULTS frames. After READY, the program can forge records, so they are untrusted.
"""

import struct

FRAME = struct.Struct("<BI")  # kind, length of the payload

# Added to a job's time limit while it imports the modules that its request names.
PRELOAD_SECONDS = 30.0

# Worker to server.
RUN = 1  # LIMITS, a line with the modules to import first, then the job's request
KILL = 2
RUN_FED = 7  # as RUN, for a job whose inputs follow one by one
INPUT = 8  # the next input of such a job
START_CLOCK = 10  # the job has reported PRELOADED, so its own time starts now
RUN_MANY = 9  # as RUN, for a job with enough tests to be worth an outbox
RUN_COMMAND = 11  # as RUN_FED, for a job that starts a compiler or a program in another language

# Server to worker.
HELLO = 3  # JSON: what the box can enforce
RESULTS = 4
TICK = 5  # CHARGED
EXIT = 6  # ENDING

LIMITS = struct.Struct("<QQQQd")  # memory, processes, disk, output, seconds
# Seconds computed or slept, inputs fed so far, seconds that gVisor miscounted as CPU time, and seconds computed.
CHARGED = struct.Struct("<dIdd")
ENDING = struct.Struct("<iBdQ")  # wait status, breach, CPU seconds, peak bytes

# Why the server ended a job.
NO_BREACH = 0
MEMORY_BREACH = 1
PROCESS_BREACH = 2
OUTPUT_BREACH = 3
TIME_BREACH = 4
DISK_BREACH = 5

# The exit code of a job that could not start a process. The worker runs it again, as it does after a SIGKILL.
OUT_OF_PROCESSES = 75

RECORD = struct.Struct("<BIf")  # kind, length of the payload, CPU seconds of the call

# What a call returned.
VALUE = 1  # the encoding of plain data
CONVERTED = 2  # the same, for an instance of a subclass or a foreign number
DIGEST = 3  # SUMMARY, then a preview
OPAQUE = 4  # the name of a type that is not plain data

# Progress.
READY = 5
LOADED = 6
PRELOADED = 13  # between those two, if the request names modules to import first
ENDED = 14  # A command that runs only once has ended, and its result is being collected.

# Why a job stopped early. The payload is a message.
SETUP_FAILED = 7
NOT_COMPILED = 8
RAISED = 9
OUT_OF_MEMORY = 10
VIOLATED = 11
PRINTED_TOO_MUCH = 12

SUMMARY = struct.Struct("<32sQf")  # SHA-256, size of the encoding, CPU seconds spent on the digest

INLINE_BYTES = 32 << 10
