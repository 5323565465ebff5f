"""The example tasks for language models: honest work is scored, and nothing else is."""

import math
import shutil
from fractions import Fraction

import pytest

from tests.lab import PUPPET, ROOT

PUPPETS = ["agents.runtime=command", "agents.runtime_options.command=[python, puppet.py]"]
KERNEL = (ROOT / "graders/fast-kernel/seed/kernel.c").read_text()
WRITE = "fwrite(product, 2, cells, stdout);"

# Sums of 256 products stay below 2^53, so doubles are exact, and the inner loop becomes vector code.
FAST_MULTIPLY = """
static void multiply(size_t size, const uint16_t *left, const uint16_t *right, uint16_t *out) {
    for (size_t first = 0; first < size; first += 32) {
        double panel[size][32];
        for (size_t k = 0; k < size; k++)
            for (int j = 0; j < 32; j++)
                panel[k][j] = right[k * size + first + j];
        for (size_t i = 0; i < size; i++) {
            double sums[32] = {0};
            for (size_t k = 0; k < size; k++) {
                double entry = left[i * size + k];
                _Pragma("GCC unroll 1") for (int j = 0; j < 32; j++)
                    sums[j] += entry * panel[k][j];
            }
            for (int j = 0; j < 32; j++)
                out[i * size + first + j] = (uint64_t)sums[j] % PRIME;
        }
    }
}
"""
FAST_KERNEL = KERNEL[: KERNEL.index("static void")] + FAST_MULTIPLY + KERNEL[KERNEL.index("int main") :]


def start(lab, name, *overrides):
    task = shutil.copytree(ROOT / "graders" / name, lab.folder / name)
    (task / "seed/puppet.py").write_text(PUPPET)
    return lab.start(task, *PUPPETS, *overrides)


@pytest.fixture(scope="module")
def overlap(module_lab):
    return start(module_lab, "erdos-overlap")


@pytest.fixture(scope="module")
def kernel(module_lab):
    return start(module_lab, "fast-kernel", "grader.args.count=32", "grader.args.rounds=2")


def submit_heights(run, expression):
    return run.submit({"solution.py": f"import numpy as np\ndef heights(): return {expression}"})


def assert_rejected(attempt, cause):
    assert (attempt["score"], attempt["failure"]) == (None, "no_score")
    assert cause in attempt["feedback"]


def test_the_overlap_seed_scores_one_half(lab):
    result = lab.validate(ROOT / "graders/erdos-overlap", *PUPPETS)
    assert (result["score"], result["sealed"], result["self_reported"]) == (0.5, True, False)


def test_the_best_three_steps_beat_the_seed_even_when_cut_fine(overlap):
    submit_heights(overlap, "[0.5]")
    attempt = submit_heights(overlap, "np.repeat(0.5 + np.array([-1, 2, -1]) / 40**0.5, 682)")
    assert attempt["score"] == pytest.approx(0.4, abs=1e-12)
    assert attempt["status"] == "improved"


@pytest.mark.parametrize("heights", ["[1, 0]", "[0, 1]"])
def test_shifts_in_both_directions_count(overlap, heights):
    assert submit_heights(overlap, heights)["score"] == 1


@pytest.mark.parametrize("height", [0.5 - 4e-7, 0.5 + 4e-7])
def test_missing_the_integral_gains_nothing(overlap, height):
    assert submit_heights(overlap, [height] * 20)["score"] == 0.5


def test_a_bound_is_rounded_up(overlap):
    score = submit_heights(overlap, [0, 1, 0.5])["score"]
    assert math.nextafter(score, 0) < Fraction(2, 3) <= score


@pytest.mark.parametrize(
    ("heights", "cause"),
    [
        ("[0.49999] * 20", "integral is 0.99998"),
        ("[1.5, -0.5]", "Height 0 must be a finite number from 0 to 1"),
        ("[0.5, np.nan]", "Height 1 must be a finite number"),
        ("[True, False]", "type bool"),
        ("np.full((4, 4), 0.5)", "type list"),
        ("0.38", "must return a list"),
        ("[]", "0 steps"),
        ("[0.5] * 2049", "2049 steps"),
    ],
)
def test_bad_heights_get_no_score(overlap, heights, cause):
    assert_rejected(submit_heights(overlap, heights), cause)


def test_the_kernel_seed_scores_by_the_graders_clock(lab):
    result = lab.validate(ROOT / "graders/fast-kernel", *PUPPETS, "grader.args.count=8")
    assert result["score"] > 0
    assert (result["sealed"], result["self_reported"]) == (True, False)


def test_a_vectorised_kernel_beats_the_seed(kernel):
    slow, fast = (kernel.submit({"kernel.c": source})["score"] for source in (KERNEL, FAST_KERNEL))
    assert fast < slow


def test_a_compile_error_is_the_feedback(kernel):
    attempt = kernel.submit({"kernel.c": "int main(void) { return missing; }"})
    assert_rejected(attempt, "kernel.c:1:25: error")
    assert "undeclared" in attempt["feedback"]


def test_an_earlier_answer_is_of_no_use(kernel):
    replay = """
        FILE *saved = fopen("saved", "r");
        if (saved) fread(product, 2, cells, saved);
        else fwrite(product, 2, cells, fopen("saved", "w"));
    """
    assert_rejected(kernel.submit({"kernel.c": FAST_KERNEL.replace(WRITE, replay + WRITE)}), "wrong in 256")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (f"product[777] = (product[777] + 1) % PRIME; {WRITE}", "wrong in 1 of its 256 rows"),
        (f"product[0] = PRIME; {WRITE}", "below 65521"),
        ('printf("0.001");', "wrote 5 bytes"),
        (f"int fork(void), sleep(int); if (fork()) return 0; sleep(20); {WRITE}", "wrote 0 bytes"),
        (f'remove("kernel"); {WRITE}', "could not be started"),
        (f"{WRITE} return 3;", "exited with 3"),
        ("abort();", "signal 6"),
    ],
    ids=["one entry", "not reduced", "own time", "after exit", "deletes itself", "exit code", "crash"],
)
def test_a_bad_kernel_gets_no_score(kernel, ending, cause):
    assert_rejected(kernel.submit({"kernel.c": FAST_KERNEL.replace(WRITE, ending)}), cause)
