"""An agent's own clone. It borrows objects from the scope's read-only store, so it starts at once."""

from __future__ import annotations

import os
import re
import threading

from coral.errors import Refused
from coral.sandbox import paths, setup_output
from coral.sandbox.wire import STDOUT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from coral.sandbox.processes import Processes

CLONE_ATTRIBUTES = "clone-attributes"
"""A file in a served harness's store, which overrules every .gitattributes in its clone."""
_EMPTY_BLOB = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
_CHECKED_OUT = paths.HOME + "/.coral-checked-out"
_MOVE_OUT = """
chmod -R u+rwX .; rm -f .git/index.lock; mkdir -p "$1"
find . -mindepth 1 -maxdepth 1 ! -name .git -exec mv {} "$1" ';'
find . -mindepth 1 -maxdepth 1 ! -name .git -exec rm -rf {} +
"""
_CONFIG = f"""\
[core]
\trepositoryformatversion = 0
\tlogAllRefUpdates = true
\texcludesFile = %s/coral-setup-output
[remote "origin"]
\turl = {paths.STORE}
\tfetch = +refs/heads/*:refs/remotes/origin/*
"""


class Worktree:
    def __init__(self, processes: Processes, root: str = paths.WORKSPACE) -> None:
        self.root = root
        self._git_dir = f"{root}/.git"
        self._last_shared = f"{root}/.git/coral-shared"
        self.lock = threading.Lock()
        self.is_new = False
        self._processes = processes
        self._uncommitted: list[str] = []
        self._head = self._branch = self._warnings = ""

    def git(
        self,
        *arguments: str,
        feed: bytes = b"",
        write: Callable[[bytes], object] | None = None,
        allow: int = 0,
        **variables: str,
    ) -> str:
        """Runs Git, and returns its output unless `write` takes it."""
        argv = ["git", "-c", "maintenance.auto=false", "-c", "core.hooksPath=/dev/null", *arguments]
        process = self._processes.start(argv, self.root, {**os.environ, **variables})
        process.feed(iter([feed]))
        output, errors = bytearray(), bytearray()
        for tag, data in process.output():
            (write or output.extend)(data) if tag == STDOUT else errors.extend(data)
        self._warnings = os.fsdecode(bytes(errors))
        if process.popen.returncode not in (0, allow):
            raise Refused(f"git {arguments[0]} failed: {errors.decode(errors='replace').strip()}")
        return os.fsdecode(bytes(output)).strip()

    def prepare(self, head: str, branch: str, uncommitted: list[str]) -> None:
        """Makes the clone, or mends one that a kill damaged. Its files are kept."""
        self._head, self._branch, self._uncommitted = head, branch, uncommitted
        self._unlock()
        self.is_new = not os.path.exists(_CHECKED_OUT) and not os.path.exists(self._last_shared)
        if os.path.exists(self._last_shared):
            self._write_excludes()
            try:
                self.git("rev-parse", "--verify", "HEAD^{tree}")
            except Refused:
                os.unlink(self._last_shared)
        self.mend(fresh=self.is_new)
        self.mark_shared(head)  # After a move, the store has this but not what its old neighbours made.
        _write(_CHECKED_OUT, "")

    def adopt(self, head: str) -> None:
        """For a further clone, which is checked out afresh whenever it is not there."""
        self._head, self._branch = head, "main"
        if not os.path.isdir(self.root):
            if os.path.lexists(self.root):
                os.unlink(self.root)
            self.mend(fresh=True)

    def restore(self, event_id: str | None) -> None:
        """Goes back to the head that the operator chose, once for each time that they did."""
        done = f"{self._git_dir}/coral-restored/{event_id}"
        if event_id and not os.path.exists(done):
            self.reset(self._head)
            _write(done, "")

    def detach(self) -> None:
        """Copies in what its own history borrows from the store."""
        with self.lock:
            remotes = self.git("for-each-ref", "--format=delete %(refname)", "refs/remotes")
            self.git("update-ref", "--no-deref", "--stdin", feed=os.fsencode(remotes + "\n" * bool(remotes)))
            self.git("repack", "-a", "-d", "-q", "--window=0")

    def _write_excludes(self) -> None:
        _write(
            f"{self._git_dir}/info/exclude",
            "__pycache__/\n" + "".join(f"/{_literal(p)}\n" for p in self._uncommitted),
        )

    def mend(self, fresh: bool = False) -> None:
        """An agent may have removed the clone, or put another in its place."""
        if os.path.exists(self._last_shared) and os.path.exists(f"{self._git_dir}/objects/info/alternates"):
            return
        for name, text in {
            "config": _CONFIG % self._git_dir,
            "objects/info/alternates": f"{paths.STORE}/objects\n",
            "coral-setup-output": "".join(f"/{_literal(path)}\n" for path in setup_output.added_paths()),
            f"refs/heads/{self._branch}": f"{self._head}\n",
            "HEAD": f"ref: refs/heads/{self._branch}\n",
        }.items():
            _write(f"{self._git_dir}/{name}", text)
        if os.path.exists(attributes := f"{paths.STORE}/{CLONE_ATTRIBUTES}"):
            with open(attributes) as file:
                _write(f"{self._git_dir}/info/attributes", file.read())
        self._write_excludes()
        self.git("read-tree", "--reset", *(["-u"] if fresh else []), "HEAD")
        if fresh:
            setup_output.copy_setup_output()
        self.mark_shared(self._head)

    def commit(self, message: str, even_if_empty: bool = False) -> tuple[str, bool]:
        """Commits every change. Returns the head, and whether that is a new commit."""
        self._stage()
        said = self.git(
            "commit", "--quiet", "--message", message, *["--allow-empty"] * even_if_empty, allow=1
        )
        return self.git("rev-parse", "HEAD"), not said

    def _stage(self, **index: str) -> None:
        def git(*arguments: str, feed: bytes = b"") -> str:
            return self.git(*arguments, feed=feed, write=None, allow=0, GIT_LITERAL_PATHSPECS="1", **index)

        git("add", "--all")
        # Git leaves out the files of a repository inside this one, unless it already tracks one there.
        while nested := re.findall("adding embedded git repository: (.+)", self._warnings):
            for folder in nested:
                git(*_pretend_to_track(folder))
            git("add", "--all")
        # Every grading has what set-up made, so only the agent's changes to it are committed.
        if added := setup_output.added_paths():
            others = ("-c", "core.excludesFile=", "ls-files", "-z", "--others", "--exclude-standard", "--")
            found = git(*others, *added).split("\0")[:-1]
            if changed := [path for path in found if not setup_output.is_as_made(path)]:
                git("update-index", "--add", "-z", "--stdin", feed=os.fsencode("\0".join([*changed, ""])))

    def pack(self, commit: str, write: Callable[[bytes], object]) -> None:
        """Packs what the store lacks. The host takes no deltas, whose size it could not bound."""
        wanted = f"{commit}\n"
        if os.path.exists(self._last_shared):
            with open(self._last_shared) as file:
                wanted += f"^{file.read()}\n"
        options = ("--revs", "--local", "--window=0", "--no-reuse-delta", "--quiet", "--stdout")
        self.git("pack-objects", *options, feed=wanted.encode(), write=write)

    def mark_shared(self, commit: str) -> None:
        """Remembers a commit that the store has, so that the next pack need not walk its history."""
        self._head = commit
        _write(self._last_shared, commit)

    def diff(self, write: Callable[[bytes], object]) -> None:
        """What `commit` would commit, new files included, with the agent's index left alone."""
        index = self._git_dir + "/coral-diff-index"
        self.git("read-tree", "--reset", f"--index-output={index}", "HEAD")
        self._stage(GIT_INDEX_FILE=index)
        self.git("diff", "--cached", write=write, GIT_INDEX_FILE=index)

    def snapshot(self, parent: str, message: str) -> str:
        """A commit of the files, or `parent` if none has changed. HEAD and the index are left alone."""
        index = self._git_dir + "/coral-snapshot-index"
        self.mend()
        self._unlock()
        self.mark_shared(parent)
        if not os.path.exists(index):
            self.git("read-tree", parent, GIT_INDEX_FILE=index)
            # Else `add` writes a copy of every file, since the store that has them is read-only.
            self.git("update-index", "-q", "--refresh", GIT_INDEX_FILE=index)
        tree, before = self._tree_of_files(index), self.git("rev-parse", f"{parent}^{{tree}}")
        if tree != before and self.git("ls-files", "-ci", "--exclude-standard", GIT_INDEX_FILE=index):
            # Git goes on tracking a file that is ignored later, which is right only for the seed's.
            seed = self.git("rev-list", "--max-parents=0", parent)
            self.git("read-tree", "--reset", seed, GIT_INDEX_FILE=index)
            tree = self._tree_of_files(index)
        return parent if tree == before else self.git("commit-tree", "-p", parent, "-m", message, tree)

    def _tree_of_files(self, index: str) -> str:
        entered = set[str]()
        while True:
            try:
                self._stage(GIT_INDEX_FILE=index)
                return self.git("write-tree", GIT_INDEX_FILE=index)
            except Refused:  # As after `git init` or `cargo new` in a folder.
                unborn = re.findall("'(.+)/' does not have a commit checked out", self._warnings)
                if entered.issuperset(unborn):
                    raise
                entered.update(unborn)
                for folder in entered:
                    self.git(*_pretend_to_track(folder), GIT_INDEX_FILE=index)

    def reset(self, commit: str) -> bool:
        """Moves to a commit. Returns whether uncommitted work was stashed first."""
        self._stage()
        dirty = bool(self.git("status", "--porcelain"))
        if dirty:
            self.git("stash", "push", "--include-untracked", "--message", f"before moving to {commit[:12]}")
        self.git("reset", "--hard", "--quiet", commit)
        setup_output.restore_missing()
        return dirty

    def set_aside(self, turn: str) -> tuple[str, str | None]:
        """Returns HEAD, and where the uncommitted work now is: in a commit, or else in a folder."""
        try:
            self.mend()
            head, dirty = self._status()
        except (Refused, OSError):  # Whatever the agent did to its clone, its files are still there.
            self._shell("chmod -R u+rwX .git; rm -rf .git")
            self.mend()
            head, dirty = self._status()
        if not dirty:
            return head, None
        try:
            self._unlock()
            self._stage()
            message = f"Uncommitted in turn {turn}"
            kept = self.git("commit-tree", "-p", head, "-m", message, self.git("write-tree"))
            self.return_to(head, kept, turn)
        except (Refused, OSError):  # As with an unreadable file, or a repository that has no commit.
            self._shell(
                _MOVE_OUT,
                f"{paths.DISCARDED}/{turn}"
                + self.root.removeprefix(paths.WORKSPACE).removeprefix(paths.HOME),
            )
            self.git("reset", "--quiet", "--hard", head)
            return head, paths.DISCARDED
        return head, kept

    def _shell(self, script: str, *arguments: str) -> None:
        entering = f"chmod u+rwx {self.root}; cd {self.root} || exit; "
        process = self._processes.start(
            ["sh", "-c", entering + script, "sh", *arguments], "/", dict(os.environ)
        )
        process.feed(iter(()))
        list(process.output())

    def return_to(self, commit: str, left: str, turn: str) -> None:
        """`left` gets a ref, so that Git keeps it."""
        self._unlock()
        self.git("update-ref", f"refs/discarded/{turn}/{left[:12]}", left)
        for operation in ("rebase", "cherry-pick"):
            self.git(operation, "--quit", allow=128)
        self.git("checkout", "--quiet", "--force", "-B", self._branch, commit)

    def _status(self) -> tuple[str, bool]:
        options = ("--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=normal")
        try:
            lines = self.git("status", *options).split("\n")
        except Refused:  # On a full disk Git dies while it refreshes the index, though the clone is sound.
            lines = self.git("--no-optional-locks", "status", *options).split("\n")
        if not (head := re.fullmatch("# branch.oid ([0-9a-f]{40})", lines[0])):
            raise Refused("HEAD names no commit")
        return head[1], not all(line.startswith("#") for line in lines)

    def _unlock(self) -> None:
        for folder in (self._git_dir, self._git_dir + "/refs/heads/" + os.path.dirname(self._branch)):
            for name in os.listdir(folder) if os.path.isdir(folder) else ():
                if name.endswith(".lock"):
                    os.unlink(f"{folder}/{name}")


def _pretend_to_track(folder: str) -> tuple[str, ...]:
    return "update-index", "--add", "--replace", "--cacheinfo", f"100644,{_EMPTY_BLOB},{folder}/.coral"


def _literal(path: str) -> str:
    return "".join("\\" + character if character in "\\*?[ " else character for character in path)


def _write(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path + ".new", "wb") as file:
        file.write(os.fsencode(text))
    os.replace(path + ".new", path)
