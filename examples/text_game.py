"""A language model learns to follow a scent down a corridor. It needs the llm extra, and ten minutes."""

import random

import corral


class Corridor:
    """Each completion plays one of its own. Those of a group get the same seed."""

    def reset(self, seed: int) -> str:
        self.distance = random.Random(seed).choice([-2, -1, 1, 2])
        return f"Find the cheese. Each turn, say only 'left' or 'right'. {self.scent()}"

    def step(self, text: str) -> tuple[str, float, bool]:
        ways = [way for way in ("left", "right") if way in text.lower()]
        if len(ways) != 1:
            return "You are lost.", 0.0, True
        self.distance += 1 if ways == ["left"] else -1
        return self.scent(), float(self.distance == 0), self.distance == 0

    def scent(self) -> str:
        return f"You smell it to the {'left' if self.distance < 0 else 'right'}."


CONFIG = corral.GRPOConfig(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    environment=Corridor,
    data={"system_prompt": "Be brief."},
    max_turns=3,
    max_new_tokens=64,
    prompts_per_step=4,
    lr={"start": 2e-5, "end": 0},
    stop={"steps": 20},
    eval={"at_start": True, "samples": 1},
)

if __name__ == "__main__":
    run = corral.train(CONFIG)
    print(f"It finds the cheese in {corral.evaluate(run).mean:.0%} of games.")
