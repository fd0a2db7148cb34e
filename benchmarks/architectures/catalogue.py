"""Lists the architectures of transformers, with the classes and the group of each."""

import inspect
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

GROUPS = ("language", "multimodal", "encoder", "vision", "speech", "other")

# The tasks of transformers' auto classes, in the order in which their heads are preferred.
_GROUP_OF_TASK = {
    "IMAGE_TEXT_TO_TEXT": "multimodal",
    "MULTIMODAL_LM": "multimodal",
    "SPEECH_SEQ_2_SEQ": "speech",
    "SEQ_TO_SEQ_CAUSAL_LM": "language",
    "MASKED_LM": "encoder",
    "CAUSAL_LM": "language",
    "CTC": "speech",
    "RNNT": "speech",
    "TDT": "speech",
    "AUDIO_CLASSIFICATION": "speech",
    "TEXT_TO_WAVEFORM": "speech",
    "TEXT_TO_SPECTROGRAM": "speech",
    "ZERO_SHOT_OBJECT_DETECTION": "multimodal",
    "ZERO_SHOT_IMAGE_CLASSIFICATION": "multimodal",
    "VISUAL_QUESTION_ANSWERING": "multimodal",
    "IMAGE_CLASSIFICATION": "vision",
    "OBJECT_DETECTION": "vision",
    "SEMANTIC_SEGMENTATION": "vision",
    "UNIVERSAL_SEGMENTATION": "vision",
    "DEPTH_ESTIMATION": "vision",
    "VIDEO_CLASSIFICATION": "vision",
    "SEQUENCE_CLASSIFICATION": "encoder",
    "TOKEN_CLASSIFICATION": "encoder",
}


def _tables() -> dict[str, dict[str, Any]]:
    """For each task, the class names by model type: the preferred tasks, then the others, then the base models."""
    prefix, suffix = "MODEL_FOR_", "_MAPPING_NAMES"
    tables = {
        name.removeprefix(prefix).removesuffix(suffix): table
        for name, table in vars(modeling_auto).items()
        if name.startswith(prefix) and name.endswith(suffix)
    }
    headless = {task: tables.pop(task) for task in ("IMAGE", "TEXT_ENCODING", "BACKBONE")}
    preferred = {task: tables[task] for task in _GROUP_OF_TASK}
    return preferred | tables | {"BASE": modeling_auto.MODEL_MAPPING_NAMES} | headless


def _classes(model_type: str) -> dict[str, str]:
    """The task of each class of a model type, best class first."""
    tasks: dict[str, str] = {}
    for task, table in _tables().items():
        names = table.get(model_type, ())
        for name in [names] if isinstance(names, str) else names:
            tasks.setdefault(name, task)
    return tasks


def model_types() -> list[str]:
    """Every model type that has a model class. Two types with the same best class count once."""
    by_class: dict[str, str] = {}
    every_type = {name for table in _tables().values() for name in table}
    for model_type in sorted(every_type, key=lambda name: (len(name), name)):
        by_class.setdefault(class_names(model_type)[0], model_type)
    return sorted(by_class.values())


def class_names(model_type: str) -> list[str]:
    return list(_classes(model_type))


def group(model_type: str, class_name: str) -> str:
    """The group of the class's task or, for a class without a listed task, of its inputs."""
    task = _classes(model_type)[class_name]
    if task in _GROUP_OF_TASK:
        return _GROUP_OF_TASK[task]
    model_class = getattr(transformers, class_name)
    declared = model_class.input_modalities
    modalities = {declared} if isinstance(declared, str) else set(declared)
    if "text" in modalities and len(modalities) > 1:
        return "multimodal"
    if "audio" in modalities or model_class.main_input_name in ("input_values", "input_features"):
        return "speech"
    if modalities & {"image", "video"} or model_class.main_input_name == "pixel_values":
        return "vision"
    inputs = inspect.signature(model_class.forward).parameters
    if "input_ids" not in inputs:
        return "other"
    return "language" if "past_key_values" in inputs else "encoder"
