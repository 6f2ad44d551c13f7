"""Opening a drafter's config through transformers, which is every engine's first step."""

import copy
from collections.abc import Mapping
from typing import Any

from foredraft.core.files import locate, user_path
from foredraft.targets.quiet import quiet, summary


def auto_config_error(name: str, config: Mapping[str, Any]) -> str | None:
    """Why `AutoConfig` rejects the drafter `name`, whose config.json holds `config`. Else None.

    A model type that transformers lacks is not judged, since engines register types of their own.
    """
    from transformers import CONFIG_MAPPING, AutoConfig

    nested = config.get("transformer_layer_config")  # where speculators keeps the layers' config
    layer_config = nested if isinstance(nested, dict) else config
    model_type = layer_config.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        return None
    path = user_path(name)
    if not path.exists():
        path = locate(name, ["config.json"], "drafter")
    try:
        with quiet():
            if isinstance(nested, dict):
                AutoConfig.for_model(**copy.deepcopy(nested))
            else:
                AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # its validators raise many types
        return f"transformers rejects its config ({summary(error.__cause__ or error)})"
    return None
