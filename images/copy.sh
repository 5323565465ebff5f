# Unprivileged. The step's files are all that it adds.
true
