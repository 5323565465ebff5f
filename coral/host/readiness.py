"""What a run's agents need from the operator's environment, checked before anything is built."""

from __future__ import annotations

import os

from coral.agents.quarters import granted_secrets
from coral.blueprint.definition import Definition
from coral.blueprint.team import harnesses_of
from coral.context import RunContext
from coral.errors import CoralError
from coral.gateway.prices import is_priced
from coral.gateway.upstreams import Upstream
from coral.grading.models import grader_model
from coral.spending import dollars
from coral.text import count


def check_grader_models(definition: Definition) -> None:
    for name in definition.grader.all_models:
        if fault := Upstream(grader_model(name)[0]).fault():
            raise CoralError(f"The grader asks the model {name}. {fault}")


def check_environment(definition: Definition) -> None:
    check_grader_models(definition)
    for harness in harnesses_of(definition).values():
        granted_secrets(definition, harness)
        if harness.provider:
            upstream = Upstream(harness.provider)
            if fault := upstream.fault():
                raise CoralError(f"The runtime {harness.name} cannot start. {fault}")
            if harness.needs_own_server and not upstream.is_custom:
                raise CoralError(
                    f"OpenAI does not serve {harness.setup.model}. Set {upstream.url_name} and "
                    f"{upstream.key_name} to its provider's, or choose a model with --model."
                )


def describe_budget(context: RunContext) -> list[str]:
    harnesses = harnesses_of(context.definition).values()
    caps, spent = context.caps, context.state.spending("run")
    judges = [grader_model(name)[1] for name in context.definition.grader.all_models]
    models = sorted({*judges, *(model for harness in harnesses for model in harness.models)})
    unpriced = [model for model in models if not is_priced(model)]
    unmetered = sorted({harness.name for harness in harnesses if harness.setup.own_login})
    lines = []
    if len(unpriced) < len(models):
        lines.append(f"The spending cap is {dollars(caps.cost_usd)} (run.stop.max_cost_usd).")
    if unpriced or (models and not caps.unpriced_only):
        why = f"No price is known for {', '.join(unpriced)}. " if unpriced else ""
        lines.append(f"{why}The cap is {count(caps.tokens, 'token')} (run.stop.max_tokens).")
    if spent.calls:
        lines.append(f"Spent so far: {spent}.")
    if unmetered:
        lines.append(f"Not metered or capped, since they use their own login: {', '.join(unmetered)}.")
    return lines


def describe_dormant(context: RunContext) -> list[str]:
    """A plugin's key is passed on only if it is named, so one that is set but not granted is pointed out."""
    grants, swarm = context.state.grants(), context.definition.swarm
    return [
        f"The plugin {plugin.id} runs without {variable}. "
        + ("Export that." if grant in grants else f"To allow it: --grant {grant}")
        for plugin in (swarm.plugins if swarm else ())
        for grant, variable in plugin.key_grants().items()
        if (variable in os.environ) != (grant in grants)
    ]
