"""Corral's GRPO loss and gradient against TRL's, on the same tokens: grpo_loss.py PEER_PYTHON."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

MODEL, NEW_TOKENS, TEMPERATURE, TOLERANCE = "HuggingFaceTB/SmolLM2-135M-Instruct", 10, 0.7, 1e-3
# Corral's variant and KL weight, and TRL's options for the same loss.
CASES = [
    ("grpo", 0.0, {"loss_type": "grpo"}),
    ("grpo", 0.1, {"loss_type": "grpo"}),
    ("dr_grpo", 0.0, {"loss_type": "dr_grpo"}),
    ("dapo", 0.0, {"loss_type": "dapo", "epsilon_high": 0.28}),
    (
        "gspo",
        0.0,
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
]


def flat_gradient(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def with_corral(folder: Path) -> None:
    import corral
    from corral.language.model.rows import Row

    for number, (variant, kl_coef, _) in enumerate(CASES):
        data = {"path": "corral.language.arithmetic:problems"}
        sizes = {"max_new_tokens": NEW_TOKENS, "temperature": TEMPERATURE}
        config = corral.GRPOConfig(
            model=MODEL, data=data, rewards="length", variant=variant, kl_coef=kl_coef, **sizes
        )
        trainer = config.build()
        encode = trainer.policy.tokenizer.encode
        texts = " It is 31.", " 31", " I think that it is thirty"
        rows = [
            Row(encode(prompt), encode(text))
            for prompt in ("25 + 6?", "What is 25 plus 6?")
            for text in texts
        ]
        trainer.learner.record_predictions(rows)
        for row, advantage in zip(rows, (1.2, 0, -0.7, -1, 0.4, 0.9), strict=True):
            # As if the policy had moved since sampling, so that some ratios are clipped.
            row.log_probs, row.reference_log_probs = row.log_probs + 0.3 * torch.randn(2, len(row.tokens))
            row.advantages = torch.full((len(row.tokens),), float(advantage))
        loss = trainer.learner.gradient(trainer._weighted(rows))["loss"]
        case = {"rows": list(map(vars, rows)), "loss": loss, "gradient": flat_gradient(trainer.policy.model)}
        torch.save(case, folder / f"{number}.pt")


def with_trl(folder: Path) -> None:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    print(
        "| Variant | KL | Corral's loss | TRL's loss | Relative error of the gradient |\n" + "|---" * 5 + "|"
    )
    for number, (variant, kl_coef, options) in enumerate(CASES):
        case = torch.load(folder / f"{number}.pt")
        config = GRPOConfig(
            folder,
            model_init_kwargs={"dtype": "float32"},
            use_cpu=True,
            bf16=False,
            max_completion_length=NEW_TOKENS,
            temperature=TEMPERATURE,
            beta=kl_coef,
            use_bias_correction_kl=False,  # Corral uses the KL term of the GRPO paper.
            report_to="none",
            **options,
        )
        trainer = GRPOTrainer(MODEL, lambda **_: [], config, Dataset.from_list([{"prompt": ""}] * 8))
        trainer.current_gradient_accumulation_steps = 1
        columns = {
            name: [torch.as_tensor(row[name]) for row in case["rows"]]
            for name in ("prompt", "tokens", "log_probs", "reference_log_probs")
        }
        inputs = {
            "old_per_token_logps": pad_sequence(columns["log_probs"], True),
            "ref_per_token_logps": pad_sequence(columns["reference_log_probs"], True),
            "advantages": torch.stack([row["advantages"][0] for row in case["rows"]]),
            "num_items_in_batch": torch.tensor(float(sum(map(len, columns["tokens"])))),
        }
        for part, name, side in (("prompt", "prompt", "left"), ("completion", "tokens", "right")):
            inputs[f"{part}_ids"] = pad_sequence(columns[name], True, padding_side=side)
            inputs[f"{part}_mask"] = pad_sequence(
                list(map(torch.ones_like, columns[name])), True, padding_side=side
            )
        loss = trainer._compute_loss(trainer.model.train(), inputs)
        compare(f"{variant} | {kl_coef}", case, loss, trainer.model)


def compare(label: str, case: dict, peer_loss: torch.Tensor, peer_model: torch.nn.Module) -> None:
    peer_loss.backward()
    expected = flat_gradient(peer_model).double()
    error = ((case["gradient"] - expected).norm() / expected.norm()).item()
    print(f"| {label} | {case['loss']:.6f} | {peer_loss.item():.6f} | {error:.0e} |", flush=True)
    assert error < TOLERANCE and abs(case["loss"] - peer_loss.item()) < TOLERANCE / 10


def in_both_pythons(own: Callable[[Path], None], peer: Callable[[Path], None]) -> None:
    """Corral's side writes its cases to a folder. The script then runs again, in the peer's Python."""
    if sys.argv[1] == "--trl":
        peer(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            own(Path(scratch))
            sys.exit(subprocess.run([sys.argv[1], sys.argv[0], "--trl", scratch]).returncode)


if __name__ == "__main__":
    in_both_pythons(with_corral, with_trl)
