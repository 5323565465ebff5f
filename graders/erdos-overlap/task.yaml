task:
  name: Erdos minimum overlap
  description: |
    Find a step function h from [0, 2] to [0, 1], with integral 1, whose largest overlap is as small as possible.
    The overlap at a shift k, positive or negative, is the integral of h(x) * (1 - h(x + k)) over those x for
    which both x and x + k lie in [0, 2]. The largest overlap is an upper bound on the constant in Erdős's
    minimum overlap problem, and it is the score. Lower is better.

    `heights()` in solution.py returns the heights of n steps of equal width, as a list or a NumPy array of
    numbers from 0 to 1. You choose n, from 1 to ${grader.args.max_steps}. It has ${grader.args.seconds} seconds.

    Floats seldom add up exactly, so the grader repairs the integral before it scores:
    1. It rounds each height to the nearest multiple of 2^-64.
    2. It refuses an answer whose integral is more than 1e-6 away from 1.
    3. It scales h down if the integral is above 1, or 1 - h if it is below, until the integral is exactly 1.
    The repaired function is scored in exact arithmetic and the result is rounded up, so every score is a
    proven bound, and missing the integral gains nothing.
  tips: |
    With NumPy, the score is close to `np.correlate(h, 1 - h, "full").max() * 2 / len(h)`.
    Search for as long as you like in your own sandbox, and commit the heights that you find.

    Haugland reached 0.380927 in 2016, and Yuksekgonul and others 0.380876 in January 2026, with 600 steps.
    Slightly lower values have been reported since. White proved that nothing scores below 0.379005.

grader:
  direction: minimize
  timeout: 120
  args:
    max_steps: 2048
    seconds: 60

agents:
  runtime: claude_code

sandbox:
  packages:
    pip: [numpy, scipy]

run:
  stop:
    max_real_attempts: 30
