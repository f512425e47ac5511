"""Many callers share one Batcher, and each gets its own vectors or its own error.

python examples/batcher.py
"""

import asyncio

from harness import BadInput, Batcher, NotServed

PASSAGES = ["The pump stands in the second hall.", "Lunch is served at noon."]
QUESTIONS = ["Where is the pump?", "When can we eat?", "Why? " * 300]


async def main() -> None:
    async with Batcher("adaptive", "minilm", max_queue=256, deadline_ms=5000) as batcher:
        passages = await batcher.embed(PASSAGES)

        async def answer(question: str) -> str:
            try:
                [vector] = await batcher.embed([question])
            except BadInput as error:
                return f"Refused: {error}"
            except NotServed as error:
                return f"Not served ({error.reason}): {error}"
            return f"{question} {PASSAGES[(passages @ vector).argmax()]}"

        print(*await asyncio.gather(*map(answer, QUESTIONS)), sep="\n")
        print(batcher.stats().outcomes)


if __name__ == "__main__":
    asyncio.run(main())
