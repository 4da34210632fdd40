"""One training row as text, and many of them in a temporary file, so that memory does not grow with a data set."""

import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

import msgspec

from tf_train.data.conversations import Message, Turns, questions_in
from tf_train.errors import UserError

_BYTES_IN_MEMORY = 16 << 20


@dataclass(frozen=True)
class Example:
    """In SFT the conversation ends with the response to learn. In GRPO it is the prompt alone."""

    messages: tuple[Message, ...]
    reference: str = ""
    multiple_choice: bool = False  # the response is an option's text, which evaluation scores by likelihood
    stop: tuple[str, ...] = ()  # as in evaluation, a response is graded up to the first of these
    bare_question: str = field(default="", compare=False)
    turns: Turns = ()  # multiple choice: the prompt under a chat template, where `messages` has it as plain text
    # For a row that is held out or matched with a problem: SFT's bare answer, and the options of multiple choice.
    answer: str = field(default="", compare=False)
    options: tuple[str, ...] = field(default=(), compare=False)
    given_turns: int = field(default=0, compare=False)  # as in `Exchange`
    columns: str = field(default="", compare=False)  # for a user's reward, in JSON

    @property
    def statement(self) -> str:
        """The question without the prompt around it, where that is known."""
        return self.bare_question or "\n\n".join(questions_in(self.messages))


class Spool:
    """Bytes in memory while they are few, and then in a temporary file."""

    def __init__(self) -> None:
        self.file: IO[bytes] = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        try:
            yield self.file
        except OSError as error:
            raise UserError(
                f"cannot keep the training rows in {tempfile.gettempdir()}: {error.strerror or error}. "
                "Set TMPDIR to a folder with room for them."
            ) from None


class Examples(Sequence[Example]):
    _DECODER = msgspec.json.Decoder(Example)

    def __init__(self, spool: Spool, offsets: "array[int]") -> None:
        self._spool, self._offsets = spool, offsets

    @classmethod
    def of(cls, examples: Iterable[Example]) -> "Examples":
        spool, offsets, size = Spool(), array("q"), 0
        for example in examples:
            offsets.append(size)
            with spool.writing() as file:
                size += file.write(msgspec.json.encode(example) + b"\n")
        return cls(spool, offsets)

    def select(self, numbers: Iterable[int]) -> "Examples":
        return Examples(self._spool, array("q", (self._offsets[number] for number in numbers)))

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, number: Any) -> Any:
        self._spool.file.seek(self._offsets[number])
        return self._DECODER.decode(self._spool.file.readline())
