"""What agents do to their clones, and what set-up leaves in them."""

import pytest

GRADER = """
    def evaluate(self):
        root = Path(self.codebase_path)
        found = {str(path.relative_to(root)): path.read_text() for path in root.rglob("*.txt")}
        return self.score(1, metadata=found)
"""


@pytest.fixture(scope="module")
def run(module_lab):
    setup = ["mkdir out ignored; echo made | tee out/a.txt out/b.txt ignored/c.txt; echo set > value.txt"]
    return module_lab.start(
        module_lab.task(GRADER, {"seed/.gitignore": "ignored/"}, workspace={"setup": setup})
    )


def test_what_set_up_changed_is_everywhere_and_the_agents_changes_to_it_are_submitted(run):
    seed = run.status()["seed"]
    assert (seed["metadata"]["value.txt"], run.sh("cat value.txt").text) == ("set\n", "set\n")
    graded = run.submit({"out/a.txt": "mine", "out/new.txt": "new", "ignored/c.txt": "mine"})["metadata"]
    names = ("out/a.txt", "out/b.txt", "out/new.txt", "ignored/c.txt")
    assert [graded[name] for name in names] == ["mine", "made\n", "new", "made\n"]
    assert run.sh("git ls-files out").text.split() == ["out/a.txt", "out/new.txt"]
    assert run.sh(f"coral checkout {seed['commit_hash']} > /dev/null; cat out/*").text == "made\nmade\n"


def test_a_repository_inside_the_worktree_is_submitted_as_its_files(run):
    nest = "git init -q vendor; cd vendor; echo in > in.txt; git add .; git commit -qm x; cd .."
    assert run.submit({}, before=nest)["metadata"]["vendor/in.txt"] == "in\n"


def test_a_clone_that_the_agent_replaced_is_mended(run):
    first = run.submit({"value.txt": "first"})
    second = run.submit({"value.txt": "second"}, before="rm -rf .git; git init -q 2> /dev/null")
    assert second["parent_hash"] == first["commit_hash"]
    assert run.sh(f"coral checkout {first['commit_hash']} > /dev/null; cat value.txt").text == "first"


def test_a_tuned_commit_can_be_submitted_for_real_once(run):
    run.submit({}, "--tune")
    assert run.sh("coral eval -m real --json").json["metadata"]["budget_class"] == "real"
    assert "no changes" in run.sh("coral eval -m again", code=1).text


def test_a_bad_timeout_submits_nothing_and_a_lost_folder_is_no_fault(run):
    before = len(run.attempts())
    assert "--timeout" in run.sh("date > n; coral eval -m x --timeout -1", code=1).text
    assert "COMMIT" in run.sh("mkdir gone; cd gone; rmdir ../gone; coral log").text
    assert len(run.attempts()) == before
