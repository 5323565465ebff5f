"""A dashboard's server, as a client sees it."""

import json
import re
from urllib.parse import urlencode, urlsplit

import urllib3

from tests.lab import eventually


class Dashboard:
    def __init__(self, process):
        """`process` prints its URL."""
        (self.url,) = eventually(lambda: re.findall(r"Dashboard: (\S+)\n", process.console.read_text()), 800)
        self.origin, _, self.token = self.url.partition("/?token=")
        self.http = urllib3.PoolManager(retries=False, timeout=120)
        self.run = urlsplit(self.request("GET", "/").headers["Location"]).path

    def link(self, path="", **query):
        """A path with no leading slash is within the run."""
        path = path if path.startswith("/") else f"{self.run}/{path}".rstrip("/")
        return f"{self.origin}{path}?{urlencode({**query, 'token': self.token})}"

    def request(self, method, path, query=None, **options):
        return self.http.request(method, self.link(path, **(query or {})), **options)

    def api(self, path="", body=None, status=200, **query):
        response = self.request(
            "GET" if body is None else "POST", f"/api{self.run}/{path}".rstrip("/"), query, json=body
        )
        assert response.status == status, response.data
        return json.loads(response.data)


def pages_of(run):
    """One of each kind, as a path and a query."""
    agent, last = next(iter(run.state.heads())), run.state.last_seq()
    found = [("/runs", {}), ("", {}), (f"agents/{agent}", {}), ("events", {}), (f"events/{last}", {})]
    found += [("events", {"agent": agent, "type": "agent.paused"}), ("events", {"before": last // 2})]
    if run.is_swarm:
        found += [
            ("", {"at": max(last // 2, 1)}),
            ("", {"at": 1}),
            ("evolution", {}),
            ("threads", {}),
            ("commits", {}),
        ]
        found += [("thread", {"id": thread["id"]}) for thread in run.threads(10)]
        found += [(f"commits/{run.state.heads()[agent]}", {})]
        evolution = run.evolution(3)
        ids = [
            each.get("id") or each["forkId"]
            for kind in ("revisions", "proposals", "forks")
            for each in evolution[kind]
        ]
        return found + [(f"reviews/{id}", {}) for id in ids]
    best = run.state.best() or run.attempt(run.state.run().seed)
    found += [
        ("", {"by": "agent", "over": "number"}),
        ("", {"by": "island", "over": "cost_usd"}),
        ("attempts", {}),
    ]
    found += [("attempts", {"search": "nothing like it"}), ("attempts", {"skip": last // 4, "order": "all"})]
    found += [(f"attempts/{best.commit_hash}", {}), ("lineage", {})]
    for shelf in ("notes", "skills"):
        found += [
            (f"library/{shelf}", query)
            for query in ({}, *({"name": d.name} for d in run.library().newest(shelf, 1)))
        ]
    return found


def api_calls_of(run):
    """Each of the JSON API's reads, as a path within the run and a query."""
    (agent, head), last = next(iter(run.state.heads().items())), run.state.last_seq()
    found = [
        ("", {}),
        ("events", {}),
        ("events", {"agent": agent, "before": last // 2}),
        (f"events/{last}", {}),
    ]
    found += [(f"agents/{agent}/{what}", {}) for what in ("steps", "resources")] + [("diff", {"head": head})]
    if run.is_swarm:
        review = f"reviews/{run.evolution(1)['forks'][0]['forkId']}"
        found += [
            (where, {}) for where in ("evolution", "plugins", "threads", review, f"{review}/definition")
        ]
        return [*found, ("", {"at": last // 2}), ("thread", {"id": run.threads(1)[0]["id"]})]
    found += [(where, {}) for where in ("attempts", "scores", "library/notes", "library/skills")]
    return [*found, ("attempts", {"search": "nothing like it"}), (f"attempts/{head}", {"diff": True})]
