"""Stand-ins on loopback for Hugging Face and for PaddleNLP's hub."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REVISION = "a" * 40


def _files(folder):
    paths = sorted(folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}


class _Handler(BaseHTTPRequestHandler):
    def _content(self):
        path = self.path.partition("?")[0]
        for name, folder in self.server.hugging_face.items():
            files = _files(folder)
            if path.startswith(f"/api/models/{name}/tree"):
                entries = [
                    {"type": "file", "path": file, "size": local.stat().st_size, "oid": "0"}
                    for file, local in files.items()
                ]
                return json.dumps(entries).encode()
            if f"{path}/revision".startswith(f"/api/models/{name}/revision"):
                siblings = [
                    {"rfilename": file, "size": local.stat().st_size}
                    for file, local in files.items()
                ]
                return json.dumps({"id": name, "sha": REVISION, "siblings": siblings}).encode()
        for hub, form in (
            (self.server.hugging_face, f"/{{}}/resolve/{REVISION}/{{}}"),
            (self.server.hugging_face, "/{}/resolve/main/{}"),
            (self.server.paddlenlp, "/paddlenlp/models/community/{}/{}"),
        ):
            for name, folder in hub.items():
                for file, local in _files(folder).items():
                    if path == form.format(name, file):
                        return local.read_bytes()
        return None

    def do_HEAD(self):
        content = self._content()
        if "/gated/resolve/" in self.path:
            content = None
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
        else:
            self.send_response(404 if content is None else 200)
            if content is None and self.path.startswith("/api/"):
                self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", str(len(content or b"")))
        if content is not None:
            self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
            self.send_header("X-Repo-Commit", REVISION)
        self.end_headers()
        return content

    def do_GET(self):
        self.server.fetched.append(self.path.rpartition("/")[2])
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *_):
        pass


@contextmanager
def serve(home, *, hugging_face=None, paddlenlp=None):
    """Each hub is {name: folder}. Gives the environment for a process, and the files fetched.

    On Hugging Face, a model whose name ends in /gated refuses its files.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hugging_face, server.paddlenlp = hugging_face or {}, paddlenlp or {}
        server.fetched = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        environment = {
            "HF_ENDPOINT": address,
            "HF_HUB_CACHE": str(home / "hugging_face"),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_ETAG_TIMEOUT": "60",
            "PPNLP_ENDPOINT": f"{address}/paddlenlp",
            "PPNLP_HOME": str(home / "paddlenlp"),
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        yield environment, server.fetched
        server.shutdown()
