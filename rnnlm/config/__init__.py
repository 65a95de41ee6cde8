"""The keys of a run, parsing them, and resolving those that are not set."""

from rnnlm.config.schema import Config, DataConfig, LayerConfig, ModelConfig, TrainConfig

__all__ = ["Config", "DataConfig", "LayerConfig", "ModelConfig", "TrainConfig"]
