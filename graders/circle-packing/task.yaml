task:
  name: Circle packing
  description: |
    Place 26 circles in the unit square so that the sum of their radii is as large as possible.

    `pack()` in solution.py returns one `(x, y, radius)` for each circle. Circles may touch each other and
    the edges, but not overlap them. The grader checks this in exact arithmetic, with no tolerance.
  tips: |
    The best known sum is 2.635983. An optimiser's answer overlaps by a rounding error, so shrink it a little.

grader:
  timeout: 60
  args:
    circles: 26

# These agents are numerical search (seed/search.py), not a language model.
agents:
  count: 3
  runtime: command
  runtime_options:
    command: [python, search.py]

sandbox:
  cpus: 1
  packages:
    pip: [numpy, scipy]

run:
  stop:
    score_threshold: 2.6359
    max_seconds: 110
