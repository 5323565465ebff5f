"""The operator's settings: `CORAL_*` variables, then settings.toml in their config folder."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Annotated, Any

import platformdirs
from pydantic import Field, FiniteFloat, PositiveInt, ValidationError
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from coral.errors import CoralError
from coral.fields import Size

MIB, GIB = 1024**2, 1024**3
_Positive = Annotated[FiniteFloat, Field(gt=0)]


def settings_file() -> Path:
    return platformdirs.user_config_path("coral") / "settings.toml"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="CORAL_", env_ignore_empty=True, frozen=True)

    cpus: _Positive = 2
    memory: Size = 4 * GIB
    pids: Annotated[int, Field(ge=32)] = 1024
    disk: Size = 10 * GIB
    """These four are each sandbox's limits. A blueprint may ask for less; more takes a grant."""
    max_agents: PositiveInt = 16
    max_grading_workers: PositiveInt = 4
    """More of either takes a grant."""
    max_concurrent_runs: PositiveInt = 4
    """In a benchmark. More takes a grant."""
    max_harnesses: PositiveInt = 64
    """How many `coral serve` keeps open."""
    max_cost_usd: _Positive = 20
    max_tokens: PositiveInt = 20_000_000
    """A run's caps, unless it sets its own; more takes a grant. This token cap is on models with no price."""

    max_deliveries: PositiveInt = 50
    """How many turns' worth of messages one message from outside may set off in a swarm."""
    drain_seconds: Annotated[FiniteFloat, Field(ge=0)] = 60
    """How long a swarm that is stopping may go on with its queued messages."""

    max_commit_size: Size = 256 * MIB
    """The most that one submission may bring in, and may differ from the seed, uncompressed."""
    min_free_disk: Size = 256 * MIB
    """A run stops when the disk that holds it has less than this left."""
    setup_timeout: _Positive = 3600
    """Seconds for one step of building an image."""
    base_image: str = "python:3.13-trixie"
    """Pulled if a registry answers. If the default cannot be pulled, Debian is bootstrapped instead."""
    runtime: str | None = None
    """A container runtime that the engine knows, such as runsc."""

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # Never a .env: the current folder may be a blueprint's.
        return init_settings, env_settings, InitSettingsSource(settings_cls, _read(settings_file()))


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig")) if path.is_file() else {}
    except UnicodeDecodeError as error:
        raise CoralError(f"{path} is not UTF-8 text. Save it as that.") from error
    except RecursionError as error:
        raise CoralError(f"{path} is nested too deep.") from error
    except ValueError as error:
        raise CoralError(f'{path} is not valid TOML: {error}. Write lines such as memory = "2G".') from error


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            known = ", ".join(Settings.model_fields)
            raise CoralError(f"{settings_file()}: there is no setting {name}. There are {known}.") from error
        raise CoralError(
            f"The setting {name} (CORAL_{name.upper()}, or in {settings_file()}) is not valid: "
            f"{problem['msg'].removeprefix('Value error, ')}."
        ) from error
