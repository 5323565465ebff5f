# Unprivileged. Installs the Python packages named by the arguments.
uv pip install -- "$@"
