"""A whole control policy as ONNX: from the env's raw observation to the action that it takes."""

import copy
import logging
import warnings
from collections import defaultdict
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from numpy import ndarray
from torch import Tensor, nn

from corral.control.envs.conventions import MASK_KEY
from corral.control.spaces.log_values import action_values, box_columns
from corral.control.spaces.normalizers import CLIP
from corral.control.spaces.observations import leaf_of, leaves, paths_of
from corral.control.spaces.tensor_codecs import ActionWriter, Flattener
from corral.core.errors import CorralError, InputError, describe, require_extra

OPSET = 18
_CHECKED = 200
_OWN_NAMES = ("action", "memory", "next_memory")


def export(policy: Any, path: Path, merge_lora: bool) -> None:
    """`policy` is a `ControlPolicy`."""
    if merge_lora:
        raise InputError("--merge-lora is for language models. Leave it out.")
    if path.suffix.lower() != ".onnx":
        raise InputError("A control policy is exported as ONNX. Give --out a name such as policy.onnx.")
    require_extra("export", "Exporting to ONNX")
    whole = _WholePolicy(policy).eval()
    samples = [_sample(policy, seed) for seed in range(2)]
    inputs = whole.inputs(*samples[0], policy.initial_state(_CHECKED))
    action_names = [".".join(map(str, ("action", *path))) for path in paths_of(policy.action_space)]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        # With gradients on, some CPUs would trace folded convolutions into the file.
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                whole,
                ([torch.from_numpy(values) for values in inputs.values()],),
                output_names=[*action_names, "next_memory"] if policy.is_recurrent else action_names,
                dynamic_shapes=([{0: "batch"}] * len(inputs),),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = describe(error.__cause__ or error).partition("\n")[0]
        raise CorralError(f"torch cannot write this network as ONNX. {cause}") from error
    assert program is not None
    _tidy(program.model.graph, list(inputs))
    program.save(path, external_data=False)
    _check(policy, whole, path, samples)


def _tidy(graph: Any, input_names: list[str]) -> None:
    """Name the inputs, whatever torch has called the values inside, and drop this machine's source paths."""
    inner = [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]
    for value in inner:
        if value.name in input_names:
            value.name = f"inner/{value.name}"
    for value, name in zip(graph.inputs, input_names, strict=True):
        value.name = name
    for node in graph.all_nodes():
        node.metadata_props.clear()


class _WholePolicy(nn.Module):
    def __init__(self, policy: Any) -> None:
        super().__init__()
        codec, normalizer = policy.preprocessor.codec, policy.normalizer
        self.network = copy.deepcopy(policy.network).to(memory_format=torch.contiguous_format)
        self.flatten, self.to_env = Flattener(codec), ActionWriter(policy.actions)
        self._leaves, self._mask_source = dict(leaves(codec.space)), policy.mask_source
        self._is_recurrent, self._mask_paths = policy.is_recurrent, _mask_paths(policy)
        statistics = (normalizer.shift, normalizer.scale) if normalizer else ()
        self._shift_and_scale = [torch.as_tensor(values) for values in statistics]

    def inputs(self, observations: Any, masks: ndarray | None, memory: ndarray) -> dict[str, ndarray]:
        """By their names in the file, in the order that `forward` takes."""
        named = {input_name(path): np.asarray(leaf_of(observations, path)) for path in self._leaves}
        named |= {} if masks is None else {MASK_KEY: masks}
        return named | ({"memory": memory} if self._is_recurrent else {})

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        observations = _nested(dict(zip(self._leaves, inputs, strict=False)))
        parts = zip(self.flatten.parts(observations), self.flatten.codec.leaves, strict=True)
        rows = torch.cat([part * (1 / ((image and image.brightest) or 1)) for part, (*_, image) in parts], 1)
        if self._shift_and_scale:
            shift, scale = self._shift_and_scale
            rows = ((rows - shift) * scale).clamp(-float(CLIP), float(CLIP))
        masks = rows[:, :0]
        if self._mask_source == "observation":
            given = [leaf_of(observations, path) for path in self._mask_paths]
            masks = torch.cat([own.flatten(1).long() for own in given], 1) != 0
        elif self._mask_source:
            masks = inputs[len(self._leaves)]
        features, memory = self.network.features(rows, inputs[-1])
        actions = self.to_env.parts(self.network.distribution(features, masks).mode())
        return (*actions, memory) if self._is_recurrent else tuple(actions)


def _mask_paths(policy: Any) -> list[tuple[Any, ...]]:
    """The leaves of an observation that hold its mask, in the order of the choices."""
    held = [path for path in paths_of(policy.observation_space) if path[:1] == (MASK_KEY,)]
    choices = [
        (MASK_KEY, *path) for path, part in leaves(policy.action_space) if not isinstance(part, spaces.Box)
    ]
    by_choice = [[path for path in held if path[: len(choice)] == choice] for choice in choices]
    return list(chain(*by_choice)) if all(by_choice) else held


def input_name(path: tuple[Any, ...]) -> str:
    is_keyed = path and isinstance(path[0], str) and path[0] not in _OWN_NAMES
    return ".".join(map(str, path if is_keyed else ("obs", *path)))


def _nested(by_path: dict[tuple[Any, ...], Any]) -> Any:
    if () in by_path:
        return by_path[()]
    groups: dict[Any, dict[tuple[Any, ...], Any]] = defaultdict(dict)
    for (key, *rest), values in by_path.items():
        groups[key][tuple(rest)] = values
    return {key: _nested(group) for key, group in groups.items()}


def _sample(policy: Any, seed: int) -> tuple[Any, ndarray | None]:
    """Observations, of the usual size if the normaliser knows it, and any masks that go beside them."""
    rng, by_path, start = np.random.default_rng(seed), {}, 0
    for path, space, image in policy.preprocessor.codec.leaves:
        many = batch_space(space, _CHECKED)
        many.seed(seed + start)
        span = slice(start, start + spaces.flatdim(space))
        start = span.stop
        if policy.normalizer and isinstance(space, spaces.Box) and not image:
            mean, variance = policy.normalizer.mean[span], policy.normalizer.variance[span]
            drawn = rng.normal(mean, np.sqrt(variance), (_CHECKED, len(mean)))
            by_path[path] = drawn.reshape(_CHECKED, *space.shape).astype(space.dtype)
        else:
            drawn = many.sample()  # Some envs write "no bound" as the largest float.
            by_path[path] = drawn.clip(-1e4, 1e4) if drawn.dtype.kind == "f" else drawn
    if not policy.mask_source:
        return _nested(by_path), None
    sizes = policy.actions.sizes
    choices = [rng.random((_CHECKED, size)) for size in sizes]
    masks = np.concatenate([draws >= np.minimum(draws.max(1, keepdims=True), 0.5) for draws in choices], 1)
    if policy.mask_source != "observation":
        return _nested(by_path), masks
    for path in _mask_paths(policy):
        own, masks = np.split(masks, [by_path[path][0].size], axis=1)
        by_path[path] = own.reshape(by_path[path].shape).astype(by_path[path].dtype)
    return _nested(by_path), None


def _check(policy: Any, whole: _WholePolicy, path: Path, samples: list[Any]) -> None:
    """Two steps, so that memory is carried over."""
    from onnxruntime import InferenceSession

    try:
        session = InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise CorralError(f"onnxruntime cannot load the export, so nothing was written. {error}") from error
    memory, space = policy.initial_state(_CHECKED), policy.action_space
    is_box = box_columns(space)
    policy.reset()
    for observations, masks in samples:
        expected = action_values(space, policy.act(observations, mask=masks), _CHECKED)
        parts = session.run(None, whole.inputs(observations, masks, memory))
        memory = parts.pop() if policy.is_recurrent else memory
        errors = np.abs(np.concatenate([part.reshape(_CHECKED, -1) for part in parts], axis=1) - expected)
        has_other_choice, is_off = errors[:, ~is_box].any(1), np.zeros(_CHECKED, bool)
        if box := policy.actions.box:
            sizes = np.maximum(box.scale, np.abs(expected[:, is_box] - box.center))
            is_off = ~(errors[:, is_box] <= 1e-3 * sizes).all(1)
        if is_off.any() or has_other_choice.sum() > 1:  # Rounding may tip a tie.
            wrong = np.sum(has_other_choice | is_off)
            raise CorralError(
                f"The export disagrees with the policy on {wrong} of {_CHECKED} observations, so "
                "nothing was written. Does model.network do anything at random, or keep a state of its own?"
            )
