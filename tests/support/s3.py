"""An S3 server on loopback: moto's, as a process, behind a proxy that counts and can be stopped.

moto keeps objects in memory, so it is the proxy that restarts, and the objects stay.
"""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import unquote

from tests.support.http import Response, serve

_SERVER = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.disable()
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


def environment(endpoint):
    """With these, botocore looks for no other host, and for no credentials."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


@contextmanager
def moto_server():
    """Yields its port."""
    env = os.environ | environment("http://127.0.0.1:9")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _SERVER], env=env, **pipes) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


class S3:
    """A new bucket at `url`, reached with `env`. `intercept` may answer in the server's place."""

    def __init__(self, moto_port):
        self.bucket = f"b{os.urandom(6).hex()}"
        self.url = f"s3://{self.bucket}/fleet"
        self.requests = []
        self.intercept = lambda request: None
        self._moto_port, self._port, self._stack = moto_port, 0, ExitStack()
        self._ask("PUT", f"/{self.bucket}")
        self.start()
        self.env = environment(self._proxy.url)

    def start(self):
        self._proxy = self._stack.enter_context(serve(self._answer, port=self._port))
        self._port = self._proxy.server_port

    def stop(self):
        self._proxy.handler = hang_up  # on connections that are kept alive
        self._stack.close()

    def _answer(self, request):
        self.requests.append(request)
        return self.intercept(request) or self.forward(request)

    def forward(self, request):
        headers = {name: value for name, value in request.headers.items() if name != "expect"}
        return self._ask(request.method, request.path, request.body, headers)

    def _ask(self, method, path, body=b"", headers=None):
        signed = {
            "authorization": "AWS4-HMAC-SHA256 Credential=dummy-key/1/us-east-1/s3/aws4_request"
        }
        with closing(HTTPConnection("127.0.0.1", self._moto_port, timeout=60)) as connection:
            connection.request(method, path, body, headers or signed)
            reply = connection.getresponse()
            kept = {k: v for k, v in reply.getheaders() if k.lower() != "connection"}
            return Response(reply.read(), reply.status, kept)

    def put(self, key, data):
        assert self._ask("PUT", f"/{self.bucket}/{key}", data).status == 200

    def get(self, key):
        return self._ask("GET", f"/{self.bucket}/{key}").body

    def objects(self):
        listing = self._ask("GET", f"/{self.bucket}?list-type=2&max-keys=100000").body.decode()
        return re.findall("<Key>(.*?)</Key>", listing)

    def downloads(self):
        """The keys whose bodies were asked for."""
        gets = (unquote(each.path) for each in self.requests if each.method == "GET")
        return [path.removeprefix(f"/{self.bucket}/") for path in gets if "?" not in path]


def hang_up(request):
    raise ConnectionError


def refusal():
    body = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
    return Response(body, 403, {"content-type": "application/xml"})
