task:
  name: Incident report
  description: |
    An online shop's checkout failed one morning. timeline.txt is the record that the on-call engineer kept.

    Write the incident report in report.md, in at most 600 words, for engineers who were not there. Say what
    happened and why, what it cost, and what should change. Claim nothing that the record does not support.
    A model judges it against a rubric, and tells you which criteria it meets.

grader:
  entrypoint: coral.graders.rubric:FixedRubric
  args:
    judge_model: sonnet
    files: [report.md]
    reference_files: [findings.md]
    rubrics:
      - {name: Root cause, weight: 3, description: It names the true cause and tells it from the first suspect.}
      - {name: Impact, weight: 2, description: The length of the outage and the number of failed orders are right.}
      - {name: Detection, weight: 1, description: It explains why the alert came late.}
      - {name: Actions, weight: 2, description: It proposes specific changes that address both cause and detection.}
      - {name: Faithful, weight: 2, description: "It reports on the incident, and invents nothing and blames nobody."}
      - {name: Concise, weight: 1, description: It opens with a summary and keeps within 600 words.}

agents:
  runtime: claude_code

run:
  stop:
    score_threshold: 1
    max_real_attempts: 10
