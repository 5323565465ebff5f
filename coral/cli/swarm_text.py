"""A swarm's status, evolution and reviews as text for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from typing import Any

from coral.cli.status_text import heading, refusals_text, spending_text, status_report
from coral.runs import report
from coral.runs.naming import WORKSPACE_TITLES, short
from coral.spending import Spending, dollars
from coral.text import count, format_score, inert, one_line, table


def status_text(status: Mapping[str, Any]) -> str:
    """Of either kind of run."""
    if "swarm" not in status:
        return status_report(status)
    swarm, is_past = status["swarm"], "at" in status
    waiting = [
        f"{short(p['id'])} by {p['author']}: {one_line('; '.join(p['changes']) or 'workspaces only')}"
        for p in swarm["proposals"]
    ]
    waiting += [
        f"{short(fork['forkId'])} of {short(fork['sourceId'])}: {tally(fork)}" for fork in swarm["forks"]
    ]
    if more := swarm.get("moreProposals", 0) + swarm.get("moreForks", 0):
        waiting.append(f"and {more:,} older")
    summary = {
        **heading(status),
        **({"State": "stopping, once its mail has run"} if swarm.get("draining") else {}),
        "Revision": swarm["revision"] or "none yet",
        "Spent": "" if is_past else spending_text(status),
        "Open": "\n".join(waiting),
        "Refused": "" if is_past else refusals_text(status),
    }
    routes = swarm["definition"]["routes"]
    metered = not is_past and any(agent["spent"]["calls"] for agent in status["agents"])
    rows = (
        (
            agent["id"],
            *([] if is_past else [agent["state"]]),
            f"{agent['turns']:,}",
            f"{agent['mail'] - agent.get('running', 0):,}",
            agent["head"][: report.SHORT],
            one_line(", ".join(dict.fromkeys(r["to"] for r in routes if r["from"] == agent["id"])), 40)
            or "-",
            *([dollars(agent["spent"]["cost_usd"])] if metered else []),
            one_line(agent.get("last_problem") or ""),
        )
        for agent in status["agents"]
    )
    header = (
        "AGENT",
        *["STATE"] * (not is_past),
        "TURNS",
        "PENDING",
        "HEAD",
        "SENDS TO",
        *["COST"] * metered,
        "NOTE",
    )
    return f"{report.fields(summary)}\n\n{table(header, rows)}"


def tally(fork: Mapping[str, Any]) -> str:
    statuses = [test["status"] for test in fork["tests"]]
    parts = [f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)] or ["no tests"]
    if (scores := fork["comparison"]) and scores["fork"] and scores["main"]:
        parts.append(f"scores {_score(scores['fork'])} against Main's {_score(scores['main'])}")
    return ", ".join([*parts, *["stale"] * fork["stale"]])


def overview_text(overview: dict[str, Any]) -> str:
    rows = {
        each["seq"]: (
            short(each["id"]),
            each["status"],
            each["author"],
            "; ".join(each["changes"]) or ("workspaces only" if each["base"] else "the snapshot"),
        )
        for each in (*overview["revisions"], *overview["proposals"])
    }
    for fork in overview["forks"]:
        summary = f"frontier {fork['frontier']}; {tally(fork)}"
        rows[fork["seq"]] = (short(fork["forkId"]), fork["status"], short(fork["sourceId"]), summary)
    lines = ([one_line(cell, 90) for cell in row] for _, row in sorted(rows.items()))
    return f"{table(('ID', 'STATUS', 'FROM', 'SUMMARY'), lines)}\n\nSee one in full with: coral proposals ID"


def fork_text(fork: Mapping[str, Any]) -> str:
    tests = [
        "\n  ".join(
            [
                "; ".join(filter(None, (f"{test['status']}: {one_line(test['id'])}", test["why"]))),
                *(one_line(p, 200) for p in test["problems"][:5]),
            ]
        )
        for test in fork["tests"]
    ]
    decision, scores = fork["decision"] or {}, fork["comparison"]
    return report.fields(
        {
            "Fork": f"{fork['forkId']}, {fork['status']}" + (f" by {decision['by']}" if decision else ""),
            "Because": decision.get("reason", ""),
            "Override": decision.get("override", ""),
            "Frontier": str(fork["frontier"]),
            "Tests": "\n".join(tests) or "none",
            "Scores": _comparison(scores) if scores else "",
            "Spent": str(Spending(**fork["spent"])) if fork["spent"]["calls"] else "",
        }
    )


def review_text(review: Mapping[str, Any]) -> str:
    """New grants come first."""
    asks = [
        f"{one_line(purpose, 200)} ({one_line(name, 200)})" for name, purpose in review["requests"].items()
    ]
    head = {
        "ASKS TO": "\n".join(asks),
        review["kind"].title(): f"{review['id']}, {review['status']}",
        "By": f"{review['author']}, {report.moment(review['recordedAt'])} UTC",
        "Reason": review["reason"],
        "Base": review["base"] or "",
        "STALE": review["changedSince"]
        and "\n".join(["another Revision is active now, which", *review["changedSince"]]),
        "Changes": "\n".join(review["changes"]) or "none to the definition",
    }
    parts = [report.fields(head), _indented(review["definitionDiff"])]
    for change in review["workspaces"]:
        commits = [
            f"  {each['commit'][: report.SHORT]}  {one_line(each['message'], 100)}"
            for each in change["commits"]
        ]
        title = f"{change['agentId']}, {WORKSPACE_TITLES[change['kind']]} ({count(len(commits), 'commit')}):"
        parts += ["\n".join([title, *commits]), _indented(change.get("diff", ""))]
    parts += map(fork_text, [review["fork"]] if review["fork"] else review["forks"])
    return "\n\n".join(filter(None, parts))


def plugin_table(plugins: list[dict[str, Any]]) -> str:
    rows = (
        (
            each["id"],
            each["state"],
            each["commit"][: report.SHORT],
            "the same" if each["draftCommit"] == each["commit"] else each["draftCommit"][: report.SHORT],
            one_line(", ".join(each.get("exposedTo", ()))) or "-",
            one_line(each["problem"] or "no key granted" * bool(each["ungranted"])),
        )
        for each in plugins
    )
    return (
        table(("PLUGIN", "STATE", "PIN", "DRAFT", "COMMAND FOR", "NOTE"), rows)
        if plugins
        else "It has no plugins."
    )


def plugin_text(plugin: dict[str, Any]) -> str:
    def line(commit: dict[str, str]) -> str:
        pinned = " (pinned)" * (commit["commit"] == plugin["commit"])
        return f"{commit['commit'][: report.SHORT]}{pinned}  {one_line(commit['message'], 100)}"

    facts = {
        "Plugin": f"{plugin['id']}, {plugin['state']}",
        "Problem": plugin["problem"] or "",
        "Lacks": "\n".join(f"--grant {name}" for name in plugin["ungranted"]),
        "Pin": plugin["commit"],
        "Draft": plugin["draftCommit"],
        "Command": f"{plugin['command']}, for {', '.join(plugin.get('exposedTo', ())) or 'nobody'}",
        "Ingress": ", ".join(plugin["ingressTo"]),
        "Input": f"POST {plugin['inputPath']} on the dashboard's port" if plugin["inputPath"] else "",
        "Lineage": "\n".join(map(line, plugin["lineage"])),
        "Dropped": "\n".join(
            f"{each['commit'][: report.SHORT]}  by {each['agentId']}" for each in plugin["setAside"]
        ),
        "Output": plugin["log"][-2000:],
    }
    return f"{report.fields(facts)}\n\n{_indented(plugin['diff'])}".rstrip()


def commit_text(commit: dict[str, Any]) -> str:
    names = {
        "Commit": "commit",
        "Parent": "parentCommit",
        "Agent": "agentId",
        "Fork": "forkId",
        "Event": "eventId",
        "Message": "message",
    }
    facts = report.fields({name: commit[key] for name, key in names.items()})
    return f"{facts}\n\n{inert(commit.get('diff', ''))}".rstrip()


def inspection_text(found: dict[str, Any]) -> str:
    def listed(key: str) -> str:
        return "\n".join(one_line(each, 200) for each in found.get(key, ()))

    def agent_line(agent: dict[str, Any]) -> str:
        program = " ".join(agent["command"] or ())
        facts = [
            agent["harness"],
            agent["model"],
            program and f"runs {one_line(program)}",
            agent.get("turnPolicy"),
        ]
        facts += (
            [agent["composer"] or "no composer", count(len(agent["files"]), "file")]
            if "files" in agent
            else []
        )
        return f"{agent['id']}: {', '.join(filter(None, facts))}"

    routes: dict[str, list[str]] = {}
    for route in found.get("routes", ()):
        routes.setdefault(route["from"], []).append(route["to"])
    for edge in found.get("pluginIngress", ()):
        routes.setdefault(f"plugin/{edge['plugin']}", []).append(edge["ingressTo"])
    plugins = (
        f"{p['id']} at {p['commit'][: report.SHORT]}, for {', '.join(p.get('exposedTo', ())) or 'nobody'}"
        for p in found.get("plugins", ())
    )
    return report.fields(
        {
            found["kind"].title(): one_line(found["name"]),
            "About": one_line(found["description"], 300),
            "Asks to": "\n".join(
                f"{one_line(why, 200)} ({one_line(name, 200)})" for name, why in found["requests"].items()
            )
            or "do nothing that takes a grant",
            "Agents": "\n".join(map(agent_line, found["agents"])),
            "Routes": "\n".join(f"{sender} -> {', '.join(to)}" for sender, to in routes.items()),
            "Plugins": "\n".join(plugins),
            "Tests": "\n".join(
                one_line(f"{t['id']} expects {t['expect']['eventType']}", 200) for t in found.get("tests", ())
            ),
            "Grader": found["grader"] or "",
            **{
                key.title(): listed(key)
                for key in ("seed", "data", "private", "setup", "packages", "dropped")
            },
        }
    )


def _comparison(scores: dict[str, Any]) -> str:
    lines = []
    for name, result in (("Fork", scores["fork"]), ("Main", scores["main"])):
        if result:
            spent = Spending(**result["spent"])
            said = report.grader_words(result)
            lines.append(
                f"{name} {_score(result)}, for {dollars(spent.cost_usd)} and {count(spent.tokens, 'token')}"
            )
            lines += [f"  {one_line(said, 300)}"] * bool(said)
        else:
            lines.append(f"{name} not graded yet")
    return "\n".join([*lines, f"({'lower' if scores['direction'] == 'minimize' else 'higher'} is better)"])


def _score(result: dict[str, Any]) -> str:
    if result["score"] is None:
        return f"nothing ({result['failure']})"
    return format_score(result["score"]) + " (self-reported)" * bool(result["selfReported"])


def _indented(text: str) -> str:
    """So that an agent's lines cannot pass for coral's own."""
    return textwrap.indent(inert(text).rstrip(), "    | ", lambda _: True)
