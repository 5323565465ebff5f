"""What runs in the grader's and the submission's containers."""
