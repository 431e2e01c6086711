"""A Hugging Face Hub mock on the loopback interface."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "owner/model"
COMMIT = "a" * 40


class MockHub(ThreadingHTTPServer):
    """Serves `files` as REPOSITORY. It closes each connection after one response, so every request opens a new one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.file_errors = {}  # file name: (HTTP status, X-Error-Code)
        self.truncated_files = set()
        self.api_status = 200
        self.drops_connections = False
        self.downloaded_files = []


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if hub.drops_connections:
            return
        if f"/{REPOSITORY}/" not in f"{path}/":
            self.send_body(401, headers={"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path:
            self.send_file(path.split("/", 5)[5])
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in hub.files.items()
            ]
            self.send_body(200, json.dumps(entries).encode())
        else:
            self.send_body(hub.api_status, json.dumps({"id": REPOSITORY, "sha": COMMIT}).encode())

    do_HEAD = do_GET

    def send_file(self, name):
        hub = self.server
        if name in hub.file_errors or name not in hub.files:
            status, error_code = hub.file_errors.get(name, (404, "EntryNotFound"))
            self.send_body(status, headers={"X-Error-Code": error_code})
            return
        content = hub.files[name]
        if self.command == "GET":
            hub.downloaded_files.append(name)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest(), "Content-Length": len(content)}
        self.send_body(200, b"" if name in hub.truncated_files else content, headers)

    def send_body(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
