"""Who sees whose attempts. Each group of agents has a public folder, with a Git store of its own."""

from __future__ import annotations

import threading

from coral.ledger.state import State
from coral.runs.folder import PublicFolder, RunFolder
from coral.store.git import make_bare_repository
from coral.store.repository import GitStore
from coral.types import Attempt


class Scopes:
    def __init__(self, folder: RunFolder, state: State, seed: str, share_attempts: bool) -> None:
        self._folder = folder
        self._state = state
        self._seed = seed
        self._share_attempts = share_attempts
        self._stores: dict[str, GitStore] = {}
        self._lock = threading.Lock()

    def name(self, agent_id: str, island: str | None = None) -> str:
        """Of its scope, on its own island or on that one. The run's one shared scope has no name."""
        if not self._share_attempts:
            return agent_id
        return self._state.agent(agent_id).island if island is None else island

    def public(self, agent_id: str) -> PublicFolder:
        self.store(name := self.name(agent_id))
        return self._folder.scope(name)

    def peers(self, agent_id: str) -> list[str] | None:
        """Those whose attempts it sees, itself included. None for everyone."""
        name = self.name(agent_id)
        return [a.id for a in self._state.agents() if self.name(a.id, a.island) == name] if name else None

    def find_attempt(self, agent_id: str, prefix: str) -> Attempt:
        return self._state.find_attempt(prefix, self.peers(agent_id))

    def store(self, name: str) -> GitStore:
        """Makes the scope if it is new."""
        with self._lock:
            if name not in self._stores:
                public = self._folder.scope(name)
                if not (public.store / "refs/heads/seed").exists():
                    public.make()
                    make_bare_repository(public.store)
                    GitStore(public.store).link_objects(self._folder.seed_packs)
                    GitStore(public.store).set_ref("heads/seed", self._seed)
                self._stores[name] = GitStore(public.store)
            return self._stores[name]
