"""Places inside a container. They are fixed, because harness sessions depend on them."""

WORKSPACE = "/workspace"
HOME = "/home/coral"
DISCARDED = HOME + "/discarded"
BUILTIN_BRIEF, BUILTIN_SESSIONS, BUILTIN_SKILLS = ".builtin/BRIEF.md", ".builtin/sessions", ".agents/skills"
"""These are within the home."""
TEMP = "/tmp"
EVAL_LOGS = "/tmp/eval_logs"

PUBLIC = "/coral/public"
DATA = PUBLIC + "/data"
PACKAGES = PUBLIC + "/packages"
STORE = PUBLIC + "/repo.git"
PRIVATE = "/coral/private"
PINS = PUBLIC + "/plugins"
DRAFTS = HOME + "/plugins"
PLUGIN_CODE = "/coral/plugin"
PLUGIN_STATE = "/coral/state"
"""Holds a folder for each plugin: in its sandbox its state, and in an agent's what it has exported."""
PLUGIN_COMMANDS = "/dev/shm/coral-commands"

LIBRARY = "/opt/coral/lib"
SYSTEM_PYTHON = "/opt/coral/python"
CA_BUNDLE = "/opt/coral/ca.pem"
ENVIRONMENT = "/opt/env"
ENVIRONMENT_PYTHON = ENVIRONMENT + "/bin/python"
SETUP_OUTPUT = "/opt/setup/files"
ADDED_PACKAGES = "/dev/shm/coral-packages"
"""A link into PACKAGES, which the environment's Python looks behind."""
NODE = "/opt/tools/node"
NODE_PROGRAM = NODE + "/bin/node"
HARNESS = "/opt/harness"
GRADER_SOURCE = "/opt/task"

AGENT_SOCKET = "\0coral"
PROXY_PORT = 3128
GATEWAY_PORT = 3129
APPROVAL_PORT = 3130
ASKS_APPROVAL = "CORAL_ASKS_APPROVAL"
"""A variable that is set if the built-in harness must ask the host before each tool call."""


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def python_command(module: str, *arguments: str, packages: bool = False) -> list[str]:
    """The command that calls a sandbox module's `main`, with or without the task's packages."""
    python = [ENVIRONMENT_PYTHON, "-I"] if packages else [SYSTEM_PYTHON, "-I", "-S"]
    code = (
        f"import sys; sys.path.insert(0, {LIBRARY!r}); from coral.sandbox.launch import run; run({module!r})"
    )
    return [*python, "-B", "-c", code, *arguments]


CALL_WORKER = python_command("grading.call_worker", packages=True)
COMPOSERS = {
    "context.py": python_command("agent.composer", packages=True),
    "context.ts": [NODE_PROGRAM, "--no-warnings", f"{LIBRARY}/coral/sandbox/agent/composer.mts"],
}
"""What runs each kind of a swarm agent's composer. The first that its workspace has is used."""
RUNTIME_HOSTS = {
    "runtime.py": python_command("plugin.runtime", packages=True),
    "runtime.mjs": [NODE_PROGRAM, "--no-warnings", f"{LIBRARY}/coral/sandbox/plugin/runtime.mts"],
}
