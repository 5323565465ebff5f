"""The host process: it owns a run's ledger, and joins its agents, grading and operator."""
