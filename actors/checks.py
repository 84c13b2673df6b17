"""Refuses models by their configs, so that nobody waits for weights that cannot run."""

from dataclasses import replace
from pathlib import Path

from headrace.models.files import has_weights, read_scheme
from headrace.models.formats.scheme import choose_rounding
from headrace.models.kinds import check_kind
from headrace.models.overrides import with_overrides
from headrace.protocol.errors import StartupError
from headrace.settings import Settings


def check_configs(settings: Settings, folders: dict[str, Path]) -> None:
    """`folders` has the configs of some of the models, by the names of their settings.

    torch takes seconds to import, so models that are all here are left to their loading.
    """
    quantize: str | None = settings.quantize
    if "model" in folders:
        quantize = choose_rounding(read_scheme(folders["model"]), settings.quantization, quantize)
    if all(map(has_weights, folders.values())) and not settings.hf_overrides:
        return
    from headrace.engine.config import EngineConfig
    from headrace.models.config import check_fields, read_whole_config
    from headrace.models.loading import check_draft_model, check_model

    config = EngineConfig(**settings.model_dump(include=set(EngineConfig.__slots__), exclude_none=True))
    config = replace(config, quantize=quantize)
    for name, folder in folders.items():
        subject = f"--{name.replace('_', '-')} {getattr(settings, name)}"
        if name == "model":
            subject += " with --hf-overrides" if settings.hf_overrides else ""
            folder = with_overrides(folder, settings.hf_overrides)
            check_kind(name, settings.model, folder)
        try:
            if name == "model":
                check_model(folder, config, settings.tensor_parallel)
                check_fields(folders[name], settings.hf_overrides, settings.trust_remote_code)
            elif name == "draft_model":
                check_draft_model(folder, config)
                check_model(folder, replace(config, max_model_len=None))
            else:
                read_whole_config(folder)
        except StartupError as error:
            raise StartupError(f"{subject}: {error.message.replace(f'{folder}/', '')}") from None
