task:
  name: NAME
  description: |
    `predict(x)` in solution.py should match a hidden function for x from 0 to 1.
    The score is the root mean squared error, so lower is better.

grader:
  direction: minimize
  timeout: 60

agents:
  count: 2
  runtime: command
  runtime_options:
    command: [python, agent.py]  # runs once a turn in the worktree, with the prompt on its input

run:
  stop:
    max_real_attempts: 20
