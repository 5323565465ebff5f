from coral.sandbox.compat.agent.registry import get_runtime

setup_shared_state = get_runtime
