import shutil

from coral.sharing.history import History
from tests.lab import git, write_files


def test_each_checkpoint_holds_exactly_what_was_there_whichever_host_made_it(tmp_path):
    public, repository = tmp_path / "public", tmp_path / "history.git"
    history = History(repository, public)
    assert history.checkpoint("a", "nothing yet") is None
    states = [
        {"notes/a.md": "1", 'notes/"odd"\nname': "2", "skills/s/SKILL.md": "3"},
        {"notes/a.md/inner": "a file became a folder", "skills/s": "and the reverse"},
        {"notes/b.md": "after a resume"},
        {},
    ]
    for number, files in enumerate(states):
        shutil.rmtree(public, ignore_errors=True)
        write_files(public, files)
        history = History(repository, public) if number == 2 else history
        commit = history.checkpoint("a", "changed")
        names = git(repository, "ls-tree", "-rz", "--name-only", commit).decode().split("\0")[:-1]
        assert {name: git(repository, "show", f"{commit}:{name}").decode() for name in names} == files
        assert History(repository, public).checkpoint("a", "unchanged") == commit
    assert len(history.log()) == len(states)
