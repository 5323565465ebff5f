"""Modules of CORAL's that its example graders import. In a grader's sandbox they are found under `coral`."""
