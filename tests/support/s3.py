"""An S3 server on loopback: moto's, as a process, behind a proxy that counts and can be stopped.

moto keeps objects in memory, so it is the proxy that restarts, and the objects stay. `DurableS3`
is for killing the server itself.
"""

import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import unquote

from tests.support.http import Response, serve
from tests.support.servers import Server

_SERVER = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.disable()
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""

_DURABLE_SERVER = """
import json, logging, sys, threading
from moto.server import create_backend_app
from werkzeug import Client, Request, serving
logging.disable()
moto, one_at_a_time = Client(create_backend_app("s3"), use_cookies=False), threading.Lock()

def ask(method, path, headers, body):
    return moto.open(path, method=method, headers=headers, data=bytes.fromhex(body))

@Request.application
def store(request):
    headers = {k: v for k, v in request.headers if k not in ("Transfer-Encoding", "Expect")}
    asked = request.method, request.full_path, headers, request.get_data().hex()
    with one_at_a_time:
        if request.method not in ("GET", "HEAD"):
            print(json.dumps(asked), file=journal, flush=True)
        return ask(*asked)

journal = open("journal", "a+")
journal.seek(0)
whole = journal.read().rpartition("\\n")[0]  # a kill may have torn the last line
journal.truncate(len(whole) + bool(whole))
ask("PUT", "/durable", {}, "")
for line in whole.splitlines():
    ask(*json.loads(line))
serving.make_server("127.0.0.1", int(sys.argv[1]), store, threaded=True).serve_forever()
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


class DurableS3(Server):
    """Stopping it is a crash. It journals each write before it answers, and so keeps them."""

    url = "s3://durable/fleet"

    def __init__(self):
        super().__init__()
        self.env = environment(f"http://127.0.0.1:{self.port}")
        self.options = {"env": os.environ | self.env}

    def command(self):
        return [sys.executable, "-c", _DURABLE_SERVER, str(self.port)]

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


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
