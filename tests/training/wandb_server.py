"""Enough of W&B's server, on loopback, for an agent and its runs."""

import gzip
import json
import re
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    """Hands out `trials` of `sweep`, and keeps what each run sends."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sweep, self.trials = {}, []
        self.projects, self.exit_codes = {}, {}
        self.configs, self.history = defaultdict(dict), defaultdict(list)

    def environment(self, home):
        """Settings that keep all of wandb's traffic here, and all its files in `home`."""
        return {
            "WANDB_MODE": "online",
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": "0" * 40,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_X_DISABLE_STATS": "true",
            "WANDB_X_DISABLE_META": "true",
            "WANDB_X_DISABLE_MACHINE_INFO": "true",
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": self.url,
            "WANDB_CONSOLE": "off",
            **{f"WANDB_{kind}_DIR": str(home) for kind in ("CACHE", "CONFIG", "DATA")},
            "NETRC": str(home / "netrc"),
            "NO_PROXY": "127.0.0.1",
        }

    def logged(self, run, name):
        """The step and value of each row that has `name`."""
        return [(row["trainer/global_step"], row[name]) for row in self.history[run] if name in row]

    def stream(self, run, body):
        lines = body.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        self.history[run] += map(json.loads, lines)
        if body.get("complete"):
            self.exit_codes[run] = body["exitcode"]
        return {}

    def answer(self, operation, given):
        match operation:
            case "Viewer" | "GetViewer":
                return {"viewer": {"id": "user", "entity": "team", "username": "user", "flags": "{}"}}
            case "SweepWithRuns":
                return {"project": {"sweep": {"config": json.dumps(self.sweep), "runs": {"edges": []}}}}
            case "CreateAgent":
                return {"createAgent": {"agent": {"id": "agent"}}}
            case "Heartbeat":
                idle = self.trials and not json.loads(given["runState"])
                return {"agentHeartbeat": {"commands": json.dumps([self._next_trial()] if idle else [])}}
            case "RunResumeStatus":
                return {"model": {"bucket": self._status(given["name"])}}
            case "UpsertBucket":
                return {"upsertBucket": {"bucket": self._upsert(given)}}
            case "CreateRunFiles":
                return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": []}}
        return {}

    def _next_trial(self):
        run, values = self.trials.pop(0)
        args = {name: {"value": value} for name, value in values.items()}
        return {"type": "run", "run_id": run, "program": "", "args": args}

    def _upsert(self, given):
        run = given.get("name") or given["id"]
        project = self.projects.setdefault(run, given.get("project"))
        self.configs[run] |= {
            key: item["value"] for key, item in json.loads(given.get("config") or "{}").items()
        }
        return {"id": run, "name": run, "project": {"name": project, "entity": {"name": "team"}}}

    def _status(self, run):
        rows = self.history[run]
        return {
            "id": run,
            "name": run,
            "config": "{}",
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": json.dumps(rows[-1]),
            "historyTail": json.dumps([json.dumps(rows[-1])]),
            "historyLineCount": len(rows),
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(raw) if self.headers["Content-Encoding"] == "gzip" else raw)
        if self.path.endswith("/file_stream"):
            reply = self.server.stream(self.path.split("/")[-2], body)
        else:
            operation = re.search(r"(?:query|mutation)\s*(\w*)", body["query"])[1]
            reply = {"data": self.server.answer(operation, body.get("variables"))}
        content = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass
