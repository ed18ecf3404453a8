"""What a caller is told of a function that DeepSpeed's op has and fusedopt's lacks."""

from typing import ClassVar, NoReturn


class NamesWhatItLacks:
    name: ClassVar[str]  # The op's.

    def __getattr__(self, function: str) -> NoReturn:
        raise AttributeError(
            f"fusedopt serves DeepSpeed's {self.name} op, but not its function {function}. "
            "Run with FUSEDOPT_DEEPSPEED=0 to have DeepSpeed compile its own."
        )
