"""A real server process on a free port of loopback."""

import http.client
import json
import subprocess
import sys
from contextlib import closing
from typing import Any

from prometheus_client.parser import text_string_to_metric_families


class Server:
    def __init__(self, *flags: object, **options: Any) -> None:
        command = [sys.executable, "-m", "paddle_moe", "serve", "--port", "0", *map(str, flags)]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)
        assert self.process.stderr
        log = ""
        for line in self.process.stderr:
            if line.startswith("Serving"):
                self.port = int(line.rpartition(":")[2].partition("/")[0])
                return
            log += line
        raise RuntimeError(log)

    def send(self, path: str, body: Any = None, **headers: str) -> http.client.HTTPConnection:
        """Sends a request, with a dict as JSON, and returns the connection to read or drop."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path: str, body: Any = None, **headers: str) -> tuple[int, str]:
        with closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self) -> dict[str, float]:
        """Returns each metric's value, summed over its labels."""
        totals: dict[str, float] = {}
        for family in text_string_to_metric_families(self.ask("/metrics")[1]):
            for sample in family.samples:
                name = sample.name.removeprefix("paddle_moe_")
                totals[name] = totals.get(name, 0) + sample.value
        return totals

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()
