"""A stand-in for W&B's server, with the requests that the real client makes of it."""

import gzip
import http.server
import json
import os
import re
from dataclasses import dataclass, field


@dataclass
class StoredRun:
    described: dict = field(default_factory=dict)
    streams: dict = field(default_factory=dict)  # each file's lines
    exit_code: int | None = None
    is_preempting: bool = False
    is_stopped: bool = False  # by the Stop button

    @property
    def history(self):
        return [json.loads(line) for line in self.streams.get("wandb-history.jsonl", [])]

    @property
    def state(self):
        if self.exit_code and self.is_preempting:
            return "preempted"
        return {None: "running", 0: "finished", 255: "killed"}.get(self.exit_code, "failed")


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        self.server.received.append(body)
        if self.server.refusal:
            return self.answer({"errors": [{"message": "refused"}]}, self.server.refusal)
        if self.command == "PUT":
            self.server.files[self.path] = body
            return self.answer({})
        request = json.loads(body) if body.startswith(b"{") else {}
        if self.path.endswith("/file_stream"):
            return self.answer(self.server.stream(self.path.split("/")[-2], request))
        name = re.match(r"\s*\w+ (\w+)", request.get("query", ""))
        operation = getattr(self.server, name[1], None) if name else None
        return self.answer({"data": operation(**request.get("variables") or {}) if operation else {}})

    do_PUT = do_POST

    def answer(self, content, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(encoded := json.dumps(content).encode())))
        self.end_headers()
        self.wfile.write(encoded)

    def log_message(self, *_):
        pass


class WandbServer(http.server.ThreadingHTTPServer):
    """A GraphQL operation is answered by the method of its name."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.runs, self.files, self.artifacts, self.received, self.refusal = {}, {}, [], [], None

    def environment(self, home):
        """That of a user who is logged in here, and nowhere else."""
        own = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "NETRC"))}
        login = {"HOME": str(home), "WANDB_BASE_URL": self.url, "WANDB_API_KEY": "a" * 40}
        return own | login | {"WANDB_ERROR_REPORTING": "false"}

    def handle_error(self, *_):
        pass  # Clients are killed on purpose.

    def stream(self, name, request):
        run = self.runs[name]
        for file, part in request.get("files", {}).items():
            lines = run.streams.setdefault(file, [])
            lines[part["offset"] : part["offset"] + len(part["content"])] = part["content"]
        run.is_preempting |= request.get("preempting", False)
        run.exit_code = request["exitcode"] if request.get("complete") else run.exit_code
        return {"exitcode": None, "limits": {}, "stopped": run.is_stopped}

    def Viewer(self):
        return {"viewer": {"id": "1", "entity": "team", "username": "me", "flags": "{}", "teams": {"edges": []}}}

    def GetDefaultEntity(self):
        return {"viewer": {"id": "1", "entity": "team"}}

    def ServerFeaturesQuery(self):
        return {"serverInfo": {"features": []}}

    def RunStoppedStatus(self, runId, **_):
        return {"project": {"run": {"stopped": self.runs[runId].is_stopped}}}

    def RunResumeStatus(self, name, project=None, **_):
        if bucket := self.runs.get(name):
            run, history = bucket, bucket.streams.get("wandb-history.jsonl", [])
            run.exit_code, run.is_preempting, run.is_stopped = None, False, False
            bucket = {
                "id": name,
                "name": name,
                "summaryMetrics": run.streams.get("wandb-summary.json", ["{}"])[-1],
                "historyLineCount": len(history),
                "historyTail": json.dumps(history[-1:]),
                "eventsLineCount": len(run.streams.get("wandb-events.jsonl", [])),
                "eventsTail": "[]",
                "logLineCount": 0,
                "config": run.described.get("config", "{}"),
                "wandbConfig": '{"t": 1}',
            }
        return {"model": {"id": "1", "name": project, "entity": {"id": "1", "name": "team"}, "bucket": bucket}}

    def UpsertBucket(self, **given):
        name = given.get("name") or given["id"]
        described = self.runs.setdefault(name, StoredRun()).described
        described |= {key: value for key, value in given.items() if value is not None}
        project = {"id": "1", "name": described.get("project"), "entity": {"id": "1", "name": "team"}}
        bucket = {"id": name, "name": name, "displayName": described.get("displayName"), "project": project}
        return {"upsertBucket": {"bucket": bucket, "inserted": False}}

    def CreateRunFiles(self, run, files, **_):
        files = [{"name": name, "uploadUrl": f"{self.url}/{run}/{name}"} for name in files]
        return {"createRunFiles": {"runID": run, "uploadHeaders": [], "files": files}}

    def ArtifactType(self, **_):
        return {"project": {"artifact": None}}

    def CreateArtifact(self, input):
        self.artifacts.append(input | {"committed": False})
        artifact = {"id": str(len(self.artifacts) - 1), "state": "PENDING", "artifactSequence": {}}
        return {"createArtifact": {"artifact": artifact}}

    def CreateArtifactManifest(self, artifactID, **_):
        file = {"id": "1", "uploadUrl": f"{self.url}/artifacts/{artifactID}/manifest", "uploadHeaders": []}
        return {"createArtifactManifest": {"artifactManifest": {"id": artifactID, "file": file}}}

    def UpdateArtifactManifest(self, artifactManifestID, **_):
        return {"updateArtifactManifest": self.CreateArtifactManifest(artifactManifestID)["createArtifactManifest"]}

    def CreateArtifactFiles(self, input):
        nodes = [
            {"uploadUrl": f"{self.url}/artifacts/{file['artifactID']}/{file['name']}", "uploadHeaders": []}
            | {"artifact": {"id": file["artifactID"]}}
            for file in input["artifactFiles"]
        ]
        return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}

    def CommitArtifact(self, artifactID):
        self.artifacts[int(artifactID)]["committed"] = True
        return {"commitArtifact": {"artifact": {"id": artifactID, "digest": "0"}}}
