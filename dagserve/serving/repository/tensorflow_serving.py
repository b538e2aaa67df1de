"""TensorFlow Serving's list of models, which is usually called models.config."""

from pathlib import Path

from dagserve.errors import ModelError
from dagserve.models.live.options import is_url
from dagserve.serving.repository.configs import SCHEMA, read_text_message, version_settings
from dagserve.serving.repository.found import Found, one_model


def read_models_config(path: Path) -> list[Found]:
    found = []
    for model in read_text_message(path, SCHEMA.Server()).model_config_list.config:
        if not model.name or not model.base_path:
            raise ModelError(f"each config in {path} needs a name and a base_path")
        source = model.base_path if is_url(model.base_path) else path.parent / model.base_path
        settings = one_model(source).settings | version_settings(path, model.model_version_policy)
        found.append(Found(model.name, source, settings | {"labels": dict(model.version_labels)}))
    if not found:
        raise ModelError(f"{path} lists no model")
    return found
