task:
  name: Fast kernel
  description: |
    Make kernel.c faster. It multiplies a chain of square matrices, modulo the prime 65521:

        (A + D[0]) (A + D[1]) ... (A + D[count - 1])

    A has `size` rows, and each D[i] is a diagonal matrix. The grader uses size = ${grader.args.size} and
    count = ${grader.args.count}. Every entry is drawn uniformly from 0 to 65520.

    The program is started as `./kernel SIZE COUNT`. It reads A from standard input, row by row, and then the
    diagonal of each D[i]. It writes the product to standard output, row by row, with every entry from 0 to
    65520, and exits with 0. All entries are unsigned 16-bit little-endian integers.

    The grader builds it with `gcc ${grader.args.flags} kernel.c -o kernel -lm`, and runs it
    ${grader.args.rounds} times, on new inputs each time. Every run must give the exact product within
    ${grader.args.seconds} seconds. The score is the shortest run, in seconds on the grader's clock, from starting
    the program to its exit. Lower is better.
  tips: |
    Think about vector instructions, keeping a tile of sums in registers, and how seldom you can reduce.
    A double holds whole numbers exactly up to 2^53. The sandbox gets one core's worth of processor time.

    Test a change against the first version of kernel.c before you submit it. Times vary with the machine's
    load, so measure a small gain more than once.

grader:
  direction: minimize
  timeout: 300
  args:
    # Long and narrow: billions of products from half a megabyte, so moving the data takes little of the time.
    size: 256
    count: 512
    rounds: 3
    seconds: 60
    flags: -O3 -march=native

agents:
  runtime: claude_code

sandbox:
  cpus: 1
  packages:
    apt: [gcc, libc6-dev]
    pip: [numpy]

run:
  stop:
    max_real_attempts: 30
