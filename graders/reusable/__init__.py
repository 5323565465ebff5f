"""Ready graders, which a task names as its `grader.entrypoint`. They run in the grader's sandbox."""
