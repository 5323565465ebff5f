# Does sharing help the demo's search agents? `coral bench docs/study/suite.yaml` takes about 15 minutes.
name: sharing
tasks:
  - path: circle-packing
    threshold: 2.634
repeats: 6
overrides:
  run.stop: {max_seconds: 25, score_threshold: 2.6359}
configurations:
  1 sharing: {agents.count: 1}
  2 sharing: {agents.count: 2}
  4 sharing: {agents.count: 4}
  1 alone: {agents.count: 1, sharing: &alone {attempts: false, notes: false, skills: false}}
  2 alone: {agents.count: 2, sharing: *alone}
  4 alone: {agents.count: 4, sharing: *alone}
