"""The plain data that the Python API returns, and that the JSON API's schema describes."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict


class Spent(TypedDict):
    calls: int
    estimated_calls: int
    input_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    output_tokens: int
    unpriced_tokens: int
    cost_usd: float


class Event(TypedDict):
    id: str
    seq: int
    type: str
    schema: str
    actor: str
    scope: dict[str, str]
    causation: list[str]
    correlation: NotRequired[str]
    swarmRevision: NotRequired[str]
    evidence: NotRequired[Any]
    data: dict[str, Any]
    recordedAt: str
    previousHash: str | None
    previousOutline: NotRequired[str]
    salt: NotRequired[str]
    withheld: NotRequired[bool]
    hash: str


class AgentStatus(TypedDict):
    """A past state of a swarm has only the first four."""

    id: str
    head: str
    turns: int
    mail: int
    running: NotRequired[int]
    state: NotRequired[str]
    island: NotRequired[str]
    attempts: NotRequired[int]
    best_score: NotRequired[float | None]
    last_problem: NotRequired[str | None]
    spent: NotRequired[Spent]


class WaitingCall(TypedDict):
    id: str
    agent_id: str
    fork_id: str | None
    tool: str
    arguments: dict[str, Any]
    asked_at: str


class HarnessSummary(TypedDict):
    id: str
    root: str | None
    current_task: str | None
    iteration: int
    running: bool
    cancelled: bool
    closed: bool
    last_answer: str | None
    last_error: str | None
    message_count: int
    tool_call_count: int
    created_at: str


class ToolActivity(TypedDict):
    """`ok` and `result` are None until it has ended."""

    id: str
    tool: str
    call: str
    ok: bool | None
    result: str | None


class HarnessStatus(HarnessSummary):
    messages: list[dict[str, Any]]
    tool_activity: list[ToolActivity]
    waiting_calls: list[WaitingCall]
    spent: Spent


class Status(TypedDict):
    """A past state of a swarm has only the first six, `at` and `swarm`."""

    run: str
    id: str
    task: str
    state: Literal["running", "standby", "stopped", "interrupted", "archived", "past"]
    stop_detail: str | None
    agents: list[AgentStatus]
    at: NotRequired[int]
    swarm: NotRequired[dict[str, Any]]
    created_at: NotRequired[str]
    stop_reason: NotRequired[str | None]
    seconds: NotRequired[float | None]
    attempts: NotRequired[int]
    real_attempts: NotRequired[int]
    spent: NotRequired[Spent]
    caps: NotRequired[dict[str, Any] | None]
    seed: NotRequired[dict[str, Any] | None]
    best: NotRequired[dict[str, Any] | None]
    holdout: NotRequired[dict[str, Any] | None]
    regrading: NotRequired[int]
    queue: NotRequired[list[dict[str, Any]]]
    refused: NotRequired[list[dict[str, str]]]
    waiting_calls: NotRequired[list[WaitingCall]]
    harness: NotRequired[HarnessSummary]


class Verdict(TypedDict):
    ok: bool
    events: int
    commits: int
    head: str | None
    key: str | None
    is_own_key: bool
    signed_events: int
    withheld_events: int
    faults: list[str]


class TestResult(TypedDict):
    id: str
    status: Literal["unrun", "running", "passed", "failed"]
    why: str
    expects: str
    evidence: str | None
    thread: str
    turns: int
    failedTurns: int
    problems: list[str]


class ForkFacts(TypedDict):
    forkId: str
    frontier: int
    seq: int
    sourceId: str
    status: Literal["open", "approved", "denied"]
    stale: bool
    tested: bool
    tests: list[TestResult]
    objection: str | None
    spent: Spent
    comparison: dict[str, Any] | None
    decision: dict[str, Any] | None


class WorkspaceChange(TypedDict):
    agentId: str
    kind: Literal["seed", "source", "fork", "later", "plugin"]
    base: str | None
    head: str
    commits: list[dict[str, str]]
    diff: NotRequired[str]


class Review(TypedDict):
    id: str
    kind: Literal["proposal", "revision"]
    seq: int
    status: str
    base: str | None
    author: str
    reason: str
    recordedAt: str
    fromFork: str | None
    requests: dict[str, str]
    changedSince: list[str] | None
    changes: list[str]
    definition: dict[str, Any]
    definitionDiff: str
    workspaces: list[WorkspaceChange]
    fork: ForkFacts | None
    forks: list[ForkFacts]


class Point(TypedDict):
    """A result, and the run's count of attempts, time and cost when it came."""

    number: int
    commit_hash: str
    agent_id: str
    score: float | None
    seconds: float
    cost_usd: float


class ScoreHistory(TypedDict):
    bests: dict[str, list[Point]]
    sample: list[Point]


class Estimate(TypedDict):
    """With its 95% interval, if there are two runs or more. An end that is None has no bound."""

    value: float
    interval: list[float | None] | None
    runs: int


class Comparison(TypedDict):
    """`to_threshold`, `spent` and `curves` are by attempts, seconds and cost_usd."""

    task: str
    configuration: str
    runs: int
    unfinished: int
    best: Estimate | None
    held_out: Estimate | None
    threshold: float | None
    reached: int
    reached_interval: list[float] | None
    to_threshold: dict[str, Estimate | None]
    spent: dict[str, Estimate | None]
    agent_faults: dict[str, int]
    infrastructure_faults: dict[str, int]
    caveats: list[str]
    scores: dict[str, float | None]
    curves: dict[str, list[tuple[float, Estimate]]]
