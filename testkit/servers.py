"""`evalplane serve` as a real process."""

import json
import os
import subprocess
from functools import cached_property

import urllib3

from evalplane import Client
from testkit.support import launch, wait_for


class ServerProcess:
    def __init__(self, folder, *flags, config=None, home=None, port=0, program=None, **environment):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.home, self.port = folder, home or folder / "home", port
        self.environment = {**os.environ, **environment, "EVALPLANE_HOME": str(self.home)}
        self.flags, self._program = [*map(str, flags)], program
        if config is not None:
            (folder / "server.toml").write_text(config)
            self.flags += ["--config", str(folder / "server.toml")]
        self._http = urllib3.PoolManager(retries=False, timeout=120)
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        assert [entry for entry in self.log if "traceback" in entry] == []

    def start(self):
        with (self.folder / "log").open("ab") as log:
            command = ["serve", "--port", self.port, *self.flags]
            streams = {"stdout": subprocess.PIPE, "stderr": log}
            if self._program:  # Another installation's command.
                self.process = subprocess.Popen([self._program, *map(str, command)], env=self.environment, **streams)
            else:
                self.process = launch(command, self.environment, **streams)
        with self.process.stdout as said:
            line = said.readline().decode()
        assert line.startswith("evalplane is serving on "), (self.folder / "log").read_text()
        self.url = line.split()[-1]
        self.port = int(self.url.rpartition(":")[2])

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def wait_until_ready(self):
        wait_for(lambda: self.request("GET", "/readyz").status == 200, 120, 0.2)
        return self

    @property
    def log(self):
        return [json.loads(line) for line in (self.folder / "log").read_text().splitlines() if line.startswith("{")]

    @property
    def admin_token(self):
        return (self.home / "token").read_text().strip()

    @cached_property
    def admin(self):
        return Client(self.url, self.admin_token)

    def token(self, role="submit", owner=None):
        return self.admin.create_token(role, owner).secret

    def client(self, owner=None, **options):
        return Client(self.url, self.token("submit", owner), **options)

    def request(self, method, path, token=None, headers=None, **options):
        headers = {**({"Authorization": f"Bearer {token}"} if token else {}), **(headers or {})}
        return self._http.request(method, self.url + path, headers=headers, **options)


def submit_arguments(job):
    """The keyword arguments of `Client.submit`, from those of a command that `Workspace` made."""
    return {job[at].removeprefix("--"): job[at + 1] for at in (2, 4) if job[at] in ("--dataset", "--samples")}


def verdicts(client, run_id):
    found = [
        (trial.task_id, trial.sample, trial.verdict.status, trial.verdict.reason, trial.verdict.rewards)
        for trial in client.trials(run_id)
    ]
    return sorted(found, key=lambda verdict: verdict[:2])
