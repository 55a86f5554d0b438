"""A Weights & Biases server in memory: as much of it as the client needs to start, resume and log to a run."""

import base64
import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Run:
    entity: str
    project: str
    name: str
    config: dict = field(default_factory=dict)
    history: list[dict] = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    exit_code: int | None = None

    def steps(self):
        return [row["step"] for row in self.history]


class Server(ThreadingHTTPServer):
    """`mood` is "well", "hanging", or an HTTP status to refuse with."""

    def __init__(self, key):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.key, self.mood, self.url = key, "well", f"http://127.0.0.1:{self.server_port}"
        self.runs: dict[str, Run] = {}
        self.unanswered = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def graphql(self, query, variables):
        match re.findall(r"\w+", query)[1]:
            case "Viewer":
                return {"viewer": {"id": "1", "entity": "me", "username": "me", "teams": {"edges": []}}}
            case "RunResumeStatus":
                run = self.runs.get(variables["name"])
                return {"model": {"bucket": run and _resume_status(run)}}
            case "UpsertBucket":
                return {"upsertBucket": {"bucket": self._upsert(variables)}}
            case "CreateRunFiles":
                files = [
                    {"name": name, "uploadUrl": f"{self.url}/upload/{name}"} for name in variables["files"]
                ]
                return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        return {}

    def file_stream(self, run_id, request):
        run, files = self.runs[run_id], request.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run.history[history["offset"] :] = map(json.loads, history["content"])
        if summary := files.get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        run.exit_code = request.get("exitcode", run.exit_code)
        return {}

    def _upsert(self, given):
        run_id = given["name"]
        new = Run(given.get("entity") or "me", given.get("project"), given.get("displayName"))
        run = self.runs.setdefault(run_id, new)
        run.config = json.loads(given.get("config") or "null") or run.config
        return {
            "id": run_id,
            "name": run_id,
            "displayName": run.name,
            "project": {"name": run.project, "entity": {"name": run.entity}},
            "historyLineCount": len(run.history),
        }


def _resume_status(run):
    return {
        "summaryMetrics": json.dumps(run.summary),
        "historyLineCount": len(run.history),
        "eventsLineCount": 0,
        "logLineCount": 0,
        "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
        "eventsTail": "[]",
        "config": json.dumps(run.config),
        "wandbConfig": json.dumps({"t": 1}),
    }


class _Handler(BaseHTTPRequestHandler):
    server: Server  # pyright: ignore[reportIncompatibleVariableOverride]

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        key = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if (mood := server.mood if key == f"api:{server.key}" else 401) != "well":
            server.unanswered += 1
            if mood == "hanging":
                return self.rfile.read(1)  # Until the client hangs up.
            return self._reply(mood, {"errors": [{"message": f"no entry for {key}"}]})
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.path == "/graphql":
            return self._reply(200, {"data": server.graphql(request["query"], request.get("variables"))})
        return self._reply(200, server.file_stream(self.path.split("/")[-2], request))

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self._reply(200, {})

    def _reply(self, status, value):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, format, *args):
        pass
