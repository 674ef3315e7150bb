"""Corral's SFT loss and gradient against TRL's, on the same tokens: sft_loss.py PEER_PYTHON."""

from pathlib import Path

import torch
from grpo_loss import MODEL, compare, flat_gradient, in_both_pythons


def with_corral(folder: Path) -> None:
    import corral
    from corral.language import calculator

    data = {"path": calculator.demonstrations, "holdout": 0}
    config = corral.SFTConfig(model=MODEL, data=data, tools=[calculator.multiply], eval={"episodes": 0})
    trainer, case = config.replace(prompts_per_step=3, micro_batch_tokens=450, max_grad_norm=None).build(), {}
    case["rows"] = [
        {"input_ids": own.tokens + own.demonstration.tokens, "is_own": own.demonstration.is_sampled}
        for own in trainer.collector.next_batch().values()
    ]
    trainer.learner.optimizer.register_step_pre_hook(
        lambda *_: case.update(gradient=flat_gradient(trainer.policy.model))
    )
    case["loss"] = trainer.step()["loss"]
    torch.save(case, folder / "case.pt")


def with_trl(folder: Path) -> None:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    case = torch.load(folder / "case.pt")
    rows = [
        {"input_ids": ids, "completion_mask": [0] * (len(ids) - len(is_own)) + list(map(int, is_own))}
        for ids, is_own in ((row["input_ids"], row["is_own"]) for row in case["rows"])
    ]
    options = {"use_cpu": True, "bf16": False, "completion_only_loss": True, "report_to": "none"}
    config = SFTConfig(folder, model_init_kwargs={"dtype": "float32"}, **options)
    trainer = SFTTrainer(MODEL, config, train_dataset=Dataset.from_list(rows))
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    compare("sft |", case, loss, trainer.model)


if __name__ == "__main__":
    in_both_pythons(with_corral, with_trl)
