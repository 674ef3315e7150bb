"""A reward gets the completions, and any column of the CSV file that it names."""


def right_and_brief(completions: list[list[dict[str, str]]], capital: list[str]) -> list[float]:
    texts = [messages[-1]["content"] for messages in completions]
    return [(city in text) / max(len(text.split()), 1) for text, city in zip(texts, capital, strict=True)]
