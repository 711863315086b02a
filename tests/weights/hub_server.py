"""A Hugging Face Hub on loopback, with the routes that huggingface_hub's source asks for.

Those are in hf_api.py (repositories, cards), _commit_api.py (upload modes, commits), lfs.py (large files, in parts) and
file_download.py. Xet, the client's other way to move large files, is not here.
"""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

from huggingface_hub import ModelCard

WRITER, READER = "hf_dummy_writer", "hf_dummy_reader"
SIGNATURE = "signature=secret"
PART_BYTES = 5 * 2**20
REPOSITORY = r"(?P<name>[\w.-]+/[\w.-]+?)"


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


@dataclass
class Repository:
    private: bool
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)

    @property
    def files(self):
        return self.commits.get(self.refs.get("main"), {})

    def commit(self, files):
        content = self.files | files
        sha = compute_sha256(
            repr([len(self.commits), {name: compute_sha256(data) for name, data in content.items()}]).encode()
        )[:40]
        self.commits[sha], self.refs["main"] = content, sha
        return sha


class Hub(ThreadingHTTPServer):
    def __init__(self, listener):
        super().__init__(listener.getsockname(), Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.url = listener, "http://{}:{}".format(*listener.getsockname())
        self.reset()

    def reset(self):
        self.repositories, self.blobs, self.parts = {}, {}, {}
        self.requests = []  # (method, path, body)
        self.disconnect_count = 0  # how many of the next transfers of large files are disconnected
        self.commit_error = None  # the status and the reason with which a commit is rejected


class HttpError(Exception):
    def __init__(self, status, message, code=""):
        self.status, self.headers = status, {"X-Error-Message": message, "X-Error-Code": code}


class Handler(BaseHTTPRequestHandler):
    def handle_request_method(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        path = unquote(urlparse(self.path).path)
        self.server.requests.append((self.command, path, self.body))
        routes = {
            "POST /api/repos/create": self.create_repository,
            "POST /api/validate-yaml": self.validate_card,
            f"GET /api/models/{REPOSITORY}(?:/revision/main)?": self.get_repository_info,
            f"POST /api/models/{REPOSITORY}/preupload/main": self.get_upload_modes,
            f"POST /api/models/{REPOSITORY}/commit/main": self.commit,
            rf"POST /{REPOSITORY}\.git/info/lfs/objects/batch": self.start_lfs_batch,
            r"PUT /storage/(?P<oid>\w+)/(?P<number>\d+)": self.put_part,
            r"POST /storage/(?P<oid>\w+)": self.join_parts,
            r"GET /storage/(?P<oid>\w+)": self.get_blob,
            f"(?:HEAD|GET) /{REPOSITORY}/resolve/(?P<revision>[^/]+)/(?P<file>.+)": self.resolve_file,
        }
        try:
            if self.server.commit_error and path.endswith("/commit/main"):
                raise HttpError(*self.server.commit_error)
            for pattern, action in routes.items():
                if match := re.fullmatch(pattern, f"{self.command} {path}"):
                    return action(**match.groupdict())
            raise HttpError(404, "no such route")
        except HttpError as error:
            self.reply({"error": error.headers["X-Error-Message"]}, error.status, error.headers)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request_method

    def log_message(self, *_):
        pass

    def reply(self, content, status=200, headers=None, truncate=False):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in ((headers or {}) | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if truncate else content)

    def should_disconnect(self):
        self.server.disconnect_count -= 1
        return self.server.disconnect_count >= 0

    def require_writer(self):
        if self.token != WRITER:
            raise HttpError(*((403, "Read-only token") if self.token == READER else (401, "Invalid credentials")))

    def get_repository(self, name):
        repository = self.server.repositories.get(name)
        if not repository or (repository.private and self.token not in (WRITER, READER)):
            raise HttpError(404 if self.token else 401, "Repository not found", "RepoNotFound")
        return repository

    def create_repository(self):
        self.require_writer()
        request = json.loads(self.body)
        name = f"{request['organization']}/{request['name']}"
        status = 409 if name in self.server.repositories else 200
        private = request.get("visibility") == "private" or bool(request.get("private"))
        self.server.repositories.setdefault(name, Repository(private))
        self.reply({"url": f"{self.server.url}/{name}"}, status)

    def validate_card(self):
        header = ModelCard(json.loads(self.body)["content"]).data
        if header.license not in (None, "apache-2.0", "other") or (header.license == "other") != bool(
            header.license_name
        ):
            raise HttpError(400, "license must be one that the Hub lists, or 'other' with a license_name")
        self.reply({})

    def get_repository_info(self, name):
        repository = self.get_repository(name)
        self.reply({"id": name, "private": repository.private, "sha": repository.refs.get("main")})

    def get_upload_modes(self, name):
        self.require_writer()
        files = json.loads(self.body)["files"]
        modes = {file["path"]: "lfs" if file["path"].endswith(".safetensors") else "regular" for file in files}
        self.reply({"files": [dict(path=path, uploadMode=mode, shouldIgnore=False) for path, mode in modes.items()]})

    def start_lfs_batch(self, name):
        self.require_writer()
        objects = json.loads(self.body)["objects"]
        for lfs_object in objects:
            if lfs_object["oid"] not in self.server.blobs:
                url = f"{self.server.url}/storage/{lfs_object['oid']}"
                parts = {str(i + 1): f"{url}/{i + 1}?{SIGNATURE}" for i in range(-(-lfs_object["size"] // PART_BYTES))}
                lfs_object["actions"] = {"upload": {"href": url, "header": parts | {"chunk_size": str(PART_BYTES)}}}
        self.reply({"objects": objects})

    def put_part(self, oid, number):
        if not self.should_disconnect():  # otherwise the connection closes without an answer
            self.server.parts[oid, int(number)] = self.body
            self.reply(b"", headers={"ETag": compute_sha256(self.body)})

    def join_parts(self, oid):
        content = b"".join(self.server.parts.pop((oid, part["partNumber"])) for part in json.loads(self.body)["parts"])
        if compute_sha256(content) != oid:
            raise HttpError(400, "wrong hash")
        self.server.blobs[oid] = content
        self.reply({})

    def commit(self, name):
        self.require_writer()
        lines = [json.loads(line) for line in self.body.splitlines()]
        files = {
            value["path"]: base64.b64decode(value["content"]) if key == "file" else self.server.blobs[value["oid"]]
            for key, value in ((line["key"], line["value"]) for line in lines[1:])
        }
        sha = self.get_repository(name).commit(files)
        self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{sha}", "commitOid": sha})

    def resolve_file(self, name, revision, file):
        repository = self.get_repository(name)
        sha = repository.refs.get(revision, revision)
        if sha not in repository.commits:
            raise HttpError(404, "Revision not found", "RevisionNotFound")
        if file not in repository.commits[sha]:
            raise HttpError(404, "Entry not found", "EntryNotFound")
        content = repository.commits[sha][file]
        headers = {"X-Repo-Commit": sha, "ETag": f'"{compute_sha256(content)}"'}
        if file.endswith(".safetensors") and self.command == "GET":
            self.server.blobs[compute_sha256(content)] = content
            return self.reply(
                b"", 302, {"Location": f"{self.server.url}/storage/{compute_sha256(content)}?{SIGNATURE}"}
            )
        self.reply(content, headers=headers)

    def get_blob(self, oid):
        content, start = self.server.blobs[oid], int(re.sub(r"\D", "", self.headers.get("Range", "0")))
        headers = {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"} if start else {}
        self.reply(content[start:], 206 if start else 200, headers, truncate=self.should_disconnect())
