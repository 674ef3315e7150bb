"""Which algorithm and activation a zip holds, and the refusal of what would act otherwise in Corral."""

from typing import Any

from corral.core.errors import InputError
from corral.migrate.sb3.archive import SavedModel

_OTHER_ALGORITHMS = {
    "stable_baselines3.td3.policies": "TD3 or DDPG",
    "sb3_contrib.ars.policies": "sb3-contrib's ARS",
    "sb3_contrib.common.maskable.policies": "sb3-contrib's MaskablePPO",
    "sb3_contrib.common.recurrent.policies": "sb3-contrib's RecurrentPPO",
    "sb3_contrib.crossq.policies": "sb3-contrib's CrossQ",
    "sb3_contrib.qrdqn.policies": "sb3-contrib's QR-DQN",
    "sb3_contrib.tqc.policies": "sb3-contrib's TQC",
}
_ACTIVATIONS = {
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.ELU": "elu",
}
_FLATTENING_EXTRACTORS = (
    "stable_baselines3.common.torch_layers.FlattenExtractor",
    "stable_baselines3.common.torch_layers.CombinedExtractor",
)
_KNOWN_POLICY_KWARGS = {
    *(":type:", "net_arch", "activation_fn", "n_critics", "ortho_init", "log_std_init"),
    *("optimizer_class", "optimizer_kwargs", "normalize_images"),
    *("features_extractor_class", "features_extractor_kwargs", "share_features_extractor"),
    *("use_sde", "full_std", "use_expln", "clip_mean"),  # They act only with gSDE.
}
_SUPPORTED = "Corral imports the MlpPolicy and MultiInputPolicy of PPO, A2C, DQN and SAC."


def algorithm_of(data: dict[str, Any]) -> str:
    """Stable-Baselines3's name for it. A zip names only the policy's module, which algorithms may share."""
    module = data["policy_class"].get("__module__")
    if module == "stable_baselines3.dqn.policies":
        return "DQN"
    if module == "stable_baselines3.sac.policies":
        return "SAC"
    if module == "stable_baselines3.common.policies":
        if "cg_max_steps" in data:
            raise InputError(f"It holds sb3-contrib's TRPO. {_SUPPORTED}")
        return "PPO" if "clip_range" in data else "A2C"
    name = _OTHER_ALGORITHMS.get(module, f"a policy class from the module {module}")
    raise InputError(f"It holds {name}. {_SUPPORTED}")


def check_policy(model: SavedModel) -> None:
    options = model.data["policy_kwargs"]
    if model.data.get("use_sde") or options.get("use_sde"):
        raise InputError("It was trained with gSDE (use_sde=True), which Corral lacks.")
    extractor = options.get("features_extractor_class")
    if extractor and _class_name(extractor) not in _FLATTENING_EXTRACTORS:
        raise InputError(f"It has the features extractor {_class_name(extractor)}. {_SUPPORTED}")
    if any("features_extractor." in name for name in model.weights):
        raise InputError(f"It has a CNN, or another features extractor with weights. {_SUPPORTED}")
    for name, value in options.items():
        if name not in _KNOWN_POLICY_KWARGS and value not in (None, False):
            raise InputError(f"Its policy_kwargs set {name}, which Corral lacks.")


def activation_of(data: dict[str, Any], default: str) -> str:
    if "activation_fn" not in data["policy_kwargs"]:
        return default
    name = _class_name(data["policy_kwargs"]["activation_fn"])
    if name not in _ACTIVATIONS:
        raise InputError(f"Its activation_fn is {name}, and Corral has only Tanh, ReLU and ELU.")
    return _ACTIVATIONS[name]


def _class_name(text: str) -> str:
    return text.removeprefix("<class '").removesuffix("'>")
