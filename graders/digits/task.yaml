task:
  name: Digits
  description: |
    Classify handwritten digits. Each image is 8 by 8 pixels, flattened to 64 whole numbers from 0 to 16.

    `classify(images)` in solution.py gets an array of shape (n, 64) and returns n labels from 0 to 9.
    Learn from $CORAL_PUBLIC/data/train.csv, which has 1,200 images with the label in the first column.
    The score is the accuracy on 597 other images.

grader:
  timeout: 120

# These agents try settings at random (seed/tune.py). They are not a language model.
agents:
  count: 2
  runtime: command
  runtime_options:
    command: [python, tune.py]

workspace:
  data: [data/train.csv]

# Not scikit-learn: it ships this data set, answers included.
sandbox:
  packages:
    pip: [numpy]
  agents_add_packages: false

run:
  stop:
    max_real_attempts: 12
