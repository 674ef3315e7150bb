"""The keys that shape a network."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from corral.core.fields import Arguments, Code, between
from corral.core.section import Section

MAX_WEIGHTS = 2**29  # With gradients and Adam's moments, each such network takes 8.6 GB.

Width = Annotated[int, between(1, 16_384)]
Widths = Annotated[tuple[Width, ...], Field(max_length=64)]


def _check_convolution(layer: Any) -> Any:
    def is_within(number: Any, low: int, high: int) -> bool:
        return type(number) is int and low <= number <= high

    match layer:
        case [channels, kernel, stride, *padding] if len(padding) < 2:
            sides = kernel if isinstance(kernel, list | tuple) and len(kernel) == 2 else [kernel]
            sizes = [is_within(size, 1, 64) for size in (*sides, stride)]
            if is_within(channels, 1, 4096) and all(sizes) and all(is_within(p, 0, 64) for p in padding):
                return channels, kernel if len(sides) == 1 else tuple(sides), stride, *padding
    raise ValueError(
        "must be [channels, kernel, stride] or [channels, kernel, stride, padding], as in [[32, 3, 2]], "
        "with 1 to 4,096 channels and sizes up to 64"
    )


Convolution = Annotated[tuple[Any, ...], BeforeValidator(_check_convolution)]


def _weights_between(widths: tuple[int, ...]) -> int:
    return sum(inputs * outputs for inputs, outputs in pairwise(widths))


def saved_keys(policy: Mapping[str, Any]) -> dict[str, Any]:
    """The model's keys in a policy's state. One that was saved before `layer_norm` existed has none."""
    return {**policy["model"], "layer_norm": policy["model"].get("layer_norm", False)}


class ModelConfig(Section):
    hidden: Widths = (64, 64)
    """The widths of the MLP's hidden layers."""
    activation: Literal["tanh", "relu", "elu"] = "tanh"
    """The MLP's activation: tanh, relu or elu."""
    layer_norm: bool = False
    """Put a LayerNorm before each of the MLP's activations."""
    network: Code | None = None
    """Your own torch module in place of the MLP, built as network(inputs, outputs, **kwargs)."""
    kwargs: Arguments = Field(default_factory=dict)
    """Arguments for model.network."""
    convolutions: Annotated[tuple[Convolution, ...], Field(max_length=64)] | None = None
    """The layers that read images, each [channels, kernel, stride]; null to choose by the image's size."""
    image_activation: Literal["relu", "elu"] = "relu"
    """The activation of the layers that read images: relu or elu."""
    image_features: Width | None = 512
    """The width of a dense layer after the convolutions; null for none."""

    @model_validator(mode="after")
    def _check_one_network(self) -> Self:
        if self.network is None and self.kwargs:
            raise ValueError("has kwargs but no model.network to take them")
        if self.network is not None and self.changed_keys("hidden", "activation"):
            hidden, activation = (type(self).model_fields[key].default for key in ("hidden", "activation"))
            raise ValueError(
                "has its own network, which hidden and activation do not shape: leave them at "
                f"{list(hidden)} and {activation}, and give the network's arguments in model.kwargs"
            )
        return self

    @model_validator(mode="after")
    def _check_layer_norm(self) -> Self:
        if self.layer_norm and self.network is not None:
            raise ValueError("has its own network, which layer_norm does not shape: put the LayerNorm in it")
        if self.layer_norm and min(self.hidden, default=0) < 2:
            raise ValueError("has layer_norm, which needs hidden layers that are all at least 2 wide")
        return self

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        weights = _weights_between(self.hidden)
        for (inputs, *_), (outputs, kernel, *_) in pairwise(self.convolutions or ()):
            weights += inputs * outputs * (math.prod(kernel) if isinstance(kernel, tuple) else kernel**2)
        if weights > MAX_WEIGHTS:
            raise ValueError(f"has {weights:,} weights, over the limit of {MAX_WEIGHTS:,}: shrink its layers")
        return self

    def image_keys_set(self) -> list[str]:
        keys = ["convolutions"] if self.convolutions else []
        return [f"model.{key}" for key in keys + self.changed_keys("image_activation", "image_features")]


class ReluModelConfig(ModelConfig):
    activation: Literal["tanh", "relu", "elu"] = "relu"


class ModelWithCritics(ModelConfig):
    critic_hidden: Widths | None = None
    """The widths of each critic's hidden layers; null for those of model.hidden."""

    @model_validator(mode="after")
    def _check_critics(self) -> Self:
        if self.critic_hidden is None:
            return self
        if self.network is not None:
            raise ValueError("has its own network, which critic_hidden does not shape: leave it at null")
        if self.layer_norm and min(self.critic_hidden, default=0) < 2:
            raise ValueError("has layer_norm, which needs layers in critic_hidden that are at least 2 wide")
        if _weights_between(self.critic_hidden) > MAX_WEIGHTS:
            raise ValueError(f"has over {MAX_WEIGHTS:,} weights in critic_hidden: shrink its layers")
        return self

    def for_critics(self) -> Self:
        return self if self.critic_hidden is None else self.model_copy(update={"hidden": self.critic_hidden})
