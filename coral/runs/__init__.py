"""Run folders from outside: finding, reading and steering them. It loads quickly, for the command line."""
