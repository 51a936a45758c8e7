import subprocess
import sys

from testkit.otlp import Receiver, paths
from testkit.support import DOUBLE, finish, start


def test_a_command_sends_its_traces_over_grpc(storage, tier, here):
    receiver = Receiver()
    with receiver.over_grpc() as url:
        variables = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": url, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
        done = finish(start(*here.job([DOUBLE, "def f(x): return 0"]), "--json", **variables))
    wanted = {"trial", "trial > attempt", "trial > attempt > box", "trial > attempt > commit"}
    assert [set(paths(spans)) for spans in receiver.run_traces(done.json["run_id"]).values()] == [wanted] * 2


def test_without_the_variables_opentelemetry_is_not_even_imported(storage, tier, here):
    command = [sys.executable, "-X", "importtime", "-m", "evalplane", *map(str, here.job([DOUBLE]))]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert ("evalplane.telemetry" in imported, "opentelemetry" in imported) == (True, False)


def test_a_wrong_exporter_is_refused(cli, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "zipkin")
    done = cli("run", "starter", "--solver", "nop")
    assert (done.code, "OTEL_TRACES_EXPORTER should be" in done.err) == (2, True)
