"""From a checkpoint's config.json to its `Shape`. Each module here has one family, as a subclass of `Family`."""

import importlib
import pkgutil
import re
from functools import cache
from typing import Any

from mobilize.base.validation import validate
from mobilize.export.architecture.families.base import Family, UnsupportedModelError
from mobilize.export.architecture.shape import Shape

# Keys that can't change the logits: labels, token ids (read with the tokenizer), and settings for training.
_INERT_KEYS = frozenset(
    """_name_or_path architectures attention_dropout bos_token_id chunk_size_feed_forward dtype eos_token_id id2label
    initializer_range is_encoder_decoder is_llama_config label2id model_type output_attentions output_hidden_states
    pad_token_id pretraining_tp problem_type return_dict torch_dtype transformers.js_config transformers_version
    use_cache""".split()  # noqa: SIM905
)


@cache
def families() -> dict[str, type[Family]]:
    """Every family, by the name of transformers' model class."""
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return {each.ARCHITECTURE: each for each in classes if issubclass(each, Family) and each is not Family}


def architecture_of(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    if isinstance(names, list) and names:
        return str(names[0])
    return f"{str(config.get('model_type', 'Unnamed')).capitalize()}ForCausalLM"


def unread_keys(config: dict[str, Any]) -> list[str]:
    """The options that are switched on in a config, and that neither its family nor transformers reads."""
    family = families()[architecture_of(config)]
    switched_on = {key for key, value in family.decoder_config(config).items() if value}
    unread = switched_on.difference(_INERT_KEYS, family.model_fields)
    return sorted(key for key in unread if not re.fullmatch(family.INERT_KEYS, key))


def read_shape(config: dict[str, Any], source: str) -> Shape:
    """Read the parsed config.json of `source`, as any version of transformers writes it."""
    if (name := architecture_of(config)) not in families():
        raise UnsupportedModelError(f"{source} is a {name}; the direct writer covers {', '.join(families())}.")
    family = families()[name]
    return validate(family, family.decoder_config(config) | {"source": source}, f"config.json of {source}").shape()
