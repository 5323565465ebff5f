"""What a swarm's records are called, on a terminal and on a page alike."""

WORKSPACE_TITLES = {
    "seed": "its first files",
    "source": "committed on Main before the Fork",
    "plugin": "from its old pin to the new one",
    "fork": "committed in the Fork",
    "later": "committed on Main since; approval keeps these, unless it restores workspaces",
}


def short(record_id: str) -> str:
    return record_id[: record_id.index("_") + 9]
