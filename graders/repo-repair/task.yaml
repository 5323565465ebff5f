task:
  name: Repository repair
  description: |
    Each folder in repos/ is a small Python project with a bug, which issues/NAME.md reports. Fix it there, and run
    `./make-patches` before you submit: only patches/NAME.diff is graded.

    Each patch is applied to a clean copy of its project, in a sandbox of its own, and hidden tests are run. An
    issue is resolved if all of its tests pass, those for behaviour that already worked included. The score is
    the share of issues resolved.

grader:
  timeout: 300
  protected: [repos]
  sandboxes:
    spans: {}
    durations: {}
    wordwrap: {packages: {pip: [wcwidth]}}

agents:
  runtime: claude_code

sandbox:
  packages:
    pip: [wcwidth]

run:
  stop:
    score_threshold: 1
    max_real_attempts: 10
