"""Starts `streamscope serve` as a user would, on a free port of this machine."""

import http.client
import json
import re
import socket
import subprocess
import threading
from contextlib import closing, contextmanager

from support.commands import COMMAND


class Server:
    def __init__(self, process):
        self.process, self.log = process, []
        self.greeting = process.stdout.readline()
        self.port = int(re.search(r":(\d+)/v1", self.greeting or process.stderr.read())[1])
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self._reader = threading.Thread(target=lambda: self.log.extend(process.stdout))
        self._reader.start()

    def send(self, body, path="/v1/completions", method="POST", **headers):
        """The status and the JSON."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=200)) as connection:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def begin(self, **body):
        """A socket on which a request has been sent, and nothing read."""
        text, connection = json.dumps(body), socket.create_connection(("127.0.0.1", self.port), timeout=200)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}"
        connection.sendall(f"{head}\r\n\r\n{text}".encode())
        return connection

    def end(self, signal):
        self.process.send_signal(signal)
        self._reader.join()
        return self.process.wait()


@contextmanager
def server(model, *options):
    command = [*COMMAND, "serve", "--port", "0", "--device", "cpu", "--model", model, *options]
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(list(map(str, command)), text=True, **pipes) as process:
        try:
            yield (started := Server(process))
        finally:
            process.kill()
        started._reader.join()
