import http.client
import json
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class ServerProcess:
    process: subprocess.Popen
    port: int

    def wait_for_log(self, text):
        output = ""
        while text not in output:
            output += (line := self.process.stderr.readline())
            assert line, output
        return output

    def open_connection(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def send_request(self, path, body=None, **headers):
        """Returns the status and the body, which is parsed if it is JSON."""
        body = body if isinstance(body, bytes | None) else json.dumps(body)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection = self.open_connection()
        connection.request("GET" if body is None else "POST", path, body, headers)
        with connection.getresponse() as response:
            content, is_json = response.read(), "json" in response.getheader("Content-Type", "")
        connection.close()
        return response.status, json.loads(content) if is_json else content.decode()


@contextmanager
def start_server(*arguments, prelude="", ready_text="Ready"):
    script = f"{prelude}\nfrom mmedge.commands.main import main; main()"
    command = [sys.executable, "-c", script, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = ServerProcess(process, 0)
            server.port = int(re.search(r":(\d+)\n", server.wait_for_log("Listening"))[1])
            server.wait_for_log(ready_text)
            yield server
        finally:
            process.kill()
