"""A Hub on the loopback interface, with just the routes that the real client needs. It must not import that client."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_stand_in"


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.branches = {}  # files by repository and branch
        self.snapshots = {}  # files by commit id
        self.private, self.commits, self.downloads = set(), [], []
        self.refuses_commits = False

    def files(self, repo, revision="main"):
        return self.branches[repo].get(revision, self.snapshots.get(revision))

    def commit_id(self, files):
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.snapshots[commit] = dict(files)
        return commit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    @property
    def authorised(self):
        return self.headers["Authorization"] == f"Bearer {TOKEN}"

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if not self.authorised:
            return self.reply({"error": "Invalid credentials"}, 401)
        if self.path == "/api/validate-yaml":
            return self.reply({})
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization'] or 'me'}/{asked['name']}"
            if repo not in hub.branches and (asked.get("private") or asked.get("visibility") == "private"):
                hub.private.add(repo)
            hub.branches.setdefault(repo, {"main": {}})
            return self.reply({"url": f"{hub.url}/{repo}"})
        repo, action, branch = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(\w+)/([^/?]+).*", self.path).groups()
        if action == "branch":
            hub.branches[repo].setdefault(branch, dict(hub.files(repo)))
            return self.reply({})
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.reply({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
        if hub.refuses_commits:
            return self.reply({"error": "Storage limit reached"}, 403)
        files = hub.branches[repo][branch]
        header, *lines = map(json.loads, body.splitlines())
        for line in lines:
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            else:
                del files[line["value"]["path"]]
        hub.commits.append((repo, header["value"]["summary"], sorted(files)))
        commit = hub.commit_id(files)
        return self.reply({"commitUrl": f"{hub.url}/{repo}/commit/{commit}", "commitOid": commit})

    def do_GET(self):
        hub = self.server
        route = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/([^/]+)/?(.*))?"
        found = re.fullmatch(route, unquote(urlsplit(self.path).path))
        repo, action, revision, name = found.groups() if found else [None] * 4
        if repo not in hub.branches or (repo in hub.private and not self.authorised):
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        files = hub.files(repo, revision or "main")
        if files is None:
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        commit = hub.commit_id(files)
        digests = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if action == "tree":
            listed = (path for path in files if path.startswith(name))
            return self.reply([{"type": "file", "path": p, "size": len(files[p]), "oid": digests[p]} for p in listed])
        if action != "resolve":
            siblings = [{"rfilename": path} for path in files]
            return self.reply({"id": repo, "sha": commit, "private": repo in hub.private, "siblings": siblings})
        if name not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        hub.downloads.append((repo, name))
        return self.reply(files[name], ETag=f'"{digests[name]}"', X_Repo_Commit=commit)

    do_HEAD = do_GET
